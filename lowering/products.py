"""Matrix products: without a copy of a repeated operand, and in the forms that kernels take."""

import math
from collections.abc import Sequence

import torch

from multientry.lowering.graph import Function, Node, Op, Value
from multientry.lowering.sizes import equal, plain, quotient
from multientry.lowering.writer import Writer, rewrite

aten = torch.ops.aten


def share_repeats(function: Function) -> Function:
    """Where several matrices meet the same one, as grouped heads do, stacks them as its rows."""
    return rewrite(function, _share_repeats)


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

    def multiply() -> Value:
        return writer.call(aten.bmm.default, left, right, dtype=left.dtype, shape=shape)

    if writer.ranges.at_most(1, left.shape[2]):
        return multiply()
    # The optimised kernel leaves its result unwritten when there is nothing to add up.
    has_terms = plain(left.shape[2] > 0) if not isinstance(left.shape[2], int) else False
    return writer.choose(has_terms, multiply, lambda: writer.full(shape, 0, left.dtype))
