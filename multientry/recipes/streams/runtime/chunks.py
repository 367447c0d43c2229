"""One call of `step` or `flush`: its tensors so far, and how many frames each stream has in it."""

from typing import Any

import torch
from attrs import field, frozen

from multientry.lowering.upstream.pytrees import pytree
from multientry.recipes.streams.runtime.clocks import Clock, Timing, lead, lengths


@frozen(eq=False)
class Ref:
    """Names the frames that a stream has in a chunk. They lie along `axis`.

    After a reshape that joins time to an earlier axis, that axis holds `folds` runs of frames.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    axis: int
    folds: int = field(default=1, kw_only=True)

    def blank(self, frames: int, value: Any = 0) -> torch.Tensor:
        shape = (*self.shape[: self.axis], frames * self.folds, *self.shape[self.axis + 1 :])
        return torch.full(shape, value, dtype=self.dtype)


@frozen
class Length:
    """Stands, in a call's arguments, for the number of new frames times `scale`, plus `extra`."""

    scale: int = 1
    extra: int = 0


@frozen
class Positions:
    """Stands for the numbers of the new frames."""


@frozen
class Total:
    """Stands for the number of frames that a stream of this timing has, by the chunk's end."""

    timing: Timing


class Chunk:
    """It follows `seen` frames of signal and brings `size` more. With no size, it ends them."""

    def __init__(self, seen: torch.Tensor, size: int | None, longest: int) -> None:
        self.tensors: dict[Ref, torch.Tensor] = {}
        self.is_last = size is None
        self._size: Any = size
        self._seen = (seen, seen if size is None else seen + size)
        self._longest = longest
        self._totals: dict[tuple[Clock, int], torch.Tensor] = {}
        self._counts: dict[tuple[Any, int], int] = {}

    def frames(self, ref: Ref, timing: Timing) -> torch.Tensor:
        """The stages of streams with no tail do not run in the last chunk."""
        return ref.blank(1) if self.is_last and not timing.has_tail else self.tensors[ref]

    def done(self, timing: Timing) -> torch.Tensor:
        return self.total(timing.ready)

    def due(self, timing: Timing) -> torch.Tensor:
        return self.total(timing.whole) if self.is_last else self.total(timing.ready, 1)

    def fresh(self, timing: Timing) -> torch.Tensor:
        return self.due(timing) - self.done(timing)

    def most(self, timing: Timing) -> int:
        if self.is_last:
            return lead(timing.whole, timing.ready)
        seen = lengths(timing.ready)
        return int((timing.ready.frames(seen + self._longest) - timing.ready.frames(seen)).max())

    def always_has_frames(self, timing: Timing) -> bool:
        return not self.is_last and timing.ready.over(timing.ready.grain) == Clock()

    def count(self, timing: Timing, least: int = 0) -> int:
        """The new frames, as a size. Tensors hold `count(timing, 1)` frames.

        Frames are counted in grains, so that the sizes before and after an upsampling are
        multiples of one symbol. In the last chunk, tensors have room for the longest tail, and
        end in frames of no meaning: fixed sizes are much quicker to export.
        """
        timing = timing if self.is_last else Timing(timing.ready, timing.ready)
        grain = timing.grain
        if self.always_has_frames(timing):
            return self._size * grain
        grains = timing.over(grain)
        if self.is_last and least:
            return max(self.most(grains), 1) * grain
        if (grains, least) not in self._counts:
            self._counts[grains, least] = bounded(self.fresh(grains), least, self.most(grains))
        return self._counts[grains, least] * grain

    def total(self, clock: Clock, when: int = 0) -> torch.Tensor:
        """Where a clock stands at the chunk's start, or at its end if `when` is 1."""
        if (clock, when) not in self._totals:
            self._totals[clock, when] = clock.frames(self._seen[when])
        return self._totals[clock, when]


def filled(arguments: Any, chunk: Chunk, timing: Timing) -> Any:
    """The arguments of a call that makes frames of this timing, with values for the stand-ins."""

    def value(leaf: Any) -> Any:
        match leaf:
            case Ref():
                return chunk.tensors[leaf]
            case Length(scale, extra):
                return chunk.count(timing, 1) * scale + extra
            case Positions():
                # Frames of no meaning must not lie past the end of a table.
                numbers = chunk.done(timing) + torch.arange(chunk.count(timing, 1))
                return torch.minimum(numbers, chunk.due(timing) - 1).clamp(min=0)
            case Total():
                return chunk.due(leaf.timing)
        return leaf

    return pytree.tree_map(value, arguments)


def require(fact: torch.Tensor, message: str) -> None:
    """The program refuses a call in which the fact does not hold."""
    holds: Any = fact.item()
    torch._check(holds, lambda: message)


def bounded(number: torch.Tensor, least: int, most: int) -> int:
    """A tensor's value as a size, with the bounds that memory is planned from."""
    if least >= most:
        return least
    size: Any = number.clamp(least, most).item()
    torch._check(size >= least)
    torch._check(size <= most)
    return size
