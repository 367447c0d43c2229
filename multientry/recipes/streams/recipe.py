"""From a model of whole signals to a builder with `step` and `reset`."""

import copy
from typing import Any

import torch
from torch import nn

from multientry.builder import Builder
from multientry.lowering.upstream.pytrees import pytree
from multientry.recipes.common import agree, check_sizes, varying, working_copy
from multientry.recipes.streams.planning import plan
from multientry.recipes.streams.recording import Recording, record
from multientry.recipes.streams.stages import Output, Stream
from multientry.state.errors import Error

_LONGEST_TRIAL = 2**16


def streaming(
    model: nn.Module,
    *,
    chunk: int = 1024,
    example: torch.Tensor | None = None,
    time_dim: int | None = None,
) -> Builder:
    """A builder whose `step(signal)` takes 1 to `chunk` frames, and `reset()` starts anew.

    The results of all steps, joined along time, are the model's on the whole signal. After a
    stride a step may return no frames. The model is any mix of recurrent layers, causal
    convolutions, and layers that work on each frame alone.

    The signal's layout is that of the first layer, with a batch of 1. For another, pass an
    `example` of any length, and `time_dim` if the first layer does not tell which axis is time.

        recipes.streaming(nn.GRU(40, 64, batch_first=True), chunk=16).export().save("gru.pte")
    """
    check_sizes(chunk=chunk)
    model = working_copy(model)
    name = type(model).__name__
    example, axis = _layout(model, example, time_dim)
    length, stride = _trial_length(model)
    length = max(length, min(example.shape[axis], _LONGEST_TRIAL))
    with torch.no_grad():
        short = _record(model, _trial(example, axis, length))
        long = _record(model, _trial(example, axis, length + stride * -(-length // stride)))
        stages, outputs = plan(short, long, axis, name)
        signal = _trial(example, axis, length + 1)
        _rehearse(model, Stream(copy.deepcopy(stages), outputs, axis, length + 1), signal)
    stream = Stream(stages, outputs, axis, chunk)
    builder = Builder(stream)
    builder.method(stream.step, **varying(example, axis, chunk))
    builder.reset()
    builder.constant("chunk", chunk)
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
        if isinstance(layer, nn.Conv1d):
            return torch.zeros(1, layer.in_channels, 1), -1
        if isinstance(layer, nn.RNNBase):
            return torch.zeros(1, 1, layer.input_size), -2 if layer.batch_first else -3
        if isinstance(layer, nn.Linear):
            return torch.zeros(1, 1, layer.in_features), -2
        if isinstance(layer, nn.Embedding):
            return torch.arange(layer.num_embeddings)[None, :64], -1
    return None, -1


def _trial_length(model: nn.Module) -> tuple[int, int]:
    """A length that leaves several frames after every layer, and the product of the strides."""
    reach, stride = 0, 1
    for layer in model.modules():
        kernel, step, dilation = (
            _largest(getattr(layer, name, 1)) for name in ("kernel_size", "stride", "dilation")
        )
        reach += (kernel - 1) * dilation * stride
        stride = min(stride * step, _LONGEST_TRIAL // 16)
    return min(reach + 8 * stride + 64, _LONGEST_TRIAL), stride


def _largest(size: Any) -> int:
    sizes = size if isinstance(size, tuple | list) else [size]
    return max((size for size in sizes if isinstance(size, int) and size > 0), default=1)


def _trial(example: torch.Tensor, axis: int, length: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(length)
    frames = torch.randint(example.shape[axis], (length,), generator=generator)
    signal = example.index_select(axis, frames)
    return torch.rand(signal.shape, generator=generator) if signal.is_floating_point() else signal


def _record(model: nn.Module, signal: torch.Tensor) -> Recording:
    try:
        return record(model, signal)
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise Error(
            f"{type(model).__name__} does not run on one signal of shape {tuple(signal.shape)}: "
            f"{error}\nPass example=, an input that it takes, and time_dim=, its time axis."
        ) from error


def _rehearse(model: nn.Module, stream: Stream, signal: torch.Tensor) -> None:
    """Catches what no single call shows, such as state that the model keeps for itself."""
    whole = _record(model, signal)
    steps = [stream.step(piece) for piece in signal.tensor_split([1, 3, 6, 11, 40], stream.axis)]

    def matches(output: Output, *pieces: torch.Tensor) -> bool:
        return agree(torch.cat(pieces, output.axis), whole.tensors[output.origin.number])

    if not all(pytree.tree_leaves(pytree.tree_map(matches, stream.outputs, *steps))):
        raise Error(
            f"{type(model).__name__} cannot stream: chunk by chunk it gives other results than on "
            "the whole signal.",
            "Check that it keeps no state of its own, and writes to no view.",
        )
