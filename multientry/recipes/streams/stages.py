"""The pieces of a streamed model. Each takes the new frames of its inputs and makes its own.

How many frames a stage makes follows from how many the signal has had, by its `Clock`. After a
stride that may be none. A tensor then still holds one frame, of no meaning, which reaches
neither the state nor the caller: kernels never see an empty tensor.
"""

from collections.abc import Callable
from typing import Any

import torch
from attrs import frozen
from torch import nn

from multientry.lowering.upstream.pytrees import pytree
from multientry.recipes.streams.recording import Ref, tensors_of


@frozen
class Clock:
    """After t frames of signal, a tensor has had (t + offset) // stride frames, or none."""

    stride: int = 1
    offset: int = 0

    def frames(self, seen: torch.Tensor) -> torch.Tensor:
        return (seen + self.offset).clamp(min=0) // self.stride

    def padded(self, frames: int) -> "Clock":
        return Clock(self.stride, self.offset + frames * self.stride)

    def windowed(self, span: int, step: int) -> "Clock":
        return Clock(self.stride * step, self.padded(step - span).offset)


@frozen
class Length:
    """Stands, in a call's arguments, for the number of frames in the chunk."""


class Chunk:
    """One call of `step`: its tensors so far, and how many frames each clock has in it."""

    def __init__(self, signal: torch.Tensor, axis: int, seen: Any, longest: int) -> None:
        self.tensors = {Ref(0): signal}
        self.seen, self.longest = seen, longest
        self._size = signal.shape[axis]
        self._numbers: dict[tuple[Clock, int], int] = {}

    def fresh(self, clock: Clock) -> torch.Tensor:
        return clock.frames(self.seen + self._size) - clock.frames(self.seen)

    def count(self, clock: Clock, least: int = 0) -> int:
        """The new frames, as a size. Tensors hold `count(clock, 1)` frames."""
        if clock == Clock():
            return self._size
        if (clock, least) not in self._numbers:
            most = -(-self.longest // clock.stride)
            self._numbers[clock, least] = _bounded(self.fresh(clock), least, most)
        return self._numbers[clock, least]


class Framewise(nn.Module):
    """A call that treats each frame alone."""

    def __init__(self, function: Any, arguments: Any, results: tuple[Ref, ...], clock: Clock):
        super().__init__()
        self.function, self.arguments = function, arguments
        self.results, self.clock = results, clock

    def forward(self, chunk: Chunk) -> None:
        args, kwargs = filled(self.arguments, chunk.tensors, lambda: chunk.count(self.clock, 1))
        made = tensors_of(self.function(*args, **kwargs))
        chunk.tensors.update(zip(self.results, made, strict=True))


@frozen
class Reach:
    """Frame j of the result reads `span` frames of the source, from j * step - padding on.

    `fill` is the value of the padding, or None if it repeats the first frame.
    """

    span: int = 1
    step: int = 1
    padding: int = 0
    fill: float | None = 0.0


class Window(nn.Module):
    """Puts the past in front of the new frames, so that an unpadded convolution can follow."""

    past: torch.Tensor

    def __init__(
        self, refs: tuple[Ref, Ref], clocks: tuple[Clock, Clock], reach: Reach, like: Any, axis: int
    ) -> None:
        super().__init__()
        self.refs, self.clocks, self.reach, self.axis = refs, clocks, reach, axis
        earliest = clocks[0].padded(reach.padding).windowed(reach.span, reach.step)
        delay = -((clocks[1].offset - earliest.offset) // clocks[0].stride)
        self.kept = max(reach.span - 1 + delay, reach.padding)
        if self.kept:
            shape = (*like.shape[:axis], self.kept, *like.shape[axis + 1 :])
            self.register_buffer("past", like.new_full(shape, reach.fill or 0))

    def forward(self, chunk: Chunk) -> None:
        (source, result), (before, after), reach = self.refs, self.clocks, self.reach
        frames = chunk.tensors[source]
        if self.kept:
            past = self.past
            if reach.fill is None:
                first = frames.narrow(self.axis, 0, 1)
                past = torch.where(before.frames(chunk.seen) == 0, first, past)
            frames = torch.cat([past, frames], self.axis)
            self.past.copy_(frames.narrow(self.axis, chunk.count(before), self.kept))
        if before != after or reach.step > 1 or self.kept > reach.span - 1:
            size = (chunk.count(after, 1) - 1) * reach.step + reach.span
            wanted = after.frames(chunk.seen) * reach.step - reach.padding
            start = wanted - (before.frames(chunk.seen) - self.kept)
            # With no frame to make, the window lies in the future, and any other will do.
            start = torch.where(chunk.fresh(after) > 0, start, 0)
            first_frame = _bounded(start, 0, chunk.longest + self.kept)
            torch._check(first_frame + size <= frames.shape[self.axis])
            frames = frames.narrow(self.axis, first_frame, size)
        chunk.tensors[result] = frames


class Recurrence(nn.Module):
    """An LSTM, a GRU or a plain recurrent layer, carrying on from its last hidden state."""

    def __init__(self, function: Any, args: tuple[Any, ...], result: Ref, clock: Clock) -> None:
        super().__init__()
        self.function, self.result, self.clock = function, result, clock
        self.source, initial, *self.rest = args
        for name, tensor in zip(("hidden", "cell"), tensors_of(initial), strict=False):
            self.register_buffer(name, tensor.clone(memory_format=torch.contiguous_format))

    def forward(self, chunk: Chunk) -> None:
        state = list(self.buffers())
        initial = state if len(state) > 1 else state[0]
        frames, *final = self.function(chunk.tensors[self.source], initial, *self.rest)
        for old, new in zip(state, final, strict=True):
            always = self.clock == Clock()
            old.copy_(new if always else torch.where(chunk.fresh(self.clock) > 0, new, old))
        chunk.tensors[self.result] = frames


@frozen
class Output:
    """A signal that the model returns. It is `origin` in a recording, and `ref` in a chunk."""

    origin: Ref
    ref: Ref
    axis: int
    clock: Clock


class Stream(nn.Module):
    """A model as stages. `seen` counts the frames of signal so far."""

    seen: torch.Tensor

    def __init__(self, stages: list[nn.Module], outputs: Any, axis: int, longest: int) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.outputs, self.axis, self.longest = outputs, axis, longest
        self.register_buffer("seen", torch.tensor(0))

    def step(self, signal: torch.Tensor) -> Any:
        # A model that starts with an in-place layer would otherwise write to the caller's tensor.
        chunk = Chunk(signal.clone(), self.axis, self.seen.clone(), self.longest)
        for stage in self.stages:
            stage(chunk)
        self.seen.add_(signal.shape[self.axis])

        def fresh_frames(output: Output) -> torch.Tensor:
            frames, count = chunk.tensors[output.ref], chunk.count(output.clock)
            torch._check(count <= frames.shape[output.axis])
            return frames.narrow(output.axis, 0, count)

        return pytree.tree_map_only(Output, fresh_frames, self.outputs)


def filled(arguments: Any, tensors: dict[Ref, torch.Tensor], length: Callable[[], int]) -> Any:
    """A call's arguments, with tensors for its Refs and a size for each Length."""
    arguments = pytree.tree_map_only(Length, lambda _: length(), arguments)
    return pytree.tree_map_only(Ref, tensors.__getitem__, arguments)


def _bounded(number: torch.Tensor, least: int, most: int) -> int:
    """A tensor's value as a size, with the bounds that memory is planned from."""
    if least == most:
        return least
    size: Any = number.clamp(least, most).item()
    torch._check(size >= least)
    torch._check(size <= most)
    return size
