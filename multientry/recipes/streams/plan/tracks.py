"""Building stages: padding, cutting, delaying and windowing streams, and applying calls to them."""

import math
from collections.abc import Iterable
from typing import Any

from attrs import evolve, frozen

from multientry.recipes.streams.runtime.chunks import Ref
from multientry.recipes.streams.runtime.clocks import Clock, Timing, lead, slowest
from multientry.recipes.streams.runtime.stages import Apply, Fill, Reach, Stage, Window


@frozen(eq=False)
class Track:
    """One of the model's tensors: the stream `ref`, with padding that waits for the next window.

    The tensor starts `padding` frames before the stream, and has `whole` frames in all.
    """

    ref: Ref
    timing: Timing
    whole: Clock
    padding: int = 0
    fills: tuple[Fill, Fill] = (0.0, 0.0)

    @property
    def overhang(self) -> int:
        """The most frames of padding at its end."""
        return lead(self.whole, self.timing.whole.padded(self.padding))

    @property
    def is_cut(self) -> bool:
        return lead(self.timing.whole.padded(self.padding), self.whole) > 0


def track_of(ref: Ref, timing: Timing) -> Track:
    return Track(ref, timing, timing.whole)


class Stages:
    """The stages so far, by name, and what they ask of a signal that is to be flushed.

    It needs `shortest` frames to give every stream one, and `reflected` frames for PyTorch's
    reflect padding. At its length, each pair of clocks in `equal` has to agree. Past `longest`
    frames, a table of positions has run out.
    """

    def __init__(self) -> None:
        self.named: dict[str, Stage] = {}
        self.shortest = self.reflected = 1
        self.longest = math.inf
        self.equal: dict[tuple[Clock, Clock], None] = {}
        self._number = 0

    def add(self, stage: Stage, is_numbered: bool = True) -> None:
        """Snapshots name state by its stage's number, so released numbers must not shift.

        A window that only changes the end of a stream came later, and takes no number.
        """
        name = str(self._number) if is_numbered else f"{self._number}_end{len(self.named)}"
        self._number += is_numbered
        self.named[name] = stage
        self.shortest = max(self.shortest, stage.timing.whole.first(1))

    def applied(self, function: Any, arguments: Any, result: Ref, timing: Timing) -> Track:
        self.add(Apply(function, arguments, [result], timing))
        return track_of(result, timing)

    def resized(self, track: Track, left: int, end: Clock, fill: Fill | None) -> Track:
        """The track's frames from `-left` to `end`. With no fill, it stops where they do."""
        end = slowest(end, track.whole) if fill is None else end
        pads_start, pads_end = left > 0, lead(end, track.whole) > 0
        extends = [fill == earlier and fill != "reflect" for earlier in track.fills]
        if (pads_start and track.padding and not extends[0]) or (
            pads_end and (track.is_cut or (track.overhang and not extends[1]))
        ):
            track = self.windowed(track)
        fills: Any = (fill if pads_start else track.fills[0], fill if pads_end else track.fills[1])
        return evolve(track, whole=end.padded(left), padding=track.padding + left, fills=fills)

    def windowed(
        self, track: Track, span: int = 1, step: int = 1, latest: Clock | None = None
    ) -> Track:
        """The track with its padding, in windows that come no sooner than `latest`."""
        before = track.timing
        reach = Reach(span, step, track.padding, track.overhang, track.whole, track.fills)
        whole = track.whole.windowed(span, step)
        ready = slowest(before.ready.padded(track.padding).windowed(span, step), whole)
        ready = ready if latest is None else slowest(ready, latest)
        if track.padding > 0 and isinstance(track.fills[0], str):
            copied = track.padding + 1 if track.fills[0] == "reflect" else 1
            ready = ready.starting(before.ready.first(copied))
        for fill, amount in zip(track.fills, (track.padding, reach.overhang), strict=True):
            if fill == "reflect":
                self.reflected = max(self.reflected, before.whole.first(amount + 1))
        after = Timing(ready, whole)
        is_plain = (span, step, track.padding) == (1, 1, 0)
        if is_plain and after == before:
            return track_of(track.ref, before)
        result = evolve(track.ref)
        is_numbered = not is_plain or ready != before.ready
        self.add(Window(track.ref, result, before, after, reach), is_numbered)
        return track_of(result, after)

    def aligned(self, tracks: Iterable[Track]) -> list[Track]:
        """Branches that meet wait for the slowest."""
        settled = [self.windowed(track) for track in tracks]
        ready = slowest(*(track.timing.ready for track in settled))
        whole = slowest(*(track.whole for track in settled))
        self.equal.update({(t.whole, whole): None for t in settled if t.whole != whole})
        return [self.windowed(evolve(track, whole=whole), latest=ready) for track in settled]
