"""Reading the calls that spread each frame over several, which may overlap those of the next.

Each becomes a window over the frames that reach one hop of the result, so no sum is left
half-finished between steps. The rules are like those of `moves`.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from multientry.recipes.streams.observe.recording import Call
from multientry.recipes.streams.plan.moves import Move, Rule, Shape, per_axis, with_item


def _transposed_convolution(call: Call, shape: Shape, axis: int) -> list[Move] | None:
    """With a stride of s, it equals one of stride 1 with s times the channels, interleaved."""
    named = call.named(
        weight=None, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1
    )
    weight, bias = named["weight"], named["bias"]
    axes = weight.dim() - 2
    if (time := axis - len(shape) + axes) < 0:
        return None
    options = {n: per_axis(named[n], axes) for n in named.keys() - {"weight", "bias", "groups"}}
    stride, cut, dilation = (options[n][time] for n in ("stride", "padding", "dilation"))
    extra, reach = options["output_padding"][time], (weight.shape[2 + time] - 1) * dilation
    if (reach, stride, cut, extra) == (0, 1, 0, 0):
        return None
    if stride > 1:
        taps = weight.movedim(2 + time, -1)
        dense = taps.new_zeros(*taps.shape[:-1], (reach // stride + 1) * stride)
        dense[..., : reach + 1 : dilation] = taps
        phases = dense.unflatten(-1, (-1, stride)).movedim(-1, 2).flatten(1, 2)
        weight = phases.movedim(-1, 2 + time).contiguous()
        reach //= stride
        dilation = 1
        bias = None if bias is None else bias.repeat_interleave(stride)
    along_time = {"stride": 1, "padding": reach, "output_padding": 0, "dilation": dilation}
    named |= {name: with_item(options[name], time, value) for name, value in along_time.items()}
    args = (call.function, stride, len(shape) - axes - 1, axis)
    rest = (_interleaved, args, named | {"weight": weight, "bias": bias})
    return [
        Move(reach, shape[axis] + reach + math.ceil(extra / stride), 0.0, reach + 1, rest=rest),
        Move(-cut, cut + call.results[0].shape[axis]),
    ]


def _interleaved(
    x: Tensor, convolve: Any, stride: int, channels: int, axis: int, /, **named: Any
) -> Tensor:
    phases = convolve(x, **named).unflatten(channels, (-1, stride))
    return phases.movedim(channels + 1, axis + 1).flatten(axis, axis + 1)


def _interpolate(call: Call, shape: Shape, axis: int) -> list[Move] | None:
    named, sizes = call.named(), call.results[0].shape
    factor, remainder = divmod(sizes[axis], shape[axis])
    if axis < 2 or sizes[axis] <= shape[axis]:
        return None
    is_linear = named["mode"].endswith("linear")
    if remainder or named["align_corners"] or named["mode"] == "bicubic" or named["antialias"]:
        raise call.refusal(
            "it interpolates in a way that does not repeat from frame to frame",
            "Upsample by a whole factor, in a nearest or linear mode, without align_corners.",
        )
    moves = [Move(rest=(torch.repeat_interleave, (factor, axis), {}))]
    if is_linear:
        # Between two frames lie `factor` new ones, and the first of them are before the signal.
        cut = factor // 2
        weights = (torch.arange(factor) - cut + 0.5) / factor + 0.5
        weights = weights.view(-1, *[1] * (len(shape) - axis - 1))
        moves = [
            Move(1, shape[axis] + 1, "replicate", 2, rest=(_between, (weights, axis), {})),
            Move(-cut, cut + sizes[axis]),
        ]
    if list(sizes) != with_item(shape, axis, sizes[axis]):
        moves.append(Move(rest=(_across, (sizes, axis, named["mode"]), {})))
    return moves


def _between(x: Tensor, weights: Tensor, axis: int) -> Tensor:
    count = x.shape[axis] - 1
    first, second = (x.narrow(axis, start, count).unsqueeze(axis + 1) for start in (0, 1))
    return (first * (1 - weights) + second * weights).flatten(axis, axis + 1)


def _across(x: Tensor, sizes: Shape, axis: int, mode: str) -> Tensor:
    return functional.interpolate(x, with_item(sizes, axis, x.shape[axis])[2:], mode=mode)


def _overlap_add(x: Tensor, hop: int) -> Tensor:
    """From (..., size, frames), the hops that all of their frames reach, as (..., samples)."""
    overlaps = -(-x.shape[-2] // hop)
    x = functional.pad(x, (0, 0, 0, -x.shape[-2] % hop)).transpose(-1, -2)
    count = x.shape[-2] - overlaps + 1
    parts = [
        x.narrow(-2, overlaps - 1 - at, count).narrow(-1, at * hop, hop) for at in range(overlaps)
    ]
    return sum(parts[1:], parts[0]).flatten(-2)


def _overlapping(size: int, hop: int, frames: int, rest: Any) -> Move:
    overlaps = math.ceil(size / hop)
    return Move(overlaps - 1, frames + overlaps - 1, 0.0, overlaps, rest=rest)


def _fold(call: Call, shape: Shape, axis: int) -> list[Move] | None:
    """Overlap-add, if the blocks lie in one row or in one column."""
    named = call.named(output_size=None, kernel_size=None, dilation=1, padding=0, stride=1)
    sizes, kernel, dilation, padding, stride = (per_axis(value, 2) for value in named.values())
    time = int(sizes[0] == kernel[0])
    is_line = sizes[1 - time] == kernel[1 - time] and not padding[1 - time]
    if axis != len(shape) - 1 or not is_line or dilation != [1, 1]:
        return None
    rest: Any = (_folded, (kernel, time, stride[time]), {})
    return [
        _overlapping(kernel[time], stride[time], shape[axis], rest),
        Move(-padding[time], padding[time] + sizes[time], 0.0),
    ]


def _folded(x: Tensor, kernel: list[int], time: int, hop: int) -> Tensor:
    blocks = x.unflatten(-2, (-1, *kernel)).movedim(time - 3, -2)
    return _overlap_add(blocks, hop).movedim(-1, time - 2)


def _istft(call: Call, shape: Shape, axis: int) -> list[Move] | None:
    named = call.named(
        n_fft=None, hop_length=None, win_length=None, window=None, center=True, normalized=False,
        onesided=None, length=None, return_complex=False,
    )  # fmt: skip
    if axis != len(shape) - 1 or named["return_complex"]:
        return None
    size, window = named["n_fft"], named["window"]
    hop, cut = named["hop_length"] or size // 4, size // 2 if named["center"] else 0
    window = torch.ones(named["win_length"] or size) if window is None else window
    margin = size - len(window)
    window = functional.pad(window, (margin // 2, margin - margin // 2))
    return [
        Move(rest=(_windowed_frames, (window, "ortho" if named["normalized"] else None), {})),
        _overlapping(size, hop, shape[axis], (_normalised, (hop,), {})),
        Move(-cut, cut + call.results[0].shape[-1], 0.0),
    ]


def _windowed_frames(spectrum: Tensor, window: Tensor, norm: str | None) -> Tensor:
    """The frames, with their share of the envelope, which is smaller at the signal's ends."""
    frames = torch.fft.irfft(spectrum.transpose(-1, -2), window.shape[0], norm=norm) * window
    return torch.stack([frames, window.square().expand_as(frames)]).transpose(-1, -2)


def _normalised(frames: Tensor, hop: int) -> Tensor:
    sound, envelope = _overlap_add(frames, hop).unbind()
    return sound / torch.where(envelope > 0, envelope, 1.0)


RULES: dict[str, Rule] = {
    **{f"conv_transpose{axes}d": _transposed_convolution for axes in (1, 2, 3)},
    "interpolate": _interpolate,
    "fold": _fold,
    "istft": _istft,
}
