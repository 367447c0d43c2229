"""Matrix products: without a copy of a repeated operand, and in the forms that kernels take."""

import math
from collections.abc import Sequence

import sympy
import torch

from multientry.lowering.ir.graph import Function, Node, Op, Value
from multientry.lowering.ir.sizes import equal, plain, quotient
from multientry.lowering.ir.writer import Writer, rewrite

aten = torch.ops.aten


def share_repeats(function: Function) -> Function:
    """Where several matrices meet the same one, as grouped heads do, stacks them as its rows."""
    return rewrite(function, _share_repeats)


def skip_empty_products(function: Function) -> Function:
    return rewrite(function, _skip_if_empty)


def products_as_kernels(function: Function) -> Function:
    return rewrite(function, _as_kernels)


def _share_repeats(writer: Writer, node: Node) -> Sequence[Value] | None:
    if node.op is not Op.MATMUL or len(node.args[1].shape) == 2:
        return None
    left, right, transposed, bias = node.args
    batch, matrix = node.result.shape[:-2], right.shape[-2:]
    take = writer.producer(writer.unviewed(writer.expand(right, batch + matrix)), Op.TAKE)
    if take is None or not equal(math.prod(left.shape[:-2]), math.prod(batch)):
        return None
    base, sizes, strides, offset = take.args
    ends = (at for at in range(len(sizes)) if equal(math.prod(sizes[at + 1 :]), math.prod(matrix)))
    at = next(ends, None)
    count = None if at is None or strides[at] != 0 else quotient(math.prod(batch), sizes[at])
    if at is None or count is None:
        return None
    once = writer.take(base, sizes[:at] + sizes[at + 1 :], strides[:at] + strides[at + 1 :], offset)
    rows = writer.view(left, (count, plain(sizes[at] * left.shape[-2]), left.shape[-1]))
    product = writer.matmul(rows, writer.view(once, (count, *matrix)), transposed, bias)
    return [writer.view(product, node.result.shape)]


def _as_kernels(writer: Writer, node: Node) -> Sequence[Value] | None:
    if node.op is not Op.MATMUL:
        return None
    left, right, transposed, bias = node.args
    shape = node.result.shape
    if math.prod(right.shape[:-2]) == 1:
        left = writer.view(left, (1, math.prod(left.shape[:-1]), left.shape[-1]))
        right = writer.view(right, (1, *right.shape[-2:]))
    else:
        whole = (writer.expand(x, shape[:-2] + x.shape[-2:]) for x in (left, right))
        left, right = (writer.view(x, (math.prod(shape[:-2]), *x.shape[-2:])) for x in whole)
    if transposed:
        # The right operand is the weight or the cache, so it is the one to leave where it is.
        product = writer.transpose(_batched(writer, right, writer.transpose(left)))
    else:
        product = _batched(writer, left, right)
    product = writer.view(product, shape)
    return [product if bias is None else writer.pointwise(aten.add.Tensor, product, bias)]


def _batched(writer: Writer, left: Value, right: Value) -> Value:
    shape = (*left.shape[:2], right.shape[2])
    return writer.call(aten.bmm.default, left, right, dtype=left.dtype, shape=shape)


def _skip_if_empty(writer: Writer, node: Node) -> Sequence[Value] | None:
    """XNNPACK fails on an empty matrix that is no weight, and the kernel leaves a sum of none."""
    if node.op is not Op.MATMUL:
        return None
    left, right, transposed, bias = node.args
    is_weight = right.data is not None and len(right.shape) == 2
    sizes = right.shape if is_weight else left.shape + right.shape
    doubtful = [size for size in sizes if not writer.ranges.at_most(1, size)]
    if not doubtful:
        return None
    product = writer.choose(
        plain(sympy.And(*(size > 0 for size in doubtful))),
        lambda: writer.matmul(left, right, transposed),
        lambda: writer.full(node.result.shape, 0, left.dtype),
    )
    return [product if bias is None else writer.pointwise(aten.add.Tensor, product, bias)]
