"""Reading the calls that move along the time axis: convolutions, pools, pads and slices."""

from typing import Any

import torch
from attrs import field, frozen
from torch.nn import functional

from multientry.recipes.streams.recording import Call, Ref, refs_of

# Each one's parameters after its input, and the number of axes that it slides over.
_CONVOLUTION = {"weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_POOL = {"kernel_size": None, "stride": None, "padding": 0}
_MAX_POOL = _POOL | {"dilation": 1, "ceil_mode": False, "return_indices": False}
_AVERAGE_POOL = _POOL | {"ceil_mode": False, "count_include_pad": True}
_SLIDING: dict[str, tuple[dict[str, Any], int]] = {
    "conv1d": (_CONVOLUTION, 1),
    "conv2d": (_CONVOLUTION, 2),
    "max_pool1d": (_MAX_POOL, 1),
    "max_pool2d": (_MAX_POOL, 2),
    "avg_pool1d": (_AVERAGE_POOL, 1),
    "avg_pool2d": (_AVERAGE_POOL | {"divisor_override": None}, 2),
}
PAD_LEFT = "Pad on the left alone, or cut the extra frames off the end."


@frozen
class Motion:
    """What a call does along time, and `rest`: the call that does the remainder, if any.

    The signal gets `left` and `right` frames of `fill`, or loses them if they are negative.
    Then a window of `span` frames moves over it by `step`.
    """

    left: int = 0
    right: int = 0
    fill: float | None = 0.0
    span: int = 1
    step: int = 1
    rest: tuple[Any, tuple[Any, ...], dict[str, Any]] | None = field(default=None, eq=False)


def motion(call: Call, shape: torch.Size, axis: int) -> Motion | None:
    """None if the call is none of those known here. `shape` is that of its first argument."""
    args, _ = call.arguments
    if not args or not isinstance(args[0], Ref) or len(refs_of(call.arguments)) > 1:
        return None
    if call.name in _SLIDING:
        return _sliding(call, len(shape) - axis)
    if call.name == "pad":
        return _pad(call, len(shape) - axis)
    if call.name == "__getitem__":
        return _subscript(call, shape, axis)
    if call.name == "narrow":
        named = _named(call, {"dim": None, "start": None, "length": None})
        if named["dim"] % len(shape) == axis and named["start"] >= 0:
            return Motion(-named["start"], named["start"] + named["length"] - shape[axis])
    return None


def _named(call: Call, defaults: dict[str, Any]) -> dict[str, Any]:
    args, kwargs = call.arguments
    return defaults | dict(zip(defaults, args[1:], strict=False)) | kwargs


def _sliding(call: Call, from_end: int) -> Motion | None:
    defaults, axes = _SLIDING[call.name]
    if from_end > axes:
        return None
    named, time = _named(call, defaults), axes - from_end

    def per_axis(value: Any) -> list[int]:
        return torch.tensor(value).expand(axes).tolist()

    convolves = "weight" in named
    kernel = per_axis(named["weight"].shape[2:] if convolves else named["kernel_size"])
    span = (kernel[time] - 1) * per_axis(named.get("dilation", 1))[time] + 1
    step = per_axis(named["stride"] or kernel)[time]
    if named["padding"] == "same":
        if span > 1:
            raise call.refusal("padding='same' makes it look ahead", PAD_LEFT)
        return None
    padding = per_axis(0 if named["padding"] == "valid" else named["padding"])
    pad, padding[time] = padding[time], 0
    if not convolves and (pad or named["ceil_mode"]):
        raise call.refusal("it pools past the end of the signal", "Use no padding or ceil_mode.")
    rest = (call.function, (), named | {"padding": padding})
    return Motion(pad, pad, 0.0, span, step, rest)


def _pad(call: Call, from_end: int) -> Motion | None:
    named = _named(call, {"pad": None, "mode": "constant", "value": None})
    amounts, place = list(named["pad"]), slice(2 * from_end - 2, 2 * from_end)
    if not any(amounts[place]):
        return None
    if named["mode"] not in ("constant", "replicate"):
        raise call.refusal(
            f"{named['mode']!r} padding reads later frames", "Pad with a constant, or replicate."
        )
    (left, right), amounts[place] = amounts[place], (0, 0)
    fill = (named["value"] or 0.0) if named["mode"] == "constant" else None
    rest = (functional.pad, (), named | {"pad": amounts}) if any(amounts) else None
    return Motion(left, right, fill, rest=rest)


def _subscript(call: Call, shape: torch.Size, axis: int) -> Motion | None:
    index = call.arguments[0][1]
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(item is Ellipsis or isinstance(item, slice) for item in items):
        return None
    if Ellipsis in items:
        at = items.index(Ellipsis)
        items[at : at + 1] = [slice(None)] * (len(shape) - len(items) + 1)
    if axis >= len(items) or items[axis] == slice(None) or (items[axis].start or 0) < 0:
        return None
    start, stop, step = items[axis].indices(shape[axis])
    # A fixed stop past the end of this signal would still cut a longer one.
    stop = max(stop, items[axis].stop or 0)
    items[axis] = slice(None, None, step)
    whole = all(
        item.indices(size) == (0, size, 1) for item, size in zip(items, shape, strict=False)
    )
    rest: Any = None if whole else (call.function, (tuple(items),), {})
    return Motion(-start, stop - shape[axis], step=step, rest=rest)
