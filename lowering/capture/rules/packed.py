"""Packed sequences, whose lengths are known only at run time. PyTorch reads them in C++."""

import functools
from typing import Any

import torch
from torch import Tensor

from multientry.lowering.capture.rules import rule
from multientry.lowering.capture.rules.control import loop
from multientry.lowering.capture.rules.views import require
from multientry.lowering.capture.tensors.recorder import Recorder
from multientry.lowering.ir.graph import Op
from multientry.state.errors import Refusal

aten = torch.ops.aten


@rule(aten._pack_padded_sequence.default)
def pack(recorder: Recorder, x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    x = x.transpose(0, 1) if batch_first else x
    is_sorted = (lengths[1:] <= lengths[:-1]).all()
    fits = is_sorted & (lengths[-1] > 0) & (lengths[0] <= x.shape[0])
    require(recorder, fits.item(), "the lengths are not sorted, or do not fit the sequences")
    is_present = torch.arange(x.shape[0])[:, None] < lengths
    batch_sizes = is_present.sum(1)[: lengths[0].item()].clone()
    # The layers ask in Python for the first of these, which is the size of the whole batch.
    recorder.writer.once((pack, recorder.read(batch_sizes)), lambda: is_present)
    recorder.writer.once((Op.ITEM, recorder.read(batch_sizes[0])), lambda: x.shape[1])
    return x[is_present], batch_sizes


def _presence(recorder: Recorder, batch_sizes: Tensor) -> Tensor:
    """Which places of the padded tensor hold an element."""

    def refuse() -> Tensor:
        raise Refusal("uses a packed sequence that it did not pack.", "Pack it in the method.")

    return recorder.writer.once((pack, recorder.read(batch_sizes)), refuse)


def _padded(data: Tensor, is_present: Tensor, fill: Any) -> Tensor:
    rows = (is_present.flatten().cumsum(0) - 1).view(is_present.shape)
    return torch.where(is_present.view(*rows.shape, *[1] * (data.dim() - 1)), data[rows], fill)


@rule(aten._pad_packed_sequence.default)
def pad(recorder: Recorder, data: Tensor, sizes: Tensor, batch_first: bool, *rest: Any) -> Any:
    fill, total = rest
    is_present = _presence(recorder, sizes)
    padded = _padded(data, is_present, fill).to(data.dtype)
    beyond = padded.new_full((torch.sym_max(total - padded.shape[0], 0), *padded.shape[1:]), fill)
    padded = torch.cat([padded, beyond])[: total if total > 0 else sizes.shape[0]]
    return padded.transpose(0, 1) if batch_first else padded, is_present.sum(0)


def _recurrent(
    op: Any, recorder: Recorder, data: Tensor, sizes: Tensor, start: Any, *rest: Any
) -> Any:
    """Each layer takes a step at a time, and a sequence that has ended keeps its state."""
    weights, has_biases, layers, dropout, is_training, is_bidirectional = rest
    if dropout and is_training:
        return NotImplemented
    is_present, directions = _presence(recorder, sizes), 1 + is_bidirectional
    x, starts = _padded(data, is_present, 0), start if isinstance(start, list) else [start]
    count, finals = len(weights) // (layers * directions), []

    def run(x: Tensor, number: int) -> Tensor:
        own, length = weights[number * count : (number + 1) * count], x.shape[0]

        def step(turn: Tensor, outputs: Tensor, *state: Tensor) -> list[Tensor]:
            at = (length - 1 - turn if number % directions else turn)[None]
            given = list(state) if isinstance(start, list) else state[0]
            y, *new = op(x[at], given, own, has_biases, 1, 0.0, False, False, False)
            kept = (
                torch.where(is_present[at][..., None], *pair)
                for pair in zip(new, state, strict=True)
            )
            return [turn + 1, outputs.index_copy(0, at, y), *kept]

        outputs = x.new_zeros(*x.shape[:2], starts[0].shape[2])
        first = [torch.tensor(0), outputs, *(each[number : number + 1] for each in starts)]
        _, outputs, *state = loop(recorder, lambda turn, *_: turn < length, step, first)
        finals.append(state)
        return outputs

    for layer in range(layers):
        x = torch.cat([run(x, layer * directions + each) for each in range(directions)], 2)
    return x[is_present], *map(torch.cat, zip(*finals, strict=True))


for _layer in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
    rule(_layer.data)(functools.partial(_recurrent, _layer.input))
