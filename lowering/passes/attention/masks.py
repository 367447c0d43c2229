"""Finding the mask in attention scores, and the span of positions that it leaves open."""

import math

import torch

from multientry.lowering.ir.evaluate import constant_cone
from multientry.lowering.ir.graph import Body, Node, Op, Value, is_pointwise, map_values, values
from multientry.lowering.ir.patterns import match, number_in
from multientry.lowering.ir.sizes import Number, plain
from multientry.lowering.ir.writer import Writer
from multientry.lowering.passes.attention.spans import Span
from multientry.lowering.upstream.symbolic import Max, Min

aten = torch.ops.aten
# Beside a score above _OPEN, one at or below _CLOSED has a weight of exactly zero.
_CLOSED, _OPEN = -1e30, -1e29
# For `positions <op> limit`: the value that it takes below the limit and nowhere above it, and 1 if
# it takes that at the limit too.
_COMPARISONS = {aten.le: (True, 1), aten.lt: (True, 0), aten.gt: (False, 1), aten.ge: (False, 0)}
_MIRRORED = {aten.le: aten.ge, aten.lt: aten.gt, aten.gt: aten.lt, aten.ge: aten.le}
_NOT = (aten.logical_not, aten.bitwise_not)
_AND = (aten.logical_and, aten.bitwise_and, aten.mul)
_OR = (aten.logical_or, aten.bitwise_or)


def closing_mask(writer: Writer, scores: Value) -> Value | None:
    """A mask to add, which closes no more than the last operators on these scores do."""
    capacity, node = scores.shape[-1], writer.producers.get(writer.unviewed(scores))
    if node is None or not is_pointwise(node) or node.result.shape[-1:] != (capacity,):
        return None
    if node.op is aten._to_copy.default and node.args[0].dtype.is_floating_point:
        return closing_mask(writer, node.args[0])
    if node.op is aten.add.Tensor:
        masks = [x for x in values(node.args) if not _holds_scores(writer, x)]
        return masks[0] if len(masks) == 1 and masks[0].shape[-1:] == (capacity,) else None
    if node.op is aten.where.self and node.args[0].shape[-1:] == (capacity,):
        condition, *choices = node.args
        fills = [_uniform(writer, choice) for choice in choices]
        if any(fill is not None and fill <= _CLOSED for fill in fills):
            scalars = (writer.scalar(fill or 0.0, node.result.dtype) for fill in fills)
            return writer.pointwise(aten.where.self, condition, *scalars)
    return None


def without_products(writer: Writer, scores: Value) -> Value:
    """The scores if every product in them were 0, which leaves all of their masks and biases."""
    if not _holds_scores(writer, scores):
        return scores
    node = writer.producers[scores]
    if node.op is Op.MATMUL:
        return node.args[3] or writer.scalar(0.0, scores.dtype)
    args = map_values(lambda operand: without_products(writer, operand), node.args)
    if node.op not in (Op.VIEW, Op.TAKE):
        return writer.pointwise(node.op, *args, dtype=scores.dtype)
    if not args[0].shape:
        return args[0]
    whole = writer.expand(args[0], node.args[0].shape)
    return writer.view(whole, args[1]) if node.op is Op.VIEW else writer.take(whole, *args[1:])


def open_span(writer: Writer, mask: Value, total: Value, closed_rows_are_zero: bool) -> Span:
    """The positions that attention needs, at least one. `total` adds any other masks to `mask`."""

    def find() -> Span:
        # An empty mask has no maximum.
        measure = _open_span if writer.ranges.at_most(1, mask.numel) else _unless_empty
        return measure(writer, mask, total, closed_rows_are_zero)

    return writer.once((open_span, mask, total, closed_rows_are_zero), find)


def _unless_empty(writer: Writer, mask: Value, total: Value, closed_rows_are_zero: bool) -> Span:
    capacity, branches, may_start_late = mask.shape[-1], [], False
    for is_empty in (False, True):
        with writer.block() as nodes:
            span = Span(writer, capacity, 0, 1)
            span = span if is_empty else _open_span(writer, mask, total, closed_rows_are_zero)
            bounds = tuple(writer.full((), n, torch.int64) for n in (span.start, span.length))
        branches.append(Body(tuple(nodes), bounds))
        may_start_late = may_start_late or span.start != 0
    start, length = writer.cond(plain(mask.numel > 0), branches, writer.ranges.new_symbol)
    first = writer.item(start, 0, capacity - 1) if may_start_late else 0
    return Span(writer, capacity, first, writer.item(length, 1, capacity))


def _open_span(writer: Writer, mask: Value, total: Value, closed_rows_are_zero: bool) -> Span:
    capacity = mask.shape[-1]
    is_open = mask if mask.dtype == torch.bool else _above(writer, mask, _CLOSED)
    end, start = (_bound(writer, is_open, True, capacity, is_end) for is_end in (True, False))
    end = Min(Max(_scanned(writer, is_open, capacity) if end is None else end, 1), capacity)
    start = 0 if start is None else writer.let(Max(Min(start, end - 1), 0), 0, capacity - 1)
    span = Span(writer, capacity, start, writer.let(end - start, 1, capacity))
    if mask.dtype == torch.bool and closed_rows_are_zero:
        return span
    # A row with nothing open spreads its weight over the whole capacity.
    part = span.of(total, -1)
    sure = writer.pointwise(aten.gt.Scalar, part, _OPEN, dtype=torch.bool)
    rows = writer.call(aten.any.dim, sure, -1, False, dtype=torch.bool, shape=part.shape[:-1])
    lacking = writer.pointwise(aten.logical_not.default, rows)
    any_lacking = writer.call(aten.any.default, lacking, dtype=torch.bool, shape=())
    is_lacking = writer.item(writer.cast(any_lacking, torch.int64), 0, 1)
    length = writer.let(Max(span.length, is_lacking * capacity), 1, capacity)
    return Span(writer, capacity, writer.let(start * (1 - is_lacking), 0, capacity - 1), length)


