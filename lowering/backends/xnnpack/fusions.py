"""Runs of nodes that XNNPACK does better as one. Only this backend ever sees the fused nodes."""

import enum
import math
from collections.abc import Sequence

import torch
from attrs import evolve

from multientry.lowering.backends.xnnpack.subgraph import LARGEST_RANK
from multientry.lowering.ir.graph import Function, Node, Value, pruned
from multientry.lowering.ir.precision import LONGEST_FLOAT_SUM
from multientry.lowering.ir.writer import Writer, rewrite
from multientry.lowering.upstream.kernels import by_name

aten = torch.ops.aten


class Fused(enum.Enum):
    INVERSE_NORM = "squares, count, divisor, epsilon: rsqrt(sum of squares / divisor + epsilon)"


def fuse(function: Function) -> Function:
    return evolve(function, body=pruned(rewrite(function, _inverse_norm).body))


def summed_terms(node: Node | None) -> int:
    """How many terms a sum or a mean has, if XNNPACK can take it, else 0."""
    if node is None or node.op not in (aten.mean.dim, aten.sum.dim_IntList):
        return 0
    x, dims, *_ = by_name(node.op, node.args).values()
    rank = len(x.shape)
    if not dims or not len(dims) < rank <= LARGEST_RANK or x.dtype != torch.float32 or 0 in x.shape:
        return 0
    count = math.prod(x.shape[-len(dims) :])
    is_last = min(dim % rank for dim in dims) == rank - len(dims)
    return count if is_last and isinstance(count, int) and count <= LONGEST_FLOAT_SUM else 0


def _inverse_norm(writer: Writer, node: Node) -> Sequence[Value] | None:
    """XNNPACK's square root is wrong near infinity, and its reciprocal root there and at zero.

    In a norm, epsilon bounds `divisor / total`, so the root of that is safe. It is 0 if the
    squares overflow, as in eager.
    """
    is_root = node.op is aten.rsqrt.default and node.result.dtype == torch.float32
    add = writer.producer(node.args[0], aten.add.Tensor) if is_root else None
    if add is None or add.args[2:] not in ((), (1,)):
        return None
    total, epsilon = writer.producers.get(writer.unviewed(add.args[0])), _number(add.args[1])
    count = summed_terms(total)
    if total is None or not count or not 1e-30 <= epsilon <= 1e30:
        return None
    square = writer.producer(writer.unviewed(total.args[0]), aten.mul.Tensor)
    if square is None or square.args[0] is not square.args[1]:
        return None
    args = (total.args[0], count, count if total.op is aten.mean.dim else 1, epsilon)
    return [writer.call(Fused.INVERSE_NORM, *args, dtype=torch.float32, shape=node.result.shape)]


def _number(value: Value) -> float:
    return float(value.data) if value.data is not None and value.numel == 1 else math.nan
