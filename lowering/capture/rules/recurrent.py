"""Recurrent layers: unrolled over a short fixed length, and as a loop over any other.

PyTorch's decompositions always unroll, so they take no dynamic length.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from multientry.lowering.capture.rules import rule
from multientry.lowering.capture.rules.control import loop
from multientry.lowering.capture.rules.views import require
from multientry.lowering.capture.tensors.recorder import Recorder
from multientry.lowering.ir import tuning
from multientry.lowering.ir.regions import Selection, gather, scatter
from multientry.lowering.ir.sizes import dense_strides, shape_of

aten = torch.ops.aten

# From the projected input, the projected hidden state and the last state, to the next state.
Cell = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]


def _lstm(x: Tensor, hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    gates = x + hidden
    admit, keep, _, show = gates.sigmoid().chunk(4, -1)
    cell = keep * state[1] + admit * gates.chunk(4, -1)[2].tanh()
    return [show * cell.tanh(), cell]


def _gru(x: Tensor, hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    reset, keep, _ = (x + hidden).sigmoid().chunk(3, -1)
    new = (x.chunk(3, -1)[2] + reset * hidden.chunk(3, -1)[2]).tanh()
    return [new + keep * (state[0] - new)]


def _scan(
    recorder: Recorder, cell: Cell, x: Tensor, start: list[Tensor], weights: list[Any]
) -> tuple[Tensor, list[Tensor]]:
    """One layer in one direction. `x` has time first."""
    input_weight, hidden_weight, input_bias, hidden_bias, *projection = weights
    projected, length = linear(x, input_weight, input_bias), x.shape[0]
    writer = recorder.writer

    def advance(frame: Tensor, state: list[Tensor]) -> list[Tensor]:
        output, *rest = cell(frame, linear(state[0], hidden_weight, hidden_bias), state)
        return [linear(output, *projection) if projection else output, *rest]

    if isinstance(length, int) and length <= tuning.LONGEST_UNROLLED:
        states = [start]
        for frame in projected.unbind():
            states.append(advance(frame, states[-1]))
        return torch.stack([state[0] for state in states[1:]]), states[-1]

    def step(time: Tensor, outputs: Tensor, *state: Tensor) -> list[Tensor]:
        # The loop's own condition keeps the time in range, so it needs no check.
        frame = gather(writer, recorder.read(projected), frame_at(recorder, projected, time))
        new = advance(recorder.tensor(frame), list(state))
        place = frame_at(recorder, outputs, time)
        written = scatter(writer, recorder.read(outputs), place, recorder.read(new[0]))
        return [time + 1, recorder.tensor(written), *new]

    require(recorder, length >= 1, "a recurrent layer got an empty sequence")
    first = [torch.zeros((), dtype=torch.int64), x.new_zeros(length, *start[0].shape), *start]
    _, outputs, *last = loop(recorder, lambda time, *_: time < length, step, first)
    return outputs, last


def frame_at(recorder: Recorder, sequence: Tensor, time: Tensor) -> Selection:
    shape = shape_of(sequence.shape)
    (_, stride), *axes = zip(shape, dense_strides(shape), strict=True)
    return Selection(tuple(axes), 0, ((recorder.read(time), stride),))


def _layers(cell: Cell, recorder: Recorder, x: Tensor, start: Any, *options: Any) -> Any:
    weights, has_biases, layers, dropout, training, bidirectional, batch_first = options
    starts = start if isinstance(start, list | tuple) else [start]
    directions = 2 if bidirectional else 1
    each = len(weights) // (layers * directions)
    x, lasts = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, training) if layer else x, []
        for backward in range(directions):
            index = layer * directions + backward
            own = list(weights[index * each : (index + 1) * each])
            own[2:2] = [] if has_biases else [None, None]
            state = [part[index] for part in starts]
            output, last = _scan(recorder, cell, x.flip(0) if backward else x, state, own)
            outputs.append(output.flip(0) if backward else output)
            lasts.append(last)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts, strict=True))


_CELLS: dict[Any, Cell] = {
    aten.lstm.input: _lstm,
    aten.gru.input: _gru,
    aten.rnn_tanh.input: lambda x, hidden, _: [(x + hidden).tanh()],
    aten.rnn_relu.input: lambda x, hidden, _: [(x + hidden).relu()],
}
for _op, _cell in _CELLS.items():
    rule(_op)(functools.partial(_layers, _cell))