def _above(writer: Writer, mask: Value, threshold: float) -> Value:
    """Where an additive mask is above the threshold, as its own condition if it has one."""
    node = writer.producers.get(writer.unviewed(mask))
    if node is not None and node.op is aten.where.self and node.args[0].numel == mask.numel:
        condition, *choices = node.args
        if_true, if_false = (_uniform(writer, choice) for choice in choices)
        if if_false is not None and if_false <= threshold:
            return writer.view(condition, mask.shape)
        if if_true is not None and if_true <= threshold:
            return writer.view(writer.pointwise(aten.logical_not.default, condition), mask.shape)
    wide = writer.cast(mask, torch.promote_types(mask.dtype, torch.float32))
    closed = writer.pointwise(aten.le.Scalar, wide, threshold, dtype=torch.bool)
    return writer.pointwise(aten.logical_not.default, closed)


def _bound(writer: Writer, flags: Value, truth: bool, capacity: int, is_end: bool) -> Number | None:
    """The start or the end of the columns where a flag may equal `truth`.

    It is None unless the way that the flags are made shows one.
    """
    node = writer.producers.get(writer.unviewed(flags))
    if node is None or flags.dtype != torch.bool:
        return None
    if node.op is Op.TAKE:
        base, sizes, strides, offset = node.args
        starts = (sizes[-1], *strides[:-1], offset, base.numel)
        keeps_columns = strides[-1] == 1 and all(plain(start % capacity) == 0 for start in starts)
        return _bound(writer, base, truth, capacity, is_end) if keeps_columns else None
    if not is_pointwise(node) or node.result.shape[-1:] != (capacity,):
        return None
    op = node.op.overloadpacket
    if op in _NOT:
        return _bound(writer, node.args[0], not truth, capacity, is_end)
    if op in (_AND if truth else _OR):
        wide = [x for x in values(node.args) if x.shape[-1:] == (capacity,)]
        found = (_bound(writer, x, truth, capacity, is_end) for x in wide)
        bounds = [bound for bound in found if bound is not None]
        return (Min if is_end else Max)(*bounds) if bounds else None
    if op not in _COMPARISONS:
        return None
    for kind, positions, limit in ((op, *node.args), (_MIRRORED[op], *node.args[::-1])):
        below, inclusive = _COMPARISONS[kind]
        if (below == truth) != is_end:
            continue
        first = _first_position(writer, positions, capacity)
        furthest = None if first is None else _extreme(writer, limit, is_end)
        if furthest is not None:
            return furthest - first + inclusive
    return _distance_bound(writer, node, truth, capacity, is_end)


def _distance_bound(
    writer: Writer, comparison: Node, truth: bool, capacity: int, is_end: bool
) -> Number | None:
    """For a comparison such as `queries - positions < window`."""
    found = match(writer, comparison.args[0], (aten.sub.Tensor, "queries", "positions", 1))
    distance = number_in(writer, comparison.args[1])
    below, inclusive = _COMPARISONS[_MIRRORED[comparison.op.overloadpacket]]
    if not found or type(distance) is not int or (below == truth) != is_end:
        return None
    first = _first_position(writer, found["positions"], capacity)
    furthest = None if first is None else _extreme(writer, found["queries"], is_end)
    return None if furthest is None else furthest - distance - first + inclusive


def _first_position(writer: Writer, positions: object, capacity: int) -> int | None:
    """The start of a row that counts up in ones."""
    if not isinstance(positions, Value) or positions.shape[-1:] != (capacity,):
        return None
    cone = constant_cone(writer.producers, positions)
    if cone is None or positions.dtype != torch.int64 or positions.numel != capacity:
        return None
    data = cone.run().flatten()
    return int(data[0]) if bool((data.diff() == 1).all()) else None


def _extreme(writer: Writer, limit: Number, is_greatest: bool) -> Number | None:
    if not isinstance(limit, Value):
        return (
            limit if isinstance(limit, int) or getattr(limit, "is_integer", None) is True else None
        )
    if limit.numel != 1:
        op = aten.max.default if is_greatest else aten.min.default
        limit = writer.call(op, limit, dtype=limit.dtype, shape=())
    # This keeps sums with it from overflowing.
    bounded = writer.pointwise(aten.clamp.default, limit, -(2**62), 2**62)
    return writer.item(bounded, -math.inf, math.inf)


def _scanned(writer: Writer, is_open: Value, capacity: int) -> Number:
    counts = writer.arange(capacity, 1)
    ends = writer.pointwise(aten.where.self, is_open, counts, writer.scalar(0, torch.int64))
    return writer.item(
        writer.call(aten.max.default, ends, dtype=torch.int64, shape=()), 0, capacity
    )


def _uniform(writer: Writer, value: Value) -> float | None:
    cone = constant_cone(writer.producers, value) if value.is_static else None
    found = None if cone is None else cone.run().unique()
    return None if found is None or len(found) != 1 else float(found)


def _holds_scores(writer: Writer, value: Value) -> bool:
    node = writer.producers.get(value)
    if node is None or not (node.op in (Op.VIEW, Op.TAKE, Op.MATMUL) or is_pointwise(node)):
        return False
    floats = (x for x in values(node.args) if x.dtype.is_floating_point)
    return node.op is Op.MATMUL or any(_holds_scores(writer, x) for x in floats)
