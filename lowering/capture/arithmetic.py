"""Elementwise operators whose kernels are missing, or round differently from eager."""

import math
from typing import Any

import torch
from torch import Tensor

from multientry.lowering.capture.elementwise import pointwise, wide
from multientry.lowering.capture.recorder import Recorder
from multientry.lowering.capture.rules import rule
from multientry.lowering.scalars import integer_power

aten = torch.ops.aten


def as_dtype(operand: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(operand, Tensor):
        return operand.to(dtype)
    return torch.full((), operand, dtype=dtype)


def _promoted(left: Any, right: Any) -> tuple[Tensor, Tensor, torch.dtype]:
    """Both in the dtype that eager computes in, and the dtype of the result."""
    dtype = torch.result_type(left, right)
    return as_dtype(left, wide(dtype)), as_dtype(right, wide(dtype)), dtype


def _kernel(recorder: Recorder, op: Any, left: Tensor, right: Tensor) -> Tensor:
    return pointwise(recorder, op, [left, right], recorder.fake_call(aten.mul.Tensor, left, right))


@rule(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(recorder: Recorder, x: Any, divisor: Any) -> Tensor:
    """On floats the kernel may give 2.9999998 for 3, and it ignores the sign of a zero divisor."""
    x, divisor, dtype = _promoted(x, divisor)
    if not dtype.is_floating_point:
        return _kernel(recorder, aten.floor_divide.default, x, divisor)
    rest = x.fmod(divisor)
    whole = ((x - rest) / divisor).round()
    floor = torch.where((rest != 0) & ((rest < 0) != (divisor < 0)), whole - 1, whole)
    return torch.where(divisor == 0, x / divisor, floor).to(dtype)


@rule(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(recorder: Recorder, x: Any, divisor: Any) -> Tensor:
    """The kernel takes integers through a double, which holds only 53 bits."""
    x, divisor, dtype = _promoted(x, divisor)
    if dtype.is_floating_point:
        return _kernel(recorder, aten.fmod.Tensor, x, divisor).to(dtype)
    rest = x % divisor
    return torch.where((rest != 0) & ((x < 0) != (divisor < 0)), rest - divisor, rest)


@rule(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(recorder: Recorder, x: Any, divisor: Any, rounding: str | None) -> Tensor:
    if rounding is None:
        return torch.div(x, divisor)
    if rounding == "floor":
        return torch.floor_divide(x, divisor)
    if torch.result_type(x, divisor).is_floating_point:
        return torch.div(x, divisor).trunc()
    return torch.floor_divide(x - torch.fmod(x, divisor), divisor)


@rule(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(recorder: Recorder, base: Any, exponent: Any) -> Tensor:
    base, exponent, dtype = _promoted(base, exponent)
    if dtype.is_floating_point:
        return _kernel(recorder, aten.pow.Tensor_Tensor, base, exponent).to(dtype)
    operands = (recorder.read(x.long()) for x in torch.broadcast_tensors(base, exponent))
    return recorder.tensor(integer_power(recorder.writer, *operands)).to(dtype)


@rule(aten.exp2.default)
def exp2(recorder: Recorder, x: Tensor) -> Tensor:
    return torch.pow(2.0, x)


@rule(aten.erfc.default)
def erfc(recorder: Recorder, x: Tensor) -> Tensor:
    exact = x.double()
    # Far out, 1 - erf has no digits left, and a continued fraction converges quickly.
    far = fraction = exact.clamp(min=3)
    for term in range(24, 0, -1):
        fraction = far + term / 2 / fraction
    tail = (-far * far).exp() / (fraction * math.sqrt(math.pi))
    return torch.where(exact > 3, tail, 1 - exact.erf()).to(torch.result_type(x, 1.0))


@rule(aten.hypot.default)
def hypot(recorder: Recorder, x: Tensor, y: Tensor) -> Tensor:
    x, y, dtype = _promoted(x.abs(), y.abs())
    larger = torch.maximum(x, y)
    ratio = torch.where(larger == 0, 0, torch.minimum(x, y) / larger)
    length = larger * (1 + ratio * ratio).sqrt()
    return torch.where(x.isinf() | y.isinf(), math.inf, length).to(dtype)


@rule(aten.fmax.default)
def fmax(recorder: Recorder, x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x >= y) | y.isnan(), x, y)


@rule(aten.fmin.default)
def fmin(recorder: Recorder, x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x <= y) | y.isnan(), x, y)


@rule(aten.signbit.default)
def signbit(recorder: Recorder, x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0)


@rule(aten.angle.default)
def angle(recorder: Recorder, x: Tensor) -> Tensor:
    x = x.to(torch.result_type(x, 1.0))
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@rule(aten.__lshift__.Tensor, aten.__lshift__.Scalar)
def shift_left(recorder: Recorder, x: Tensor, bits: Any) -> Tensor:
    return torch.bitwise_left_shift(x, bits)


@rule(aten.__rshift__.Tensor, aten.__rshift__.Scalar)
def shift_right(recorder: Recorder, x: Tensor, bits: Any) -> Tensor:
    return torch.bitwise_right_shift(x, bits)


@rule(aten.equal.default)
def equal(recorder: Recorder, x: Tensor, y: Tensor) -> Any:
    return x.shape == y.shape and (x == y).all().item()
