"""One form for every partial read and write: rows of a tensor seen as (outer, rows, inner).

ExecuTorch's only partial write in place is `index_put_` with a single 1-D index. Any mix of
strided and indexed axes comes down to that, with an index that is computed from them.
"""

import math
from collections.abc import Sequence

import sympy
import torch
from attrs import frozen

from multientry.lowering.ir.graph import Value
from multientry.lowering.ir.sizes import Number, Shape, equal, magnitude, plain, quotient
from multientry.lowering.ir.strides import Axis
from multientry.lowering.ir.writer import Writer

aten = torch.ops.aten


@frozen(eq=False)
class Selection:
    """Elements of a dense tensor: strided `axes`, and among them at `place` the indexed ones.

    Each of `indices` pairs in-range positions with a stride. They broadcast to `index_shape`.
    """

    axes: tuple[Axis, ...]
    offset: Number
    indices: tuple[tuple[Value, Number], ...] = ()
    index_shape: Shape = ()
    place: int = 0

    @property
    def shape(self) -> Shape:
        sizes = tuple(size for size, _ in self.axes)
        return sizes[: self.place] + self.index_shape + sizes[self.place :]


@frozen(eq=False)
class _Rows:
    """`order` lists the selection's dimensions as the rows hold them."""

    table: Shape
    index: Value
    order: list[int]

    @property
    def shape(self) -> Shape:
        return (self.table[0], self.index.shape[0], self.table[2])


def gather(writer: Writer, base: Value, selection: Selection) -> Value:
    if 0 in selection.shape:
        return writer.full(selection.shape, 0, base.dtype)
    rows = _rows(writer, base, selection)
    table = writer.view(base, rows.table)

    def pick() -> Value:
        args = (table, 1, rows.index)
        return writer.call(aten.index_select.default, *args, dtype=base.dtype, shape=rows.shape)

    if writer.ranges.at_most(1, rows.table[1]):
        picked = pick()
    else:  # The kernel refuses a table of no rows, even to an empty index.
        has_rows = sympy.Ne(rows.table[1], 0)
        picked = writer.choose(has_rows, pick, lambda: writer.full(rows.shape, 0, base.dtype))
    stored = writer.view(picked, [selection.shape[dim] for dim in rows.order])
    return writer.permute(stored, [rows.order.index(dim) for dim in range(len(rows.order))])


def scatter(
    writer: Writer, base: Value, selection: Selection, update: Value, accumulate: bool = False
) -> Value:
    """The next version of `base`. `update` has the shape of the selection."""
    if 0 in selection.shape:
        return base
    rows = _rows(writer, base, selection)
    stored = writer.view(writer.permute(update, rows.order), rows.shape)
    # The in-place kernel cannot accumulate. The other one can, and may write over its input.
    op = aten.index_put.default if accumulate else aten.index_put_.default
    args = (writer.view(base, rows.table), (None, rows.index), stored, accumulate)
    written = writer.call(op, *args, dtype=base.dtype, shape=rows.table, overwrites=(0,))
    return writer.view(written, base.shape)


def _rows(writer: Writer, base: Value, selection: Selection) -> _Rows:
    indexed = list(range(selection.place, selection.place + len(selection.index_shape)))
    dims = [dim for dim in range(len(selection.shape)) if dim not in indexed]
    axes = dict(zip(dims, selection.axes, strict=True))
    single = [dim for dim in dims if axes[dim][0] == 1]
    middle = sorted(set(dims) - set(single), key=lambda dim: (-magnitude(axes[dim][1]), dim))

    span: Number = base.numel
    outer: list[int] = []
    while middle and axes[middle[0]][1] != 0 and equal(math.prod(axes[middle[0]]), span):
        outer.append(middle.pop(0))
        span = axes[outer[-1]][1]

    run: Number = 1
    inner: list[int] = []
    while middle and equal(axes[middle[-1]][1], run):
        longer = plain(run * axes[middle[-1]][0])
        starts = [span, selection.offset, *(stride for _, stride in selection.indices)]
        starts += [axes[dim][1] for dim in middle[:-1]]
        if any(quotient(start, longer) is None for start in starts):
            break
        inner.insert(0, middle.pop())
        run = longer

    steps = [(axes[dim][0], quotient(axes[dim][1], run)) for dim in middle]
    index = _row_numbers(writer, selection, steps, run)
    table = (plain(math.prod(axes[dim][0] for dim in outer)), quotient(span, run), run)
    return _Rows(table, index, single + outer + indexed + middle + inner)


def _row_numbers(writer: Writer, selection: Selection, steps: Sequence[Axis], run: Number) -> Value:
    start = quotient(selection.offset, run)
    terms = []
    for later, (size, step) in enumerate(reversed(steps)):
        terms.append(writer.view(writer.arange(size, start, step), (size,) + (1,) * later))
        start = 0
    if start != 0 or not (terms or selection.indices):
        terms.append(writer.full((), start, torch.int64))
    for index, stride in selection.indices:
        step = quotient(stride, run)
        if step != 1:
            index = writer.pointwise(aten.mul.Tensor, index, writer.scalar(step, torch.int64))
        terms.append(writer.view(index, index.shape + (1,) * len(steps)))
    total = terms[0]
    for term in terms[1:]:
        total = writer.pointwise(aten.add.Tensor, total, term)
    return writer.view(total, (total.numel,))
