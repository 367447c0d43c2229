"""Elementwise operators, copies and fills.

Kernels promote dtypes by rules of their own and compute in half precision, so every operand is
cast here to the dtype that eager computes in.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._prims_common import is_integer_dtype as is_integer
from torch.fx.experimental.symbolic_shapes import statically_known_true as certain

from multientry.lowering.capture.recorder import Recorder, View
from multientry.lowering.capture.rules import rule
from multientry.lowering.capture.views import broadcast_to
from multientry.lowering.graph import Value
from multientry.lowering.sizes import broadcast, plain, shape_of
from multientry.state.errors import Error

aten = torch.ops.aten
_LOGICAL = (aten.logical_and, aten.logical_or, aten.logical_xor, aten.logical_not)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype that eager computes in."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def as_dtype(operand: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(operand, Tensor):
        return operand.to(dtype)
    return torch.full((), operand, dtype=dtype)


def pointwise(recorder: Recorder, op: OpOverload, args: list[Any], like: Tensor) -> Tensor:
    """Records a call that has a kernel. `like` is the fake result."""
    writer, shape = recorder.writer, shape_of(like.shape)
    common = wide(like.dtype)
    if like.dtype == torch.bool and op.overloadpacket not in _LOGICAL and op is not aten.where.self:
        given = [arg for arg in args if arg is not None]
        common = torch.result_type(*given[:2]) if len(given) > 1 else args[0].dtype
    views = [recorder.view_of(arg) if isinstance(arg, Tensor) else None for arg in args]
    compact = [view and _unexpanded(view) for view in views]
    if broadcast(*(view.shape for view in compact if view)) == shape:
        views = compact
    operands = []
    for argument, arg, view in zip(op._schema.arguments, args, views, strict=False):
        if view is not None:
            value = recorder.read_view(view)
            keeps = argument.name == "condition" or value.dtype.is_complex
            operands.append(value if keeps else writer.cast(value, common))
        elif arg is not None and "Tensor" in str(argument.type):
            # Eager wraps an integer that does not fit, which the kernel that fills refuses.
            own = torch.int64 if isinstance(arg, torch.SymInt) and is_integer(common) else common
            operands.append(writer.cast(writer.scalar(plain(arg), own), common))
        else:
            operands.append(plain(arg))
    result = writer.call(op, *operands, dtype=wide(like.dtype), shape=shape)
    return recorder.tensor(writer.cast(result, like.dtype), like)


def _unexpanded(view: View) -> View:
    axes = tuple((1 if stride == 0 else size, stride) for size, stride in view.axes)
    return View(view.memory, axes, view.offset)


def refuse_smearing(recorder: Recorder, target: Tensor, source: Tensor) -> None:
    """Eager overwrites some elements before it reads them, in an order that it does not promise."""
    written, read = recorder.view_of(target), recorder.view_of(source)
    if written.memory is not read.memory or written == read:
        return
    read = recorder.view_of(broadcast_to(recorder, source, target.shape))
    if smears(written, read):
        raise Error(
            "It writes over elements that the same operator has yet to read, which in eager has "
            "no defined result.\nRead from a .clone() of the source."
        )


def smears(written: View, read: View) -> bool:
    numbers = (*written.shape, *written.strides, *read.strides, written.offset, read.offset)
    if not all(isinstance(number, int) for number in numbers) or 0 in written.shape:
        return False
    order = sorted(range(len(written.axes)), key=lambda dim: -written.strides[dim])

    def addresses(view: View) -> Any:
        steps = np.ix_(*(np.arange(view.shape[dim]) * view.strides[dim] for dim in order))
        return np.ravel(sum(steps, view.offset))

    writes, reads = addresses(written), addresses(read)
    when = np.searchsorted(writes, reads).clip(max=len(writes) - 1)
    return bool(((writes[when] == reads) & (when < np.arange(len(reads)))).any())


@rule(aten.copy_.default)
def copy_(recorder: Recorder, x: Tensor, source: Any, _non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):
        return fill_(recorder, x, source)
    if recorder.view_of(x) != recorder.view_of(source):
        refuse_smearing(recorder, x, source)
        recorder.write(x, recorder.read(broadcast_to(recorder, source.to(x.dtype), x.shape)))
    return x


@rule(aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)
def fill_(recorder: Recorder, x: Tensor, fill: Any = 0) -> Tensor:
    return x.copy_(fill.clone() if isinstance(fill, Tensor) else x.new_full((), fill))


@rule(aten.clone.default)
def clone(recorder: Recorder, x: Tensor, memory_format: Any) -> Tensor:
    like = recorder.fake_call(aten.clone.default, x, memory_format=memory_format)
    return recorder.tensor(recorder.read(x), like)


@rule(aten._to_copy.default)
def to_copy(recorder: Recorder, x: Tensor, dtype: Any, *options: Any) -> Tensor:
    like = recorder.fake_call(aten._to_copy.default, x, dtype=dtype, memory_format=options[-1])
    return recorder.tensor(recorder.writer.cast(recorder.read(x), like.dtype), like)


def _filler(op: OpOverload, fill: Any) -> None:
    """Makes the rule for a factory. `fill` is its number, or the name of that argument."""

    @rule(op)
    def factory(recorder: Recorder, *args: Any) -> Tensor:
        given = list(zip(op._schema.arguments, args, strict=True))
        keywords = {argument.name: arg for argument, arg in given if argument.kwarg_only}
        like = recorder.fake_call(op, *args[: len(args) - len(keywords)], **keywords)
        number = next((arg for argument, arg in given if argument.name == fill), fill)
        return recorder.tensor(_full(recorder, like, plain(number)), like)


def _full(recorder: Recorder, like: Tensor, number: Any) -> Value:
    writer, shape = recorder.writer, shape_of(like.shape)
    if like.dtype.is_complex and number != 0:
        return writer.expand(writer.scalar(number, like.dtype), shape)
    if isinstance(number, int | float) and not like.dtype.is_complex:
        # The kernel refuses a number that eager rounds, wraps or overflows.
        number = recorder.number_in(number, like.dtype)
    return writer.full(shape, number, like.dtype)


for _fill, _ops in {
    0: (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default),
    1: (aten.ones.default, aten.ones_like.default, aten.new_ones.default),
    "fill_value": (aten.full.default, aten.full_like.default, aten.new_full.default),
    "s": (aten.scalar_tensor.default,),
}.items():
    for _op in _ops:
        _filler(_op, _fill)
for _op in (
    aten.empty.memory_format,
    aten.empty_like.default,
    aten.empty_strided.default,
    aten.empty_permuted.default,
    aten.new_empty.default,
    aten.new_empty_strided.default,
):
    _filler(_op, 0)


@rule(aten.add.Scalar, aten.add.Tensor)
def add(recorder: Recorder, x: Tensor, other: Any, alpha: Any) -> Tensor:
    return _arithmetic(recorder, aten.add.Tensor, x, _scaled(other, alpha))


@rule(aten.sub.Scalar, aten.sub.Tensor)
def sub(recorder: Recorder, x: Tensor, other: Any, alpha: Any) -> Tensor:
    return _arithmetic(recorder, aten.sub.Tensor, x, _scaled(other, alpha))


@rule(aten.rsub.Scalar, aten.rsub.Tensor)
def rsub(recorder: Recorder, x: Tensor, other: Any, alpha: Any) -> Tensor:
    like = recorder.fake_call(aten.sub.Tensor, x, other)
    return pointwise(recorder, aten.sub.Tensor, [other, _scaled(x, alpha)], like)


@rule(aten.mul.Scalar)
def mul(recorder: Recorder, x: Tensor, other: Any) -> Tensor:
    return _arithmetic(recorder, aten.mul.Tensor, x, other)


@rule(aten.div.Scalar)
def div(recorder: Recorder, x: Tensor, other: Any) -> Tensor:
    return _arithmetic(recorder, aten.div.Tensor, x, other)


def _scaled(operand: Any, alpha: Any) -> Any:
    return operand if certain(alpha == 1) else operand * alpha


def _arithmetic(recorder: Recorder, op: OpOverload, *args: Any) -> Tensor:
    return pointwise(recorder, op, list(args), recorder.fake_call(op, *args))


@rule(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(recorder: Recorder, x: Any, divisor: Any) -> Tensor:
    """The kernel gives an integer remainder the sign of the dividend, as C does."""
    dtype = torch.result_type(x, divisor)
    is_positive = not isinstance(divisor, Tensor) and certain(divisor > 0)
    x, divisor = as_dtype(x, dtype), as_dtype(divisor, dtype)
    like = recorder.fake_call(aten.mul.Tensor, x, divisor)
    if dtype.is_floating_point:
        rest = pointwise(recorder, aten.fmod.Tensor, [x, divisor], like)
    else:
        rest = pointwise(recorder, aten.remainder.Tensor, [x, divisor], like)
    if is_positive:
        return torch.where(rest < 0, rest + divisor, rest)
    return torch.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


@rule(aten.pow.Tensor_Scalar)
def power(recorder: Recorder, x: Tensor, exponent: Any) -> Any:
    """Eager multiplies for these too, and delegates can."""
    if not torch.result_type(x, exponent).is_floating_point:
        x = x.to(torch.result_type(x, exponent))
        return x * x if certain(exponent == 2) else x ** torch.full((), exponent)
    if x.dtype != torch.float32 or not isinstance(exponent, int | float):
        return NotImplemented
    shortcuts = {2: lambda: x * x, 3: lambda: x * x * x, 0.5: x.sqrt, -0.5: x.rsqrt}
    return shortcuts[exponent]() if exponent in shortcuts else NotImplemented


@rule(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(recorder: Recorder, x: Tensor, mask: Tensor, fill: Any) -> Tensor:
    fill = fill.to(x.dtype) if isinstance(fill, Tensor) else x.new_full((), fill)
    return torch.where(mask, fill, x)


@rule(aten.arange.default, aten.arange.start, aten.arange.start_step)
def arange(recorder: Recorder, *args: Any) -> Tensor:
    *bounds, dtype, _layout, _device, _pinned = args
    start, end, step = {1: (0, *bounds, 1), 2: (*bounds, 1), 3: bounds}[len(bounds)]
    if not all(isinstance(bound, int | torch.SymInt) for bound in bounds):
        count = math.ceil((end - start) / step)
        if dtype == torch.int64:  # Eager rounds the start and the step, for this dtype alone.
            start, step = math.trunc(start), math.trunc(step)
        steps = torch.arange(count).to(torch.float64) * step + start
        return steps.to(dtype or torch.get_default_dtype())
    torch._check((end - start) * step >= 0, lambda: "a range ends before it starts")
    count = -((start - end) // step) if not certain(step == 1) else end - start
    value = recorder.writer.arange(plain(count), plain(start), plain(step))
    return recorder.tensor(recorder.writer.cast(value, dtype or torch.int64))


@rule(aten._local_scalar_dense.default)
def item(recorder: Recorder, x: Tensor) -> Any:
    return recorder.item(recorder.read(x))


@rule(aten._assert_async.default, aten._assert_async.msg)
def assert_async(recorder: Recorder, x: Tensor, message: str = "an assertion failed") -> None:
    holds: Any = x.bool().item()
    torch._check(holds, lambda: message)


@rule(aten._assert_scalar.default)
def assert_scalar(recorder: Recorder, condition: Any, message: str) -> None:
    torch._check(condition, lambda: message)


@rule(aten._is_all_true.default)
def is_all_true(recorder: Recorder, x: Tensor) -> Tensor:
    return x.all()


@rule(aten._assert_tensor_metadata.default)
def assert_metadata(recorder: Recorder, *_facts: Any) -> None:
    return None
