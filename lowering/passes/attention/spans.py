"""A span of a value along one dimension, computed without the rest."""

import math

import torch

from multientry.lowering.ir.graph import Node, Op, Value, is_pointwise, map_values
from multientry.lowering.ir.sizes import Number, Shape, equal, plain, quotient
from multientry.lowering.ir.strides import compose
from multientry.lowering.ir.writer import Writer

aten = torch.ops.aten


class Span:
    """Cuts dimensions of size `capacity` to the `length` positions from `start` on.

    Views merge dimensions, so the one to cut is named by its stride: how many elements follow it.
    """

    def __init__(self, writer: Writer, capacity: int, start: Number, length: Number) -> None:
        self.writer, self.capacity, self.start, self.length = writer, capacity, start, length

    def of(self, value: Value, dim: int) -> Value:
        if self.length == self.capacity:
            return value
        shape = list(value.shape)
        stride = math.prod(shape[dim:][1:])
        shape[dim] = self.length
        return self.writer.view(self._cut(value, stride), shape)

    def put(self, value: Value, span: Value) -> None:
        """Gives the span, along its last dimension, of a value that is not cut from outside."""
        self.writer.once((Span, value, 1, self.start, self.length), lambda: span)

    def _cut(self, value: Value, stride: Number) -> Value:
        """The elements of the span, in any shape."""
        value = self.writer.unviewed(value)
        key = (Span, value, stride, self.start, self.length)
        return self.writer.once(
            key, lambda: self._recomputed(value, stride) or self._taken(value, stride)
        )

    def _taken(self, value: Value, stride: Number) -> Value:
        whole = self.capacity * stride
        sizes = (quotient(value.numel, whole), self.length, stride)
        return self.writer.take(value, sizes, (whole, stride, 1), self.start * stride)

    def _recomputed(self, value: Value, stride: Number) -> Value | None:
        writer, node = self.writer, self.writer.producers.get(value)
        if node is None:
            return None
        if node.op is Op.TAKE:
            return self._through_take(node, stride)
        dim = self._dim(value.shape, stride)
        if dim is None:
            return None
        if is_pointwise(node):

            def operand(x: Value) -> Value:
                return (
                    self.of(x, dim)
                    if x.shape[dim:][:1] == (self.capacity,) and len(x.shape) >= -dim
                    else x
                )

            return writer.pointwise(node.op, *map_values(operand, node.args), dtype=value.dtype)
        if node.op is aten.arange.start_step:
            first, _, step = node.args[:3]
            return writer.arange(self.length, first + self.start * step, step)
        if node.op is Op.MATMUL and dim == -1 and node.args[3] is None:
            left, right, transposed, _ = node.args
            return writer.matmul(left, self.of(right, -2 if transposed else -1), transposed)
        return None

    def _dim(self, shape: Shape, stride: Number) -> int | None:
        dims = (dim for dim in range(-len(shape), 0) if shape[dim] == self.capacity)
        return next((dim for dim in dims if equal(math.prod(shape[dim:][1:]), stride)), None)

    def _through_take(self, node: Node, stride: Number) -> Value | None:
        """Cuts what a transpose or a broadcast reads, so that it never makes the whole."""
        base, sizes, strides, offset = node.args
        span = self.capacity * stride
        wanted = [(quotient(node.result.numel, span), span), (self.capacity, stride), (stride, 1)]
        found = compose(wanted, 0, list(zip(sizes, strides, strict=True)), self.writer.ranges)
        if found is None or len(found[0][1]) != 1:
            return None
        before, [(_, step)], after = found[0]
        maker = self.writer.producers.get(base)
        if maker is None or not (is_pointwise(maker) or maker.op is aten.arange.start_step):
            counts, steps = zip(*before, (self.length, step), *after, strict=True)
            return self.writer.take(base, counts, steps, offset + self.start * step)
        whole = self.capacity * step
        if step == 0 or quotient(base.numel, whole) is None or offset != 0:
            return None
        within = [axis for axis in before + after if quotient(axis[1], whole) is None]
        if not self.writer.ranges.at_most(sum((n - 1) * by for n, by in within) + 1, step):
            return None

        def shortened(axis: tuple[Number, Number]) -> tuple[Number, Number]:
            size, by = axis
            return (
                axis if axis in within else (size, plain(quotient(by, self.capacity) * self.length))
            )

        axes = [*map(shortened, before), (self.length, step), *map(shortened, after)]
        sizes, strides = zip(*axes, strict=True)
        return self.writer.take(self._cut(base, step), sizes, strides)
