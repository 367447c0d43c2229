"""Max pooling that no delegate took. Its kernel skips NaN, where eager hands it on."""

import math
from collections.abc import Sequence

import torch
from attrs import evolve

from multientry.lowering.ir.graph import Function, Node, Value
from multientry.lowering.ir.writer import Writer, rewrite

aten = torch.ops.aten


def max_pooling_as_kernels(function: Function) -> Function:
    return rewrite(function, _with_nan)


def _with_nan(writer: Writer, node: Node) -> Sequence[Value] | None:
    if node.op is not aten.max_pool2d_with_indices.default:
        return None
    x, *options = node.args
    if not x.dtype.is_floating_point:
        return None

    def pool(value: Value) -> Value:
        return writer.node(node.op, (value, *options), [evolve(r) for r in node.results]).result

    is_nan = writer.pointwise(aten.isnan.default, x, dtype=torch.bool)
    has_nan = writer.cast(pool(writer.cast(is_nan, x.dtype)), torch.bool)
    return [writer.pointwise(aten.where.self, has_nan, writer.scalar(math.nan, x.dtype), pool(x))]
