"""Drawing positions: `multinomial` and `randperm`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as certain

from multientry.lowering.capture.random.stream import Stream

_GROUP = 256


def permutation(stream: Stream, size: Any) -> Tensor:
    return stream.uniform((size,), torch.float64).topk(size).indices


def multinomial(stream: Stream, weights: Tensor, count: Any, with_replacement: bool) -> Tensor:
    stream.require(weights.dim() in (1, 2), "multinomial takes one or two dimensions")
    stream.require(weights.is_floating_point(), "multinomial takes floating-point weights")
    stream.require(count > 0, "multinomial draws at least one sample")
    stream.require(weights.shape[-1] > 0, "multinomial has nothing to choose from")
    if not with_replacement:
        stream.require(count <= weights.shape[-1], "multinomial has too few to choose from")
    rows = torch.atleast_2d(weights).to(torch.promote_types(weights.dtype, torch.float32))
    groups = _grouped(rows)
    totals = groups.sum(-1).double()
    # A delegate adds up far faster than a kernel compares, so the weights are checked by sums.
    total, negative = totals.sum(-1), rows.clamp(max=0).sum(-1)
    stream.require(
        (total > 0) & (total < math.inf) & (negative == 0),
        "multinomial's weights must be finite, not negative, and not all zero",
    )
    if with_replacement:
        chosen = _independent(stream, groups, totals, count)
    else:
        chosen = stream.branch(
            count == 1,
            lambda: _independent(stream, groups, totals, 1).expand(-1, count),
            lambda: _distinct(stream, rows, count),
        )
    return chosen if weights.dim() == 2 else chosen.squeeze(0)


def _grouped(rows: Tensor) -> Tensor:
    """Each row in groups whose size is a power of two, filled up with weights of zero."""
    size = rows.shape[1]
    width = min(_GROUP, 1 << (size - 1).bit_length()) if isinstance(size, int) else _GROUP
    count = (size + width - 1) // width
    if not certain(count * width == size):
        padded = torch.cat([rows, rows.new_zeros(rows.shape[0], width)], 1)
        rows = padded.narrow(1, 0, count * width)
    return rows.contiguous().view(rows.shape[0], count, width)


def _independent(stream: Stream, groups: Tensor, totals: Tensor, count: Any) -> Tensor:
    """One number picks a group, and another picks a member, each by its running total.

    So a token costs two random numbers and a sum, however large the vocabulary is.
    """
    rows, size, width = groups.shape
    outer, inner = stream.uniform((2, rows, count), torch.float64).unbind()
    running = totals.cumsum(-1)
    target = outer * running.narrow(1, size - 1, 1)
    group = torch.searchsorted(running, target, right=True).clamp(max=size - 1)
    start = group * width
    if certain(count < size):  # Only the groups that were picked need their running totals.
        groups = stream.pick(groups, 1, group.unsqueeze(-1).expand(rows, count, width))
        start = (torch.arange(count) * width).expand(rows, count)
    running = groups.double().cumsum(-1).flatten(1)
    target, position = inner * stream.pick(running, 1, start + (width - 1)), start
    for step in (width >> shift for shift in range(1, width.bit_length())):
        is_past = stream.pick(running, 1, position + (step - 1)) <= target
        position = position + is_past * step
    return group * width + (position - start)


def _distinct(stream: Stream, rows: Tensor, count: Any) -> Tensor:
    """The first to finish a race, in which each takes an exponential time at its own rate."""
    times = -stream.uniform(rows.shape, torch.float64).log()
    # Weights of zero come last, and must not tie: kernels order ties differently.
    return torch.where(rows > 0, rows / times, -times).topk(count).indices
