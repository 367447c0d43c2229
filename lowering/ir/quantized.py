"""The operators of quantised layers. Their bodies say what they compute.

No kernel runs them, so passes write them only for XNNPACK. A weight is `integers * scales`, where
both have a row for each output, and each scale covers an equal share of the row.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from multientry.lowering.ir.graph import Value

_LIBRARY = torch.library.Library("multientry", "FRAGMENT")
_FITS: WeakKeyDictionary[Value, bool] = WeakKeyDictionary()


def fits_four_bits(integers: Value) -> bool:
    if integers not in _FITS:
        assert integers.data is not None
        least, most = integers.data.aminmax()
        _FITS[integers] = bool(least >= -8 and most <= 7 and integers.shape[-1] % 2 == 0)
    return _FITS[integers]


def dequantized(integers: Tensor, scales: Tensor) -> Tensor:
    return (integers.view(*scales.shape, -1) * scales[..., None]).view(integers.shape)


def rounded_rows(x: Tensor, dims: int = 1) -> Tensor:
    """`x` as XNNPACK rounds it, with 256 levels for each row of its last `dims` dimensions."""
    if x.numel() == 0:
        return x
    row, exact = tuple(range(-dims, 0)), x.float()
    low, high = exact.amin(row, True).clamp(max=0), exact.amax(row, True).clamp(min=0)
    step = ((high - low) / 255).clamp(min=torch.finfo(torch.float32).tiny)
    lowest = (low / step).round()
    return ((exact / step).round().clamp(lowest, lowest + 255) * step).to(x.dtype)


def _linear(x: Tensor, integers: Tensor, scales: Tensor, bias: Tensor, rounds: bool) -> Tensor:
    x = rounded_rows(x) if rounds else x
    return torch.nn.functional.linear(x, dequantized(integers, scales), bias)


def _convolution(
    x: Tensor, integers: Tensor, scales: Tensor, bias: Tensor, *options: object
) -> Tensor:
    """`integers` is (outputs, inputs of a group, *kernel), even for a transposed convolution."""
    weight, (_, _, _, transposed, _, groups) = dequantized(integers, scales), options
    if transposed:
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return torch.ops.aten.convolution(x, weight, bias, *options)


def _fake_quantize(x: Tensor, scale: float, zero: int) -> Tensor:
    return (((x * (1 / scale)).round() + zero).clamp(-128, 127) - zero) * scale


_LAYER = "Tensor x, Tensor integers, Tensor scales, Tensor? bias"
_WINDOW = "int[] stride, int[] padding, int[] dilation, bool transposed, int[] extra, int groups"
for _schema, _body in (
    (f"linear({_LAYER}, bool rounds_inputs)", _linear),
    (f"convolution({_LAYER}, {_WINDOW})", _convolution),
    ("fake_quantize(Tensor x, float scale, int zero)", _fake_quantize),
):
    _LIBRARY.impl(_LIBRARY.define(f"{_schema} -> Tensor"), _body, "CPU")

LINEAR = torch.ops.multientry.linear.default
CONVOLUTION = torch.ops.multientry.convolution.default
FAKE_QUANTIZE = torch.ops.multientry.fake_quantize.default
