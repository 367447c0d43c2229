"""Comparing the stages with the model, which catches what no single call shows."""

import functools
from collections.abc import Callable
from operator import getitem

import torch
from torch import nn

from multientry.recipes.streams.observe.recording import plain
from multientry.recipes.streams.observe.trials import REJECTIONS, Trials, same
from multientry.recipes.streams.runtime.stream import Output, Stream
from multientry.recipes.streams.trees import leaves_of
from multientry.state.errors import Error


def check_against_eager(
    model: nn.Module, stream: Stream, signal_of: Callable[[int], torch.Tensor], trials: Trials
) -> None:
    """Also settles the shortest signal that the stream will flush."""

    def agrees(length: int) -> bool | None:
        return agrees_on(model, stream, signal_of(length))

    # A model may have a way of its own with signals that are too short to reflect.
    short = {stream.shortest, (stream.shortest + stream.reflected) // 2, stream.reflected - 1}
    if stream.reflected > stream.shortest and not all(map(agrees, short)):
        stream.shortest = stream.reflected
    shortest, unseen = stream.shortest, agrees((trials.length + trials.length // 5) | 1)
    is_right = agrees(trials.long) if unseen is None else unseen
    if not is_right or (stream.latency and agrees(shortest) is False):
        raise Error(
            f"{type(model).__name__} cannot stream: chunk by chunk it gives other results than on "
            "the whole signal.",
            "Check that it keeps no state of its own, writes to no view, and treats signals of "
            "all lengths alike.",
        )
    if not stream.latency and shortest > 1:
        # With no tail, a signal that is too short for a frame can simply end.
        stream.shortest = 1
        if False in (agrees(1), agrees(shortest - 1)):
            stream.shortest = shortest


def agrees_on(model: nn.Module, stream: Stream, signal: torch.Tensor) -> bool | None:
    """None if the model does not take this signal."""
    try:
        whole = plain(model(signal.clone()))
    except REJECTIONS:
        return None
    axis = stream.signal.axis
    stream.longest = signal.shape[axis]
    pieces = [piece for piece in signal.tensor_split([1, 3, 6, 11, 40], axis) if piece.shape[axis]]
    try:
        results = [*map(stream.step, pieces), stream.flush()]
    except REJECTIONS:
        stream.restart()
        return False
    # A model that keeps state of its own gives something else the second time.
    wholes = whole, plain(model(signal.clone()))
    columns = (leaves_of(torch.Tensor, result) for result in results)
    return all(
        _matches(torch.cat(parts, output.ref.axis), functools.reduce(getitem, output.path, each))
        for output, *parts in zip(leaves_of(Output, stream.outputs), *columns, strict=True)
        for each in wholes
    )


def _matches(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if actual.shape != expected.shape or expected.is_floating_point() or expected.is_complex():
        return same(actual, expected)
    # Rounding can tip a quantiser's choice between two codes.
    return int((actual != expected).sum()) <= expected.numel() // 100
