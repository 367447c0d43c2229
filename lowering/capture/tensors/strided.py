"""Writing to a strided view, in long runs and with little scratch."""

import functools
import math
from collections.abc import Callable

import sympy
import torch

from multientry.lowering.ir.graph import Op, Value
from multientry.lowering.ir.regions import Selection, scatter
from multientry.lowering.ir.sizes import Number, equal, plain, quotient
from multientry.lowering.ir.strides import Axis, merged
from multientry.lowering.ir.writer import Writer
from multientry.lowering.upstream.symbolic import Min

aten = torch.ops.aten
# A fill or a broadcast is written this many elements at a time.
_PIECE = 4096


def write_strided(
    writer: Writer, base: Value, axes: list[Axis], offset: Number, update: Value
) -> Value:
    """The next version of `base`. The axes are ordered by stride, the largest first."""
    if any(size == 0 for size, _ in axes):
        return base
    is_fill = writer.producer(writer.unviewed(update), aten.full.default) is not None
    axes = merged(axes) if is_fill else [axis for axis in axes if axis[0] != 1]
    shape = tuple(size for size, _ in axes)
    update = writer.view(update, shape)
    largest = writer.ranges.largest(shape)
    if math.prod(largest) <= _PIECE or (repeats := _repeats(writer, update)) is None:
        axes = _in_runs(merged(axes), offset, base.numel)
        update = writer.view(update, [size for size, _ in axes])
        return scatter(writer, base, Selection(tuple(axes), offset), update)

    dim, piece = repeats
    (size, stride), step = axes[dim], max(_PIECE * largest[dim] // math.prod(largest), 1)

    def write_piece(version: Value, turn: Number) -> Value:
        count = step
        if not isinstance(size, int) or size % step:
            count = 1 if step == 1 else writer.let(Min(step, size - turn * step), 1, step)
        start = plain(offset + turn * step * stride)
        part = [*axes[:dim], (count, stride), *axes[dim + 1 :]]
        return write_strided(writer, version, part, start, piece(count))

    return writer.repeat(size, step, base, write_piece)


def _repeats(writer: Writer, update: Value) -> tuple[int, Callable[[Number], Value]] | None:
    """The first dimension all along which the update is the same, and a maker of shorter ones."""
    source = writer.unviewed(update)
    if fill := writer.producer(source, aten.full.default):
        return 0, lambda count: writer.full((count, *update.shape[1:]), fill.args[1], update.dtype)
    take = writer.producer(source, Op.TAKE)
    if take is None:
        return None
    base, sizes, strides, offset = take.args

    def shortened(axis: int, rest: Number, count: Number) -> Value:
        return writer.take(base, (*sizes[:axis], count * rest, *sizes[axis + 1 :]), strides, offset)

    for dim, size in enumerate(update.shape):
        for axis, stride in enumerate(strides):
            starts_here = equal(math.prod(sizes[:axis]), math.prod(update.shape[:dim]))
            if stride == 0 and starts_here and (rest := quotient(sizes[axis], size)) is not None:
                return dim, functools.partial(shortened, axis, rest)
    return None


def _in_runs(axes: list[Axis], offset: Number, numel: Number) -> list[Axis]:
    """Splits the last axis into the longest runs that are whole rows of some table."""
    if not axes or axes[-1][1] != 1:
        return axes
    *others, (size, _) = axes
    numbers = (size, offset, numel, *(stride for _, stride in others))
    factors = [sympy.sympify(number).as_content_primitive()[0] for number in numbers]
    run = math.gcd(*(int(factor) if factor.is_Integer else 1 for factor in factors))
    if run == 1 or run == size:
        return axes
    return [*others, (size // run if isinstance(size, int) else plain(size / run), run), (run, 1)]
