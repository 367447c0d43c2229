"""From a model of whole signals to a builder with `step` and `flush`."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from multientry.builder import Builder
from multientry.recipes.common import check_sizes, with_dynamic_length, working_copy
from multientry.recipes.streams.eager_check import check_against_eager
from multientry.recipes.streams.observe.trials import SignalRejected, Trials, TrialTooShort
from multientry.recipes.streams.plan.planning import plan
from multientry.recipes.streams.proof.coverage import prove_for_all_lengths
from multientry.recipes.streams.runtime.stream import Stream
from multientry.state.errors import Error

# In frames. A model that rejects every signal up to the first length is taken to reject all.
_LONGEST_REJECTED = 2**16
_LONGEST_TRIAL = 2**20
_STRIDED = (nn.Conv1d, nn.Conv2d, nn.AvgPool1d, nn.MaxPool1d, nn.AvgPool2d, nn.MaxPool2d)


def streaming(
    model: nn.Module,
    *,
    chunk: int = 1024,
    example: torch.Tensor | None = None,
    time_dim: int | None = None,
) -> Builder:
    """A builder whose `step(signal)` takes 1 to `chunk` frames, and `flush()` ends the signal.

    The results of all steps and of `flush`, joined along time, are the model's on the whole
    signal. A step returns the frames that are complete, which may be none, and `latency()` says
    how far they lag behind. `flush` and `reset` both start a new signal.

    The signal's layout is that of the first layer, with a batch of 1. For another, pass an
    `example` of any length, and `time_dim` if the first layer does not tell which axis is time.

        recipes.streaming(nn.GRU(40, 64, batch_first=True), chunk=16).export().save("gru.pte")
    """
    check_sizes(chunk=chunk)
    model = working_copy(model)
    example, axis = _layout(model, example, time_dim)
    with torch.no_grad():
        stream = _streamed(model, example, axis)
    stream.longest = chunk
    builder = Builder(stream)
    builder.method(stream.step, **with_dynamic_length(example, axis, chunk))
    builder.method(stream.flush)
    builder.reset()
    builder.constant("chunk", chunk)
    builder.constant("latency", stream.latency)
    return builder


def _layout(model: nn.Module, example: Any, time_dim: int | None) -> tuple[torch.Tensor, int]:
    guess, time_from_end = _first_layer_input(model)
    example = guess if example is None else example
    if not isinstance(example, torch.Tensor) or example.dim() == 0 or example.numel() == 0:
        raise Error(
            f"The layout of {type(model).__name__}'s input is not known.",
            "Pass example=, a tensor with at least one frame, and time_dim=.",
        )
    axis = max(time_from_end, -example.dim()) if time_dim is None else time_dim
    if not isinstance(axis, int) or not -example.dim() <= axis < example.dim():
        raise Error(
            f"time_dim is {axis!r}.", f"Pass an axis of the example, which has {example.dim()}."
        )
    dtype = torch.float32 if example.is_floating_point() else None
    return example.detach().to("cpu", dtype), axis % example.dim()


def _first_layer_input(model: nn.Module) -> tuple[torch.Tensor | None, int]:
    """One frame that the first layer with weights would take, and its time axis."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            return torch.zeros(1, layer.in_channels, 1), -1
        if isinstance(layer, nn.RNNBase):
            return torch.zeros(1, 1, layer.input_size), -2 if layer.batch_first else -3
        if isinstance(layer, nn.Linear):
            return torch.zeros(1, 1, layer.in_features), -2
        if isinstance(layer, nn.Embedding):
            return torch.arange(layer.num_embeddings)[None, :64], -1
    return None, -1


def _streamed(model: nn.Module, example: torch.Tensor, axis: int) -> Stream:
    """Tries ever longer signals, until one shows all that the model does."""
    name = type(model).__name__
    signal_of = functools.partial(_trial, example, axis)
    error = None
    for length in _trial_lengths(model, example.shape[axis]):
        try:
            trials = Trials(model, signal_of, length)
            planned = plan(trials, axis)
        except TrialTooShort as short:
            error = short.error
            continue
        except SignalRejected as rejected:
            error = error or Error(
                f"{name} does not run on one signal of shape {rejected.shape}: "
                f"{rejected.__cause__}",
                "Pass example=, an input that it takes, and time_dim=, its time axis.",
            )
            if length > _LONGEST_REJECTED:
                break
            continue
        if planned is None:
            raise Error(
                f"{name} cannot stream: it returns no signal.", "Return the frames it computes."
            )
        check_against_eager(model, planned.stream, signal_of, trials)
        prove_for_all_lengths(model, planned, signal_of, trials)
        return planned.stream
    assert error is not None
    raise error


def _trial_lengths(model: nn.Module, given: int) -> Iterator[int]:
    """Some models take only multiples of a block, which their strides or the example hint at."""
    strides = (layer.stride for layer in model.modules() if isinstance(layer, _STRIDED))
    block = min(math.prod(int(torch.tensor(stride).max()) for stride in strides), 4096)
    first = max(8 * block, -(-64 // block) * block)
    if given > first:
        yield min(given, _LONGEST_TRIAL)
    yield first
    for other in (given, 240):
        if math.lcm(block, other) <= max(2 * first, 4096):
            block = math.lcm(block, other)
    length = -(-2 * first // block) * block
    while length <= _LONGEST_TRIAL:
        yield length
        length *= 2


def _trial(example: torch.Tensor, axis: int, length: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(length)
    frames = torch.randint(example.shape[axis], (length,), generator=generator)
    signal = example.index_select(axis, frames)
    return torch.rand(signal.shape, generator=generator) if signal.is_floating_point() else signal
