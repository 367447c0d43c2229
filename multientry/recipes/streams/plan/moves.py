"""Reading the calls that move along time: convolutions, pools, transforms, pads and slices.

Each rule takes a call, the shape of the stream that it is given and that stream's time axis. It
returns the moves that do the same, or None if the call does nothing along time.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from attrs import field, frozen
from torch.nn import functional

from multientry.recipes.streams.observe.recording import Call
from multientry.recipes.streams.runtime.stages import Fill


@frozen
class Move:
    """Takes a stream's frames from `-left` to `end`, and `fill` where it has none.

    With no `fill`, an `end` past the last frame adds nothing, as in a slice. With no `end`, the
    end stays. Then windows of `span` frames, `step` apart, go to `rest`: a function with its
    other arguments, which makes one or more frames of each window.
    """

    left: int = 0
    end: int | None = field(default=None, eq=False)
    fill: Fill | None = field(default=None, eq=False)
    span: int = 1
    step: int = 1
    rest: tuple[Any, tuple[Any, ...], dict[str, Any]] | None = field(default=None, eq=False)


Shape = tuple[int, ...]
Rule = Callable[[Call, Shape, int], list[Move] | None]


def per_axis(value: Any, axes: int) -> list[int]:
    return torch.tensor(value).expand(axes).tolist()


def with_item(items: Any, index: int, item: Any) -> list[Any]:
    return [item if at == index else old for at, old in enumerate(items)]


def _convolution(call: Call, shape: Shape, axis: int) -> list[Move] | None:
    named = call.named(weight=None, bias=None, stride=1, padding=0, dilation=1, groups=1)
    kernel = named["weight"].shape[2:]
    time = axis - len(shape) + len(kernel)
    if time < 0:
        return None
    dilations = per_axis(named["dilation"], len(kernel))
    reaches = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    moves, extra = [], [0] * len(kernel)
    if named["padding"] == "same":
        if not reaches[time]:
            return None
        padding, extra = [reach // 2 for reach in reaches], [reach % 2 for reach in reaches]
        amounts = [n for more in reversed(with_item(extra, time, 0)) for n in (0, more)]
        moves += [Move(rest=(functional.pad, (amounts,), {}))] if any(amounts) else []
    else:
        padding = per_axis(0 if named["padding"] == "valid" else named["padding"], len(kernel))
    rest = (call.function, (), named | {"padding": with_item(padding, time, 0)})
    end, step = shape[axis] + padding[time] + extra[time], per_axis(named["stride"], len(kernel))
    return [*moves, Move(padding[time], end, 0.0, reaches[time] + 1, step[time], rest)]


def _pool(call: Call, shape: Shape, axis: int) -> list[Move] | None:
    axes, is_max = int(call.name[-2]), call.name.startswith("max")
    others = {"dilation": 1, "ceil_mode": False, "return_indices": False}
    if not is_max:
        others = {"ceil_mode": False, "count_include_pad": True}
        others |= {"divisor_override": None} if axes > 1 else {}  # type: ignore[dict-item]
    named = call.named(kernel_size=None, stride=None, padding=0, **others)
    if (time := axis - len(shape) + axes) < 0:
        return None
    kernel, padding = per_axis(named["kernel_size"], axes), per_axis(named["padding"], axes)
    span = (kernel[time] - 1) * per_axis(named.get("dilation", 1), axes)[time] + 1
    step, end = per_axis(named["stride"] or kernel, axes)[time], shape[axis] + padding[time]
    if not is_max and (named["ceil_mode"] or (padding[time] and not named["count_include_pad"])):
        raise call.refusal(
            "it averages fewer frames at the ends of the signal",
            "Use ceil_mode=False and count_include_pad=True.",
        )
    if named["ceil_mode"]:
        end = (call.results[0].shape[axis] - 1) * step + span - padding[time]
    rest = (call.function, (), named | {"padding": with_item(padding, time, 0)})
    return [Move(padding[time], end, -math.inf if is_max else 0.0, span, step, rest)]


def _unfold(call: Call, shape: Shape, axis: int) -> list[Move] | None:
    if call.function is not functional.unfold:
        named = call.named(dimension=None, size=None, step=None)
        rest = (call.function, (), named)
        is_time = named["dimension"] % len(shape) == axis
        return [Move(span=named["size"], step=named["step"], rest=rest)] if is_time else None
    named = call.named(kernel_size=None, dilation=1, padding=0, stride=1)
    # Its result has the rows of an image one after another, so only those can be frames.
    if axis != len(shape) - 2:
        return None
    kernel, dilation, padding, stride = (per_axis(value, 2) for value in named.values())
    rest = (call.function, (), named | {"padding": (0, padding[1])})
    span = (kernel[0] - 1) * dilation[0] + 1
    return [Move(padding[0], shape[axis] + padding[0], 0.0, span, stride[0], rest)]


def _stft(call: Call, shape: Shape, axis: int) -> list[Move] | None:
    named = call.named(n_fft=None)
    if axis != len(shape) - 1:
        return None
    size, pad = named["n_fft"], named["n_fft"] // 2 if named["center"] else 0
    fill = _fill(call, named["pad_mode"], 0.0) if pad else 0.0
    rest = (call.function, (), named | {"center": False})
    return [Move(pad, shape[axis] + pad, fill, size, named["hop_length"] or size // 4, rest)]


def _diff(call: Call, shape: Shape, axis: int) -> list[Move] | None:
    named = call.named(n=1, dim=-1)
    if named["dim"] % len(shape) != axis or len(call.operands) > 1:
        return None
    return [Move(span=named["n"] + 1, rest=(call.function, (), named))]


def _fill(call: Call, mode: str, value: float | None) -> Fill:
    if mode == "circular":
        raise call.refusal(
            "circular padding puts the signal's end before its start",
            "Pad with a constant, or with mode 'replicate' or 'reflect'.",
        )
    return (value or 0.0) if mode == "constant" else mode


def _pad(call: Call, shape: Shape, axis: int) -> list[Move] | None:
    named, from_end = call.named(pad=None, mode="constant", value=None), len(shape) - axis
    amounts, place = list(map(int, named["pad"])), slice(2 * from_end - 2, 2 * from_end)
    if not any(amounts[place]):
        return None
    left, right = amounts[place]
    amounts[place] = (0, 0)
    rest = (functional.pad, (), named | {"pad": amounts}) if any(amounts) else None
    return [Move(left, shape[axis] + right, _fill(call, named["mode"], named["value"]), rest=rest)]


def _cat(call: Call, shape: Shape, axis: int) -> list[Move] | None:
    """Constants that are joined to a signal along time are padding."""
    named, pieces = call.named(dim=0), call.operands
    signals = [at for at, piece in enumerate(pieces) if piece.is_signal]
    if len(signals) != 1 or named.get("axis", named["dim"]) % len(shape) != axis:
        return None
    sides = []
    for side in (pieces[: signals[0]], pieces[signals[0] + 1 :]):
        filled = [piece.value for piece in side if piece.value.numel()]
        values = {value for tensor in filled for value in tensor.unique().tolist()} or {0.0}
        if len(values) > 1:
            raise call.refusal(
                "it joins frames of several values to the signal",
                "Pad with one value, or pass those frames to step as part of the signal.",
            )
        sides.append((sum(tensor.shape[axis] for tensor in filled), *values))
    (left, first), (right, last) = sides
    moves = [Move(left, None, first), Move(0, left + shape[axis] + right, last)]
    return moves if left or right else None


def _narrow(call: Call, shape: Shape, axis: int) -> list[Move] | None:
    dim, start, length = map(int, call.named(dim=None, start=None, length=None).values())
    return [Move(-start, start + length)] if dim % len(shape) == axis and start >= 0 else None


def _subscript(call: Call, shape: Shape, axis: int) -> list[Move] | None:
    index = call.arguments[0][1]
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(item in (Ellipsis, None) or type(item) in (slice, int) for item in items):
        return None
    if Ellipsis in items:
        at = items.index(Ellipsis)
        items[at : at + 1] = [slice(None)] * (len(shape) - len(items) + items.count(None) + 1)
    places = [at for at, item in enumerate(items) if item is not None]
    cut = items[places[axis]] if axis < len(places) else slice(None)
    if not isinstance(cut, slice) or cut == slice(None) or (cut.start or 0) < 0:
        return None
    _, stop, step = cut.indices(shape[axis])
    items[places[axis]] = slice(None, None, step)
    is_whole = all(
        isinstance(item, slice) and item.indices(size) == (0, size, 1)
        for item, size in zip(items, (*shape, 1), strict=False)
    )
    rest: Any = None if is_whole else (call.function, (tuple(items),), {})
    # A stop past the end of this signal may still cut a longer one.
    return [Move(-int(cut.start or 0), max(stop, int(cut.stop or 0)), step=step, rest=rest)]


RULES: dict[str, Rule] = {
    **{f"conv{axes}d": _convolution for axes in (1, 2, 3)},
    **{f"{kind}_pool{axes}d": _pool for kind in ("max", "avg") for axes in (1, 2, 3)},
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    "unfold": _unfold,
    "stft": _stft,
    "diff": _diff,
    "pad": _pad,
    "narrow": _narrow,
    "__getitem__": _subscript,
}
