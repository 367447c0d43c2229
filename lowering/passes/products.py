"""Matrix products: without a copy of a repeated operand, and in the forms that kernels take."""

import math
from collections.abc import Collection, Sequence

import sympy
import torch
from attrs import evolve

from multientry.lowering.ir.graph import Function, Node, Op, Value, pruned
from multientry.lowering.ir.sizes import equal, plain, quotient
from multientry.lowering.ir.writer import Writer, rewrite

aten = torch.ops.aten
# Outside these bounds, more operators cost more than the copy that they save.
_MOST_ROWS, _MOST_HEADS, _SMALLEST_HEAD = 16, 64, 32 * 2**10


def share_repeats(function: Function) -> Function:
    """Where several matrices meet the same one, as grouped heads do, stacks them as its rows."""
    return rewrite(function, _share_repeats)


def split_by_head(function: Function, state: Collection[Value]) -> Function:
    """Multiplies a few rows by each head's part of a cache in turn.

    One head's part is contiguous, so it can be read where it lies. Several have to be copied.
    """
    versions = set(state)

    def rule(writer: Writer, node: Node) -> Sequence[Value] | None:
        passes_on = node.op is Op.VIEW or node.op is aten.index_put_.default
        if passes_on and node.args[0] in versions:
            versions.add(node.result)
        for block in node.blocks if node.op is Op.COND else ():
            pairs = zip(node.results, block.results, strict=True)
            versions.update(result for result, inner in pairs if inner in versions)
        if node.op is not Op.MATMUL:
            return None
        return _by_head(writer, node, versions)

    return evolve(function, body=pruned(rewrite(function, rule).body))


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


def _by_head(writer: Writer, node: Node, state: Collection[Value]) -> Sequence[Value] | None:
    left, right, transposed, bias = node.args
    heads, rows = math.prod(right.shape[:-2]), left.shape[-2]
    is_decoding = (
        isinstance(rows, int) and rows <= _MOST_ROWS and math.prod(left.shape[:-2]) == heads
    )
    if not (is_decoding and isinstance(heads, int) and heads <= _MOST_HEADS):
        return None
    if (
        writer.ranges.nbytes(right) < heads * _SMALLEST_HEAD
        or node.result.shape[:-2] != right.shape[:-2]
    ):
        return None
    left, parts = writer.view(left, (heads, *left.shape[-2:])), []
    for head in range(heads):
        if (part := _one_head(writer, right, head, heads, state)) is None:
            return None
        parts.append(writer.matmul(writer.narrow(left, 0, head, 1), part, transposed, bias))
    shape = (heads, *parts[0].shape[1:])
    joined = writer.call(aten.cat.default, tuple(parts), 0, dtype=left.dtype, shape=shape)
    return [writer.view(joined, node.result.shape)]


def _one_head(
    writer: Writer, value: Value, head: int, heads: int, state: Collection[Value]
) -> Value | None:
    """Its part of a cache. One that is stored in few bits is widened a head at a time."""
    node, shape = writer.producers.get(writer.unviewed(value)), (1, *value.shape[-2:])
    if node is None or math.prod(value.shape[:-2]) != heads:
        return None
    if node.op is aten._to_copy.default:
        part = _one_head(writer, writer.view(node.args[0], value.shape), head, heads, state)
        return part and writer.cast(part, value.dtype)
    if node.op is aten.mul.Tensor and node.result.shape[-2:] == shape[1:]:
        parts = [_one_head(writer, factor, head, heads, state) for factor in node.args]
        return writer.pointwise(node.op, *parts) if all(parts) else None
    if node.op is not Op.TAKE or node.args[0] not in state:
        return None
    base, sizes, strides, offset = node.args
    if not (strides[1:] == (1,) and sizes[0] == heads and isinstance(offset + strides[0], int)):
        return None
    size, room = sizes[1], base.numel - offset - (heads - 1) * strides[0]
    if not writer.ranges.at_most(size, room):  # Only a check keeps a growing cache within its room.
        size = writer.let(size, min(writer.ranges.bounds(size)[0], room), room)
    return writer.view(writer.take(base, (size,), (1,), offset + head * strides[0]), shape)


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
