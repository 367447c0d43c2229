"""Products with a cache, a head at a time.

One head's part of a cache is contiguous, so it can be read where it lies. Several have to be
copied. With many rows, one head's scores also take far less memory than those of all.
"""

import math
from collections.abc import Collection, Sequence

import torch
from attrs import evolve, frozen

from multientry.lowering.ir import tuning
from multientry.lowering.ir.graph import (
    Function,
    Node,
    Op,
    Value,
    is_pointwise,
    map_values,
    pruned,
)
from multientry.lowering.ir.sizes import Shape, equal, quotient
from multientry.lowering.ir.writer import Writer, rewrite

aten = torch.ops.aten


def split_by_head(function: Function, state: Collection[Value]) -> Function:
    versions = set(state)

    def rule(writer: Writer, node: Node) -> Sequence[Value] | None:
        passes_on = node.op is Op.VIEW or node.op is aten.index_put_.default
        if passes_on and node.args[0] in versions:
            versions.add(node.result)
        for block in node.blocks if node.op is Op.COND else ():
            pairs = zip(node.results, block.results, strict=True)
            versions.update(result for result, inner in pairs if inner in versions)
        return _by_head(writer, node, versions) if node.op is Op.MATMUL else None

    return evolve(function, body=pruned(rewrite(function, rule).body))


def _by_head(writer: Writer, node: Node, state: Collection[Value]) -> Sequence[Value] | None:
    left, right = node.args[:2]
    count, rows, nbytes = math.prod(right.shape[:-2]), left.shape[-2], writer.ranges.nbytes
    if not (
        isinstance(count, int)
        and count <= tuning.MOST_HEADS
        and math.prod(left.shape[:-2]) == count
    ):
        return None
    if (
        nbytes(right) < count * tuning.SMALLEST_HEAD_BYTES
        or node.result.shape[:-2] != right.shape[:-2]
    ):
        return None
    heads = [_Head(writer, state, number, count) for number in range(count)]
    softmax = writer.producer(writer.unviewed(left), aten._softmax.default)
    try:
        if isinstance(rows, int) and rows <= tuning.FEW_ROWS:
            parts = [head.product(node, head.of(left, (1, *left.shape[-2:]))) for head in heads]
        elif softmax and nbytes(left) >= tuning.SMALLEST_SCORES_BYTES:
            parts = [head.product(node, head.weights(softmax, left.shape[-1])) for head in heads]
        else:
            return None
    except _NotByHead:
        return None
    shape = (count * parts[0].shape[0], *parts[0].shape[1:])
    joined = writer.call(aten.cat.default, tuple(parts), 0, dtype=left.dtype, shape=shape)
    return [writer.view(joined, node.result.shape)]


class _NotByHead(Exception):
    """A value is not made in a way that one head's part can follow."""


@frozen(eq=False)
class _Head:
    """Writes one of `count` equal parts of a value."""

    writer: Writer
    state: Collection[Value]
    number: int
    count: int

    def of(self, value: Value, shape: Shape) -> Value:
        whole = self.writer.view(value, (self.count, math.prod(shape)))
        return self.writer.view(self.writer.narrow(whole, 0, self.number, 1), shape)

    def product(self, node: Node, left: Value) -> Value:
        _, right, transposed, bias = node.args
        return self.writer.matmul(left, self._cache(right), transposed, bias)

    def weights(self, softmax: Node, length: object) -> Value:
        """As (queries that share this head, rows, length). No delegate can reshape that."""
        scores, dim, flag = softmax.args
        sharing = quotient(math.prod(scores.shape[:-2]), self.count)
        is_last = dim in (-1, len(scores.shape) - 1) and scores.shape[-1] == length
        if not (is_last and isinstance(sharing, int) and len(scores.shape) > 2):
            raise _NotByHead
        part = self._scores(scores, sharing)
        return self.writer.call(softmax.op, part, -1, flag, dtype=part.dtype, shape=part.shape)

    def _scores(self, value: Value, sharing: int) -> Value:
        writer, matrix = self.writer, (1, 1, *value.shape)[-2:]
        batch, node = math.prod(value.shape[:-2]), writer.producers.get(writer.unviewed(value))
        if batch == 1:
            return writer.view(value, matrix) if value.shape else value
        if batch != self.count * sharing:
            raise _NotByHead
        if node and node.op is Op.MATMUL and node.result.shape[-1] == matrix[1]:
            left = node.args[0]
            if not equal(math.prod(left.shape[:-2]), self.count):
                raise _NotByHead
            return self.product(node, self.of(left, (sharing, matrix[0], left.shape[-1])))
        if node and is_pointwise(node) and [x.shape for x in node.results] == [value.shape]:
            args = map_values(lambda operand: self._scores(operand, sharing), node.args)
            return writer.call(node.op, *args, dtype=value.dtype, shape=(sharing, *matrix))
        return self.of(value, (sharing, *matrix))

    def _cache(self, value: Value) -> Value:
        """One that is stored in few bits is widened a head at a time."""
        writer = self.writer
        node, shape = writer.producers.get(writer.unviewed(value)), (1, *value.shape[-2:])
        if node is None or math.prod(value.shape[:-2]) != self.count:
            raise _NotByHead
        if node.op is aten._to_copy.default:
            return writer.cast(self._cache(writer.view(node.args[0], value.shape)), value.dtype)
        if node.op is aten.mul.Tensor and node.result.shape[-2:] == shape[1:]:
            return writer.pointwise(node.op, *map(self._cache, node.args))
        if node.op is not Op.TAKE or node.args[0] not in self.state:
            raise _NotByHead
        base, sizes, strides, offset = node.args
        is_fixed = isinstance(offset + strides[0], int)
        if not (strides[1:] == (1,) and sizes[0] == self.count and is_fixed):
            raise _NotByHead
        size, room = sizes[1], base.numel - offset - (self.count - 1) * strides[0]
        # Only a check keeps a growing cache within its room.
        if not writer.ranges.at_most(size, room):
            size = writer.let(size, min(writer.ranges.bounds(size)[0], room), room)
        part = writer.take(base, (size,), (1,), offset + self.number * strides[0])
        return writer.view(part, shape)
