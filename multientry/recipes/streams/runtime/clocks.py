"""How many frames a stream has, as a function of how many the signal has had."""

import bisect
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from attrs import evolve, frozen


@frozen
class Clock:
    """A staircase that repeats every `period` frames of signal. `Clock()` is the signal's own.

    After t frames of signal it stands at `base`, plus `size * ((t + offset) // period)` for each
    of its `jumps`. It is 0 where that is negative, and while t is less than `start`.
    """

    period: int = 1
    jumps: tuple[tuple[int, int], ...] = ((0, 1),)
    base: int = 0
    start: int = 0

    @staticmethod
    def of(steady: Callable[[Any], Any], period: int, start: int = 0) -> "Clock":
        """The clock of a function on arrays. Equal functions give equal clocks."""
        values = steady(np.arange(period + 1))
        rises = np.diff(values)
        divisors = (p for p in range(1, period + 1) if period % p == 0)
        least = next(p for p in divisors if np.array_equal(rises, np.roll(rises, p)))
        jumps = tuple((least - 1 - int(t), int(rises[t])) for t in np.flatnonzero(rises[:least]))
        return Clock(least, jumps, int(values[0])).starting(start)

    @property
    def rate(self) -> Fraction:
        return Fraction(sum(size for _, size in self.jumps), self.period)

    @property
    def grain(self) -> int:
        """The greatest number that divides every count."""
        return math.gcd(self.base, *(size for _, size in self.jumps))

    def steady(self, seen: Any) -> Any:
        """The staircase alone. It skips idle arithmetic, which would run in every step."""
        terms = []
        for offset, size in self.jumps:
            term = seen + offset if offset else seen
            term = term // self.period if self.period > 1 else term
            terms.append(term * size if size != 1 else term)
        total = sum(terms[1:], terms[0])
        return total + self.base if self.base else total

    def frames(self, seen: Any) -> Any:
        """For a tensor or an array."""
        total = self.steady(seen)
        total = total.clip(min=0) if self.base < 0 else total
        return total * (seen >= self.start) if self.start else total

    def at(self, seen: int) -> int:
        return int(self.frames(np.int64(seen)))

    def first(self, count: int) -> int:
        """The shortest signal that gives `count` frames."""
        enough = self.start + self.period + math.ceil(max(count - self.base, 0) / self.rate)
        return bisect.bisect_left(range(enough + self.period), count, key=self.at)

    def starting(self, start: int) -> "Clock":
        """No stream has frames before the signal has any."""
        start = max(start, self.start, 1)
        return evolve(self, start=start if self.steady(start - 1) > 0 else 0)

    def padded(self, frames: int) -> "Clock":
        return Clock(self.period, self.jumps, self.base + frames).starting(self.start)

    def windowed(self, span: int, step: int) -> "Clock":
        period = self.period * step // math.gcd(step, int(self.rate * self.period))
        return Clock.of(lambda t: (self.steady(t) - span) // step + 1, period, self.start)

    def times(self, factor: int) -> "Clock":
        jumps = tuple((offset, size * factor) for offset, size in self.jumps)
        return evolve(self, jumps=jumps, base=self.base * factor)

    def over(self, divisor: int) -> "Clock":
        """For a divisor of the grain."""
        jumps = tuple((offset, size // divisor) for offset, size in self.jumps)
        return evolve(self, jumps=jumps, base=self.base // divisor)


def slowest(*clocks: Clock) -> Clock:
    """The least of clocks that have one rate."""
    return Clock.of(
        lambda t: np.min([clock.steady(t) for clock in clocks], axis=0),
        math.lcm(*(clock.period for clock in clocks)),
        max(clock.start for clock in clocks),
    )


def lengths(*clocks: Clock) -> Any:
    """Lengths of signal from 0 on, enough to show all that these clocks do."""
    begun = max(clock.first(1) for clock in clocks)
    return np.arange(begun + math.lcm(*(clock.period for clock in clocks)) + 1)


def lead(ahead: Clock, behind: Clock) -> int:
    """The most frames by which one clock is ever ahead of another."""
    seen = lengths(ahead, behind)
    return int((ahead.frames(seen) - behind.frames(seen)).max())


@frozen
class Timing:
    """Of a stream's frames, `ready` counts those that steps have made, and `whole` counts all
    that it has if the signal ends there. The difference is its tail, which `flush` makes."""

    ready: Clock = Clock()
    whole: Clock = Clock()

    @property
    def has_tail(self) -> bool:
        return self.ready != self.whole

    @property
    def grain(self) -> int:
        return math.gcd(self.ready.grain, self.whole.grain)

    def times(self, factor: int) -> "Timing":
        return Timing(self.ready.times(factor), self.whole.times(factor))

    def over(self, divisor: int) -> "Timing":
        return Timing(self.ready.over(divisor), self.whole.over(divisor))

    def latency(self) -> int:
        """How much more signal it takes, at most, until what is now the tail is ready."""
        seen = lengths(self.ready, self.whole)
        wanted = self.whole.frames(seen)
        ready = self.ready.frames(np.arange(self.ready.first(int(wanted[-1])) + 1))
        return int((np.searchsorted(ready, wanted) - seen).max())
