"""Tensors made from numbers alone."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as certain

from multientry.lowering.capture.recorder import Recorder
from multientry.lowering.capture.rules import rule
from multientry.lowering.ir.graph import Value
from multientry.lowering.ir.sizes import plain, shape_of
from multientry.lowering.upstream.kernels import by_name, call_with
from multientry.lowering.upstream.operators import OpOverload

aten = torch.ops.aten


def _filler(op: OpOverload, fill: Any) -> None:
    """Makes the rule for a factory. `fill` is its number, or the name of that argument."""

    @rule(op)
    def factory(recorder: Recorder, *args: Any) -> Tensor:
        like = call_with(op, args, functools.partial(recorder.fake_call, op))
        number = by_name(op, args).get(fill, fill)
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
