"""Strided views of dense tensors, as lists of axes."""

import math
from collections.abc import Iterable, Sequence

from attrs import frozen

from multientry.lowering.ir.sizes import (
    Number,
    Ranges,
    Shape,
    dense_strides,
    equal,
    magnitude,
    plain,
    quotient,
)

# A size and a stride.
Axis = tuple[Number, Number]


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """The fewest axes that visit the same elements in the same order."""
    result: list[Axis] = []
    for size, stride in axes:
        if size == 1:
            continue
        if result and equal(result[-1][1], size * stride):
            size = plain(result.pop()[0] * size)
        result.append((size, stride))
    return result


def is_contiguous(axes: Iterable[Axis]) -> bool:
    return [stride for _, stride in merged(axes)] in ([], [1])


def extent(axes: Iterable[Axis]) -> Number:
    """How far the last element lies from the first."""
    return sum((size - 1) * stride for size, stride in axes)


def compose(
    outer: Sequence[Axis], offset: Number, inner: Sequence[Axis], ranges: Ranges
) -> tuple[list[list[Axis]], Number] | None:
    """A view of a dense copy of the view `inner`, as a view of what `inner` views.

    Gives the axes that each outer axis becomes, and the offset to add to the inner one.
    Gives None if that cannot be done with strides.
    """
    sizes = [size for size, _ in inner]
    steps = dense_strides(sizes)
    digits = split_offset(offset, steps)
    if digits is None:
        return None
    reach = list(digits)
    result: list[list[Axis]] = []
    for size, stride in outer:
        pieces: list[Axis] = []
        while size != 1 and stride != 0:
            found = _axis_stepped_along(stride, sizes, steps)
            if found is None:
                return None
            dim, step = found
            count = size
            if not ranges.at_most(step * (size - 1) + 1, sizes[dim]):
                count = quotient(sizes[dim], step)
            rest = None if count is None else quotient(size, count)
            if rest is None or count == 1:
                return None
            pieces.insert(0, (count, plain(step * inner[dim][1])))
            reach[dim] += step * (count - 1)
            size, stride = rest, plain(stride * count)
        result.append(pieces if size == 1 else [(size, 0)])
    # Past the end of an inner axis, the copy goes on where the view does not.
    if not all(ranges.at_most(far + 1, size) for far, size in zip(reach, sizes, strict=True)):
        return None
    return result, plain(sum(d * stride for d, (_, stride) in zip(digits, inner, strict=True)))


@frozen
class Slice:
    """A view as a reshape to `whole`, a slice of fixed bounds, and a permutation."""

    whole: Shape
    starts: list[int]
    kept: Shape
    order: list[int]


def as_slice(numel: Number, sizes: Shape, strides: Shape, offset: Number) -> Slice | None:
    if not strides or 0 in strides:
        return None
    if strides == (1,) and not isinstance(sizes[0], int):
        # One of several equal parts, whose size is dynamic.
        count, place = quotient(numel, sizes[0]), quotient(offset, sizes[0])
        is_part = isinstance(count, int) and isinstance(place, int)
        return Slice((count, *sizes), [place, 0], (1, *sizes), [0, 1]) if is_part else None  # type: ignore[list-item]
    order = sorted(range(len(sizes)), key=lambda axis: -magnitude(strides[axis]))
    steps, kept = [strides[axis] for axis in order], [sizes[axis] for axis in order]
    if steps[-1] != 1:
        steps, kept = [*steps, 1], [*kept, 1]
    whole = tuple(map(quotient, [numel, *steps], steps))
    starts = split_offset(offset, steps)
    if starts is None or None in whole:
        return None
    for start, size, full in zip(starts, kept, whole, strict=True):
        is_fixed = isinstance(size, int) and isinstance(full, int) and start + size <= full
        if not is_fixed and (size != full or start):
            return None
    back = [*map(order.index, range(len(sizes))), *range(len(sizes), len(kept))]
    return Slice(whole, starts, tuple(kept), back)


def as_box(
    shape: Shape, sizes: Shape, strides: Shape, offset: Number
) -> tuple[list[int], Shape] | None:
    """A view as a slice along each dimension of a tensor: the starts, and the sizes."""
    steps = dense_strides(shape)
    starts = split_offset(offset, steps)
    kept: list[Number] = [1] * len(shape)
    for size, stride in zip(sizes, strides, strict=True):
        dim = next((d for d, step in enumerate(steps) if step == stride and shape[d] != 1), None)
        if dim is None:
            return None
        # An axis that covers a whole dimension may go on into those before it.
        while dim and (rest := quotient(size, shape[dim])) is not None:
            kept[dim], size, dim = shape[dim], rest, dim - 1
        if size != 1:
            kept[dim] = size
    if starts is None or merged(zip(kept, steps, strict=True)) != list(
        zip(sizes, strides, strict=True)
    ):
        return None
    for start, size, whole in zip(starts, kept, shape, strict=True):
        is_fixed = isinstance(size, int) and isinstance(whole, int) and start + size <= whole
        if not is_fixed and (size != whole or start):
            return None
    return starts, tuple(kept)


def split_offset(offset: Number, steps: Sequence[Number]) -> list[int] | None:
    """A fixed offset as a position along each of the dense strides `steps`."""
    if offset == 0:
        return [0] * len(steps)
    if not isinstance(offset, int):
        return None
    digits = []
    for step in steps:
        digit = offset // step if isinstance(step, int) and step else 0
        digits.append(digit)
        offset -= digit * step if digit else 0  # Zero times a symbol is no Python int.
    return None if offset else digits


def _axis_stepped_along(
    stride: Number, sizes: Sequence[Number], steps: Sequence[Number]
) -> tuple[int, int] | None:
    for dim, (size, dense) in enumerate(zip(sizes, steps, strict=True)):
        step = quotient(stride, dense)
        if isinstance(step, int) and step < (size if isinstance(size, int) else math.inf):
            return dim, step
    return None
