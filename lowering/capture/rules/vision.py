"""The operators of torchvision, whose kernels ExecuTorch lacks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from multientry.lowering.capture.rules import BY_NAME, control
from multientry.lowering.capture.rules.views import certain, require
from multientry.lowering.capture.tensors.recorder import Recorder

# How many times as large as the image a region may be, where its size decides the samples.
_LARGEST_REGION = 4


def nms(recorder: Recorder, boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Each turn keeps the best box that is left, and drops those that overlap it."""
    if certain(boxes.shape[0] == 0):
        return torch.zeros(0, dtype=torch.int64)
    order = scores.sort(descending=True, stable=True).indices
    boxes = boxes.index_select(0, order)
    low, high = boxes.narrow(1, 0, 2), boxes.narrow(1, 2, 2)
    areas, positions = (high - low).prod(1), torch.arange(boxes.shape[0])

    def keep_best(left: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        best = left.byte().argmax().view(1)
        own_low, own_high, area = (x.index_select(0, best) for x in (low, high, areas))
        common = (torch.minimum(high, own_high) - torch.maximum(low, own_low)).clamp(min=0).prod(1)
        overlaps = (common / (area + areas - common)).double() > threshold
        return left & ~overlaps & (positions != best), kept | (positions == best)

    start = positions >= 0, positions < 0
    _, kept = control.loop(recorder, lambda left, _: left.any(), keep_best, start)
    return order.index_select(0, kept.nonzero().select(1, 0))


def roi_align(
    recorder: Recorder,
    x: Tensor,
    regions: Tensor,
    scale: float,
    height: Any,
    width: Any,
    samples: int,
    is_aligned: bool,
) -> Tensor:
    """Sampling is linear along each axis, so it is a product with a matrix for each."""
    batch, channels, rows, columns = x.shape
    images = regions.narrow(1, 0, 1).long()
    require(recorder, ((images >= 0) & (images < batch)).all().item(), "a region has no image")
    # The zeros of those matrices would spread a NaN.
    recorder.symbols.limit(x.isfinite().all().item(), "roi_align got features that are not finite")
    corners = regions.narrow(1, 1, 4) * scale - (0.5 if is_aligned else 0)
    left, top, right, bottom = corners.unbind(1)
    down = _sampling(recorder, top, bottom, height, rows, samples, is_aligned)
    across = _sampling(recorder, left, right, width, columns, samples, is_aligned)
    is_own = (images == torch.arange(batch)).view(-1, 1, batch, 1)
    down = (down.unsqueeze(2) * is_own).flatten(2)
    lines = down @ x.transpose(1, 2).reshape(batch * rows, channels * columns)
    lines = lines.view(regions.shape[0], height * channels, columns) @ across.mT
    return lines.view(regions.shape[0], height, channels, width).transpose(1, 2).contiguous()


def _sampling(
    recorder: Recorder,
    start: Tensor,
    end: Tensor,
    bins: Any,
    size: Any,
    samples: int,
    is_aligned: bool,
) -> Tensor:
    """For each region and each of its bins, the weight of each pixel along one axis."""
    step = ((end - start) if is_aligned else (end - start).clamp(min=1)).view(-1, 1, 1) / bins
    counts, most = torch.full_like(step, samples), samples
    if samples <= 0:
        counts, most = step.ceil(), _LARGEST_REGION * recorder.writer.ranges.upper(size) // bins + 1
        recorder.symbols.limit((counts <= most).all().item(), "roi_align got too large a region")
    turns = torch.arange(most, dtype=start.dtype)
    at = (
        start.view(-1, 1, 1) + torch.arange(bins).view(-1, 1) * step + (turns + 0.5) * step / counts
    )
    is_used = (turns < counts) & (at >= -1) & (at <= size)
    distances = (at.clamp(0, size - 1).unsqueeze(-1) - torch.arange(size)).abs()
    weights = torch.where(is_used.unsqueeze(-1), (1 - distances).clamp(min=0), 0)
    return weights.sum(2) / counts.clamp(min=1)


def deform_conv2d(
    recorder: Recorder,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    mask: Tensor,
    bias: Tensor,
    *options: Any,
) -> Tensor:
    """The samples of all taps side by side, and then a convolution of one tap."""
    strides, paddings, dilations = options[0:2], options[2:4], options[4:6]
    groups, offset_groups, has_mask = options[6:]
    batch, channels = x.shape[:2]
    taps, sizes = weight.shape[2:], offsets.shape[2:]
    offsets = offsets.reshape(batch * offset_groups, *taps, 2, *sizes)
    # With a border of zeros, no size is 1, and the far pixels fade out as they should.
    padded = functional.pad(x, (1, 1, 1, 1)).unflatten(1, (offset_groups, -1)).flatten(0, 1)
    grid = []
    for axis in (1, 0):
        of_tap = (torch.arange(taps[axis]) * dilations[axis]).view(-1, *[1] * (3 - axis))
        of_pixel = (torch.arange(sizes[axis]) * strides[axis]).view(-1, *[1] * (1 - axis))
        at = offsets.select(3, axis) + (of_tap + of_pixel - paddings[axis] + 1)
        grid.append(at * (2 / (padded.shape[2 + axis] - 1)) - 1)
    samples = functional.grid_sample(
        padded, torch.stack(grid, -1).flatten(1, 3), align_corners=True
    )
    if has_mask:
        samples = samples * mask.reshape(batch * offset_groups, 1, -1, sizes[1])
    samples = samples.reshape(batch, channels * taps[0] * taps[1], *sizes)
    return functional.conv2d(samples, weight.flatten(1)[..., None, None], bias, groups=groups)


BY_NAME.update({f"torchvision::{own.__name__}": own for own in (nms, roi_align, deform_conv2d)})
