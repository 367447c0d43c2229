"""Exact powers of integers."""

from typing import Any

import torch

from multientry.lowering.ir.graph import Value
from multientry.lowering.ir.writer import Writer

aten = torch.ops.aten


def integer_power(writer: Writer, base: Value, exponent: Value) -> Value:
    """For int64 tensors of one shape. The kernel goes through a double, which holds 53 bits."""

    def call(op: Any, *args: Any, dtype: torch.dtype | None = None) -> Value:
        return writer.pointwise(op, *args, dtype=dtype)

    def where(condition: Value, if_true: Value, if_false: Value) -> Value:
        return call(aten.where.self, writer.cast(condition, torch.bool), if_true, if_false)

    # Past 63, and below 0, only the powers of 0, 1 and -1 are whole numbers that fit.
    is_odd = call(aten.bitwise_and.Scalar, exponent, 1)
    is_negative = call(aten.lt.Scalar, exponent, 0, dtype=torch.bool)
    is_far = call(
        aten.logical_or.default, is_negative, call(aten.gt.Scalar, exponent, 63, dtype=torch.bool)
    )
    bits = where(is_far, call(aten.add.Scalar, is_odd, 64), exponent)
    is_large = call(aten.ne.Scalar, call(aten.abs.default, base), 1, dtype=torch.bool)
    vanishes = call(aten.logical_and.default, is_negative, is_large)
    result = writer.cast(call(aten.logical_not.default, vanishes), torch.int64)
    for bit in range(7):
        is_set = call(aten.bitwise_and.Scalar, bits, 1 << bit)
        result = where(is_set, call(aten.mul.Tensor, result, base), result)
        base = call(aten.mul.Tensor, base, base)
    return result
