"""Finding the mask in attention scores, and the last position that it leaves open."""

import math

import torch

from multientry.lowering.ir.evaluate import constant_cone
from multientry.lowering.ir.graph import Op, Value, is_pointwise, values
from multientry.lowering.ir.sizes import Number, plain
from multientry.lowering.ir.writer import Writer
from multientry.lowering.passes.attention.prefix import Prefix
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


def open_length(writer: Writer, mask: Value, closed_rows_are_zero: bool) -> Number:
    """How many leading positions attention needs, at least one."""
    if not writer.ranges.at_most(1, mask.numel):  # An empty mask has no maximum.
        return writer.once(
            (open_length, mask), lambda: _unless_empty(writer, mask, closed_rows_are_zero)
        )
    return _open_length(writer, mask, closed_rows_are_zero)


def _unless_empty(writer: Writer, mask: Value, closed_rows_are_zero: bool) -> Number:
    capacity = mask.shape[-1]

    def measure() -> Value:
        length = _open_length(writer, mask, closed_rows_are_zero)
        return writer.full((), length, torch.int64)

    length = writer.choose(plain(mask.numel > 0), measure, lambda: writer.full((), 1, torch.int64))
    return writer.item(length, 1, capacity)


def _open_length(writer: Writer, mask: Value, closed_rows_are_zero: bool) -> Number:
    capacity = mask.shape[-1]
    is_open = mask if mask.dtype == torch.bool else _above(writer, mask, _CLOSED)
    extent = _extent(writer, is_open, True, capacity)
    if extent is None:
        extent = _scanned(writer, is_open, capacity)
    length = writer.let(Min(Max(extent, 1), capacity), 1, capacity)
    if mask.dtype == torch.bool and closed_rows_are_zero:
        return length
    # A row with nothing open spreads its weight over the whole capacity.
    part = Prefix(writer, capacity, length).of(mask, -1)
    sure = writer.pointwise(aten.gt.Scalar, part, _OPEN, dtype=torch.bool)
    rows = writer.call(aten.any.dim, sure, -1, False, dtype=torch.bool, shape=part.shape[:-1])
    lacking = writer.pointwise(aten.logical_not.default, rows)
    any_lacking = writer.call(aten.any.default, lacking, dtype=torch.bool, shape=())
    is_lacking = writer.item(writer.cast(any_lacking, torch.int64), 0, 1)
    return writer.let(Max(length, is_lacking * capacity), 1, capacity)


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


def _extent(writer: Writer, flags: Value, truth: bool, capacity: int) -> Number | None:
    """A column from which on no flag equals `truth`, if the way that they are made shows one."""
    node = writer.producers.get(writer.unviewed(flags))
    if node is None or flags.dtype != torch.bool:
        return None
    if node.op is Op.TAKE:
        base, sizes, strides, offset = node.args
        starts = (sizes[-1], *strides[:-1], offset, base.numel)
        keeps_columns = strides[-1] == 1 and all(plain(start % capacity) == 0 for start in starts)
        return _extent(writer, base, truth, capacity) if keeps_columns else None
    if not is_pointwise(node) or node.result.shape[-1:] != (capacity,):
        return None
    op = node.op.overloadpacket
    if op in _NOT:
        return _extent(writer, node.args[0], not truth, capacity)
    if op in (_AND if truth else _OR):
        wide = [x for x in values(node.args) if x.shape[-1:] == (capacity,)]
        extents = [e for x in wide if (e := _extent(writer, x, truth, capacity)) is not None]
        return Min(*extents) if extents else None
    if op not in _COMPARISONS:
        return None
    for kind, positions, limit in ((op, *node.args), (_MIRRORED[op], *node.args[::-1])):
        first = _first_position(writer, positions, capacity)
        below, inclusive = _COMPARISONS[kind]
        greatest = None if first is None or below != truth else _greatest(writer, limit)
        if greatest is not None:
            return greatest - first + inclusive
    return None


def _first_position(writer: Writer, positions: object, capacity: int) -> int | None:
    """The start of a row that counts up in ones."""
    if not isinstance(positions, Value) or positions.shape[-1:] != (capacity,):
        return None
    cone = constant_cone(writer.producers, positions)
    if cone is None or positions.dtype != torch.int64 or positions.numel != capacity:
        return None
    data = cone.run().flatten()
    return int(data[0]) if bool((data.diff() == 1).all()) else None


def _greatest(writer: Writer, limit: Number) -> Number | None:
    if not isinstance(limit, Value):
        return (
            limit if isinstance(limit, int) or getattr(limit, "is_integer", None) is True else None
        )
    if limit.numel != 1:
        limit = writer.call(aten.max.default, limit, dtype=limit.dtype, shape=())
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
