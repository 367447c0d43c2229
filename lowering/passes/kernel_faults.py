"""Corrections for the nodes that no delegate took, where their kernels depart from eager."""

import math
from collections.abc import Sequence

import torch
from attrs import evolve

from multientry.lowering.ir.graph import Function, Node, Value
from multientry.lowering.ir.precision import LONGEST_FLOAT_SUM
from multientry.lowering.ir.sizes import plain
from multientry.lowering.ir.writer import Writer, rewrite
from multientry.lowering.upstream.kernels import by_name

aten = torch.ops.aten


def correct_kernels(function: Function) -> Function:
    def rule(writer: Writer, node: Node) -> Sequence[Value] | None:
        return _CORRECTIONS[node.op](writer, node) if node.op in _CORRECTIONS else None

    return rewrite(function, rule)


def _renormalised(writer: Writer, node: Node) -> Sequence[Value] | None:
    """The total of a long softmax drifts, so the result is divided by its own sum in float64."""
    x, dim, _ = node.args
    if x.dtype != torch.float32 or writer.ranges.upper(x.shape[dim]) <= LONGEST_FLOAT_SUM:
        return None
    result = writer.node(node.op, node.args, [evolve(node.result)]).result
    is_log = node.op is aten._log_softmax.default
    weights = writer.pointwise(aten.exp.default, result) if is_log else result
    shape = list(x.shape)
    shape[dim] = 1
    args = (weights, (dim,), True, torch.float64)
    total = writer.call(aten.sum.dim_IntList, *args, dtype=torch.float64, shape=tuple(shape))
    total = writer.cast(writer.pointwise(aten.log.default, total) if is_log else total, x.dtype)
    return [writer.pointwise(aten.sub.Tensor if is_log else aten.div.Tensor, result, total)]


def _with_nan(writer: Writer, node: Node) -> Sequence[Value] | None:
    """The kernel for max pooling skips NaN, where eager hands it on."""
    x, *options = node.args
    if not x.dtype.is_floating_point:
        return None

    def pool(value: Value) -> Value:
        return writer.node(node.op, (value, *options), [evolve(r) for r in node.results]).result

    is_nan = writer.pointwise(aten.isnan.default, x, dtype=torch.bool)
    has_nan = writer.cast(pool(writer.cast(is_nan, x.dtype)), torch.bool)
    return [writer.pointwise(aten.where.self, has_nan, writer.scalar(math.nan, x.dtype), pool(x))]


def _without_negative_zero(writer: Writer, node: Node) -> Sequence[Value] | None:
    """The kernel leaves -0.0 as it is, so that `1 / x.abs()` would be -inf."""
    if not node.result.dtype.is_floating_point:
        return None
    result = writer.node(node.op, node.args, [evolve(node.result)]).result
    return [writer.pointwise(aten.add.Tensor, result, writer.scalar(0.0, result.dtype))]


def _quiet_mean(writer: Writer, node: Node) -> Sequence[Value] | None:
    """The kernel logs a line in every call that names a dtype."""
    x, dims, _, dtype = by_name(node.op, node.args).values()
    if dtype is None:
        return None
    total = writer.call(aten.sum.dim_IntList, *node.args, dtype=dtype, shape=node.result.shape)
    count = writer.scalar(plain(math.prod(x.shape[dim] for dim in dims)), dtype)
    return [writer.pointwise(aten.div.Tensor, total, count)]


_CORRECTIONS = {
    aten.mean.dim: _quiet_mean,
    aten.abs.default: _without_negative_zero,
    aten._softmax.default: _renormalised,
    aten._log_softmax.default: _renormalised,
    aten.max_pool2d_with_indices.default: _with_nan,
}
