"""The pieces of a streamed model. Each takes the new frames of its inputs and makes its own.

How many frames a stage makes follows from how many the signal has had, by its `Timing`. That may
be none. A tensor then still holds a few frames, of no meaning, which reach neither the state nor
the caller: kernels never see an empty tensor.
"""

from typing import Any

import torch
from attrs import frozen
from torch import nn

from multientry.recipes.streams.runtime.chunks import Chunk, Ref, bounded, filled
from multientry.recipes.streams.runtime.clocks import Clock, Timing, lead
from multientry.recipes.streams.trees import leaves_of

# A constant, "replicate" or "reflect".
Fill = float | str


class Stage(nn.Module):
    """`timing` is that of what the stage makes."""

    def __init__(self, timing: Timing) -> None:
        super().__init__()
        self.timing = timing

    def restart(self) -> None:
        """Puts its state back as it was before any signal."""


class Apply(Stage):
    """A call that needs no frames but those that it is given."""

    def __init__(self, function: Any, arguments: Any, results: list[Ref], timing: Timing) -> None:
        super().__init__(timing)
        self.function, self.arguments, self.results = function, arguments, results

    def forward(self, chunk: Chunk) -> None:
        args, kwargs = filled(self.arguments, chunk, self.timing)
        made = leaves_of(torch.Tensor, self.function(*args, **kwargs))
        chunk.tensors.update(zip(self.results, made, strict=True))


@frozen
class Reach:
    """Frame j of a result reads `span` frames of its source, from j * step - padding on.

    `fills` say what lies before the source's first frame, and after its last. With its padding
    at both ends the source has `padded` frames, of which at most `overhang` follow its last.
    """

    span: int
    step: int
    padding: int
    overhang: int
    padded: Clock
    fills: tuple[Fill, Fill]


class Window(Stage):
    """Gives the frames that the new ones of a result read, so that an unpadded call can follow.

    It keeps as many past frames as that takes. With a span of 1 it delays, pads or cuts a stream.
    """

    past: torch.Tensor

    def __init__(
        self, source: Ref, result: Ref, before: Timing, after: Timing, reach: Reach
    ) -> None:
        super().__init__(after)
        self.source, self.result, self.before, self.reach = source, result, before, reach
        self.kept = max(lead(before.ready, after.ready.times(reach.step)) + reach.padding, 0)
        if reach.overhang and isinstance(reach.fills[1], str):
            self.kept = max(self.kept, reach.overhang + 1 if reach.fills[1] == "reflect" else 1)
        self.initial = 0 if isinstance(reach.fills[0], str) else reach.fills[0]
        if self.kept:
            self.register_buffer("past", source.blank(self.kept, self.initial))

    def restart(self) -> None:
        if self.kept:
            self.past.fill_(self.initial)

    def forward(self, chunk: Chunk) -> None:
        axis, reach = self.source.axis, self.reach
        frames = chunk.frames(self.source, self.before)
        frames = torch.cat([self.past, frames], axis) if self.kept else frames
        oldest = chunk.done(self.before) - self.kept
        wanted = chunk.done(self.timing) * reach.step - reach.padding
        size = (chunk.count(self.timing, 1) - 1) * reach.step + reach.span
        if chunk.is_last:
            positions = wanted + torch.arange(size)
            chunk.tensors[self.result] = self._tail(chunk, frames, oldest, positions)
            return
        if reach.padding > 0 and isinstance(reach.fills[0], str):
            sources = _inside(oldest + torch.arange(self.kept), reach.fills[0]) - oldest
            past = frames.index_select(axis, sources.clamp(max=frames.shape[axis] - 1))
            frames = torch.cat([past, chunk.tensors[self.source]], axis)
        if self.kept:
            self.past.copy_(frames.narrow(axis, chunk.count(self.before), self.kept))
        is_in_step = self.before.ready == self.timing.ready and reach.step == 1
        if not (is_in_step and self.kept == reach.padding == reach.span - 1):
            # With no frame to make, the window lies in the future, and any other will do.
            start = torch.where(chunk.fresh(self.timing) > 0, wanted - oldest, 0)
            least = (self.timing.ready.grain - 1) * reach.step + reach.span
            if (missing := least - self.kept - self.before.ready.grain) > 0:
                frames = torch.cat([frames, self.source.blank(missing)], axis)
            first = bounded(start, 0, chunk.most(self.before) + self.kept)
            torch._check(first + size <= frames.shape[axis])
            frames = frames.narrow(axis, first, size)
        chunk.tensors[self.result] = frames

    def _tail(self, chunk: Chunk, frames: Any, oldest: Any, positions: torch.Tensor) -> Any:
        axis, reach, (left, right) = self.source.axis, self.reach, self.reach.fills
        last = edge = chunk.due(self.before) - 1
        if right == "reflect":
            # PyTorch cannot reflect more frames than there are, so codecs append zeros first.
            overhang = chunk.total(reach.padded) - reach.padding - last - 1
            edge = torch.maximum(last, overhang).clamp(min=reach.padding)
        positions = edge - _inside(edge - _inside(positions, left), right)
        frames = frames.index_select(axis, (positions - oldest).clamp(0, frames.shape[axis] - 1))
        is_beyond = (positions > last).view(-1, *[1] * (frames.dim() - axis - 1))
        return frames.masked_fill(is_beyond, 0 if isinstance(right, str) else right)


def _inside(positions: torch.Tensor, fill: Fill) -> torch.Tensor:
    """Each negative position is replaced by that of the frame which the padding there copies."""
    if fill == "reflect":
        return positions.abs()
    return positions.clamp(min=0) if fill == "replicate" else positions


class Recurrence(Stage):
    """A call like an LSTM's, which returns its frames and then the state to carry on from."""

    def __init__(self, function: Any, args: tuple[Any, ...], result: Ref, timing: Timing) -> None:
        super().__init__(timing)
        self.function, self.result = function, result
        self.source, initial, *self.rest = args
        tensors = list(leaves_of(torch.Tensor, initial))
        # As tensors, these would count among the weights that a snapshot is tied to.
        self.initial = [tensor.detach().double().numpy().copy() for tensor in tensors]
        for name, tensor in zip(("hidden", "cell"), tensors, strict=False):
            self.register_buffer(name, tensor.clone(memory_format=torch.contiguous_format))

    def restart(self) -> None:
        for state, initial in zip(self.buffers(), self.initial, strict=True):
            state.copy_(torch.from_numpy(initial))

    def forward(self, chunk: Chunk) -> None:
        state = list(self.buffers())
        initial = state if len(state) > 1 else state[0]
        frames, *final = self.function(chunk.tensors[self.source], initial, *self.rest)
        chunk.tensors[self.result] = frames
        if not chunk.is_last:
            always = chunk.always_has_frames(self.timing)
            for old, new in zip(state, final, strict=True):
                old.copy_(new if always else torch.where(chunk.fresh(self.timing) > 0, new, old))
