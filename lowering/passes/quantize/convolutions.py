"""A convolution that rounds its inputs, as a linear layer with a row for each window.

XNNPACK's own rounds a whole signal with one scale, so one loud sample would turn all the others to
zero. Here each window has its own scale. In a transposed convolution, each input position has.
"""

import math
from collections.abc import Sequence

import torch
from attrs import frozen

from multientry.lowering.ir import tuning
from multientry.lowering.ir.graph import Node, Op, Value
from multientry.lowering.ir.quantized import LINEAR
from multientry.lowering.ir.sizes import Number, dense_strides, shape_of
from multientry.lowering.ir.strides import merged
from multientry.lowering.ir.windows import Window, add_windows, padded
from multientry.lowering.ir.writer import Writer, constant
from multientry.lowering.upstream.symbolic import Min

aten = torch.ops.aten


@frozen(eq=False)
class Filters:
    """Constants. `integers` is (outputs, inputs of a group, *kernel), with a scale an output."""

    integers: Value
    scales: Value
    groups: int


def windows_of(convolution: Node) -> list[Window]:
    x, weight, _, stride, padding, dilation, transposed, *_ = convolution.args
    counts = (x if transposed else convolution.result).shape[2:]
    return list(map(Window, weight.shape[2:], stride, padding, dilation, counts))


def by_windows(
    writer: Writer, convolution: Node, x: Value, filters: Filters, bias: Value | None
) -> Value:
    """The result of `convolution` on `x`. `bias` follows from constants."""
    rank, windows, transposed = len(x.shape), windows_of(convolution), convolution.args[6]
    x = writer.permute(x, [0, *range(2, rank), 1])
    if transposed:
        result = _spread(writer, x, windows, filters, convolution.result.shape[2:])
        result = result if bias is None else writer.pointwise(aten.add.Tensor, result, bias)
    else:
        x = padded(writer, x, [(window.padding, window.padding) for window in windows])
        result = _gathered(writer, x, windows, filters, bias)
    return writer.permute(result, [0, rank - 1, *range(1, rank - 1)])


def _gathered(
    writer: Writer, x: Value, windows: Sequence[Window], filters: Filters, bias: Value | None
) -> Value:
    assert filters.integers.data is not None
    outputs, inputs, *kernel = filters.integers.shape
    matrices = filters.integers.data.movedim(1, -1).reshape(
        filters.groups, -1, inputs * math.prod(kernel)
    )
    layers = _layers(filters, matrices, 1)
    of_item, *steps, _ = dense_strides(x.shape)
    between = [step * window.stride for step, window in zip(steps, windows, strict=True)]
    within = [step * window.dilation for step, window in zip(steps, windows, strict=True)]
    batch, (count, *others) = x.shape[0], (window.count for window in windows)

    def piece(start: Number, length: Number) -> Value:
        places, parts = (batch, length, *others), []
        axes = zip((*places, *kernel, inputs), (of_item, *between, *within, 1), strict=True)
        sizes, strides = map(shape_of, zip(*merged(axes), strict=True))
        for group, layer in enumerate(layers):
            offset = start * between[0] + group * inputs
            rows = x
            if len(sizes) > 1 or sizes[0] != x.numel:
                # `Writer.take` would read through the transpose, an element at a time.
                rows = writer.call(Op.TAKE, x, sizes, strides, offset, dtype=x.dtype, shape=sizes)
            rows = writer.view(rows, (math.prod(places), matrices.shape[2]))
            own = bias and writer.narrow(bias, 0, group * matrices.shape[1], matrices.shape[1])
            parts.append(_linear(writer, rows, layer, own))
        return writer.view(_joined(writer, parts), (*places, outputs))

    each = writer.ranges.upper(batch * math.prod(others)) * matrices.shape[2] * filters.groups
    step = max(tuning.MOST_ROUNDED_WINDOW_ELEMENTS // each, 1)
    if writer.ranges.at_most(count, step) or math.prod(kernel) == 1:
        return piece(0, count)

    def fill(whole: Value, turn: Number) -> Value:
        length = writer.let(Min(step, count - turn * step), 1, step)
        rows = (None, writer.arange(length, turn * step))
        put = (aten.index_put_.default, whole, rows, piece(turn * step, length), False)
        return writer.call(*put, dtype=whole.dtype, shape=whole.shape, overwrites=(0,))

    return writer.repeat(
        count, step, writer.full((batch, count, *others, outputs), 0, x.dtype), fill
    )


def _spread(
    writer: Writer, x: Value, windows: Sequence[Window], filters: Filters, space: Sequence[Number]
) -> Value:
    assert filters.integers.data is not None
    outputs, inputs, *kernel = filters.integers.shape
    taps, places = math.prod(kernel), math.prod(x.shape[:-1])
    by_tap = filters.integers.data.reshape(filters.groups, -1, inputs, taps).movedim(3, 1)
    rows, parts = writer.view(x, (places, x.shape[-1])), []
    for group, layer in enumerate(_layers(filters, by_tap.flatten(1, 2), taps)):
        part = _linear(writer, writer.narrow(rows, 1, group * inputs, inputs), layer, None)
        parts.append(writer.view(part, (places, taps, outputs // filters.groups)))
    shares = writer.permute(_joined(writer, parts), [1, 0, 2])
    shares = writer.view(shares, (1, taps, *x.shape[:-1], outputs))
    return writer.view(add_windows(writer, shares, windows, space), (x.shape[0], *space, outputs))


def _layers(filters: Filters, matrices: torch.Tensor, repeats: int) -> list[tuple[Value, Value]]:
    """The integers and the scales of each group, whose outputs come `repeats` times."""
    assert filters.scales.data is not None
    scales = filters.scales.data.view(filters.groups, -1, 1).repeat(1, repeats, 1)
    return [
        (constant(matrix.contiguous(), filters.integers.names), constant(own, filters.scales.names))
        for matrix, own in zip(matrices, scales, strict=True)
    ]


def _linear(writer: Writer, rows: Value, layer: tuple[Value, Value], bias: Value | None) -> Value:
    shape = (rows.shape[0], layer[0].shape[0])
    return writer.call(LINEAR, rows, *layer, bias, True, dtype=rows.dtype, shape=shape)


def _joined(writer: Writer, parts: Sequence[Value]) -> Value:
    *rows, width = parts[0].shape
    if len(parts) == 1:
        return parts[0]
    shape = (*rows, width * len(parts))
    return writer.call(aten.cat.default, tuple(parts), len(rows), dtype=parts[0].dtype, shape=shape)
