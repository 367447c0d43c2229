"""Writing to a strided view, in long runs and with little scratch."""

import math

import sympy
import torch
from torch.utils._sympy.functions import Min

from multientry.lowering.capture.regions import Selection, scatter
from multientry.lowering.graph import Op, Value
from multientry.lowering.sizes import Number, plain, quotient
from multientry.lowering.strides import Axis, merged
from multientry.lowering.writer import Writer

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
    if math.prod(largest) <= _PIECE or not (is_fill or _is_repeated(writer, update)):
        axes = _in_runs(merged(axes), offset, base.numel)
        update = writer.view(update, [size for size, _ in axes])
        return scatter(writer, base, Selection(tuple(axes), offset), update)

    (size, stride), step = axes[0], max(_PIECE // math.prod(largest[1:]), 1)

    def write_piece(version: Value, turn: Number) -> Value:
        count = step
        if not isinstance(size, int) or size % step:
            count = 1 if step == 1 else writer.let(Min(step, size - turn * step), 1, step)
        # Every piece is the same, as the update repeats along this axis.
        piece = writer.narrow(update, 0, 0, count)
        start = plain(offset + turn * step * stride)
        return write_strided(writer, version, [(count, stride), *axes[1:]], start, piece)

    return writer.repeat(size, step, base, write_piece)


def _is_repeated(writer: Writer, update: Value) -> bool:
    """Whether the update is the same all along its first dimension."""
    take = writer.producer(writer.unviewed(update), Op.TAKE)
    if take is None or take.args[2][0] != 0:
        return False
    return quotient(take.args[1][0], update.shape[0]) is not None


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
