"""Recordings of a model on signals of several lengths, and what their differences show."""

import bisect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from attrs import frozen
from torch import nn

from multientry.lowering.upstream.pytrees import pytree
from multientry.recipes.common import agree
from multientry.recipes.streams.observe.recording import RESIZING, Call, Operand, Recording, record
from multientry.recipes.streams.runtime.clocks import Clock
from multientry.state.errors import Error

FRAMEWISE = (
    "Compute each frame from a fixed span of its neighbours, or from all earlier frames with a "
    "recurrent layer or cumsum."
)
# What a model raises for an input that it does not take.
REJECTIONS = (AssertionError, IndexError, RuntimeError, TypeError, ValueError)
_MOST_JUMPS = 32


class SignalRejected(Exception):
    """The model does not run on a signal of this shape."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape


class TrialTooShort(Exception):
    """A longer trial may show more. If there can be none, `error` says what is wrong."""

    def __init__(self, error: Error) -> None:
        self.error = error


@frozen(eq=False)
class Varying:
    """A whole number among a call's arguments, for each length of signal."""

    values: dict[int, int]


class Trials:
    """Stages are planned from the `main` recording, of `length` frames. Its calls and operands
    have twins in the others, one of which has `long` frames."""

    def __init__(
        self, model: nn.Module, signal_of: Callable[[int], torch.Tensor], length: int
    ) -> None:
        self._model, self._signal_of = model, signal_of
        recordings = {length: self._required(length)}
        for other in (length + 1, length + length // 3):
            if (recording := self._optional(other)) is not None:
                recordings[other] = recording
        # A call that the model makes for some lengths only has to be in the main recording.
        self.length = max(recordings, key=lambda n: sum(c.is_signal for c in recordings[n].calls))
        self.main, self.long = recordings[self.length], self.length + length
        recordings[self.long] = self._required(self.long)
        order = (self.length, *recordings)
        self._twins = {n: self._matched(recordings[n]) for n in dict.fromkeys(order)}

    def runs(self, length: int) -> bool:
        """Records the model for this length too, unless it rejects it."""
        if length not in self._twins:
            recording = self._optional(length)
            self._twins[length] = {} if recording is None else self._matched(recording)
        return bool(self._twins[length])

    def record_around(self, clock: Clock, periods: int = 1) -> None:
        """Rounding to blocks shows on the two sides of some jump of the stream that it rounds."""
        length = self.length
        for _ in range(min(periods * len(clock.jumps), _MOST_JUMPS)):
            length = clock.first(clock.at(length) + 1)
            self.runs(length - 1)
            self.runs(length)

    def always_equal(self, first: Clock, second: Clock) -> bool:
        """Whether two clocks agree for the lengths that the model takes."""
        if first == second or first.rate != second.rate:
            return first == second
        period = range(self.length, self.length + math.lcm(first.period, second.period))
        differing = next((n for n in period if first.at(n) != second.at(n)), None)
        return differing is None or not self.runs(differing)

    def longer(self, error: Error, clock: Clock, frames: int) -> Exception:
        """What to raise if a longer trial may help, until the clock has this many frames."""
        return TrialTooShort(error) if clock.at(self.length) < frames else error

    def need_frames(self, call: Call, clock: Clock) -> None:
        if clock.at(self.length) < 5:
            raise TrialTooShort(
                call.refusal("it makes too few frames to try", "Pass a longer example.")
            )

    def twins(self, item: Call | Operand) -> dict[int, Any]:
        """By length, the main one first. None stands for one that a recording lacks."""
        return {length: twins.get(item) for length, twins in self._twins.items() if twins}

    def later(self, item: Call | Operand) -> Any:
        return self._twins[self.long].get(item, item)

    def time_axes(self, operand: Operand) -> list[int]:
        """The axes that grow with the signal."""
        shapes = operand.shape, self.later(operand).shape
        if len(shapes[0]) != len(shapes[1]):
            return []
        return [axis for axis, (a, b) in enumerate(zip(*shapes, strict=True)) if a != b]

    def arguments(self, call: Call) -> Any:
        """The call's arguments with tensors for its constants, and Varying for what varies."""
        twins = {length: twin for length, twin in self.twins(call).items() if twin}
        flat = [pytree.tree_flatten(twin.arguments) for twin in twins.values()]
        refusal = call.refusal(
            f"an argument of {call.name} depends on the signal's length, or is random", FRAMEWISE
        )
        if any(structure != flat[0][1] for _, structure in flat):
            raise refusal

        def general(first: Any, *others: Any) -> Any:
            if isinstance(first, Operand):
                if first.is_signal or self.time_axes(first):
                    return first
                if same(first.value, self.later(first).value):
                    return first.value
            elif all(other == first or repr(other) == repr(first) for other in others):
                return first
            elif all(isinstance(number, int) for number in (first, *others)):
                return Varying(dict(zip(twins, (first, *others), strict=True)))
            raise refusal

        return pytree.tree_unflatten(map(general, *(leaves for leaves, _ in flat)), flat[0][1])

    def clock(self, measure: Callable[[], dict[int, int]], source: Clock) -> Clock | None:
        """The clock of a number that grows at the rate of `source`, or None if it does not.

        `measure` gives the number for each recorded length.
        """
        self.record_around(source)

        def fits(clock: Clock) -> bool:
            return all(clock.steady(length) == value for length, value in measure().items())

        is_even = [size for _, size in source.jumps] == [1]
        for guess in self._guesses(measure, source):
            shifted = guess.padded(measure()[self.length] - guess.steady(self.length))
            if fits(shifted) and guess != source and not is_even:
                self.record_around(shifted, periods=3)
            if fits(shifted):
                return shifted
        return None

    def _guesses(self, measure: Callable[[], dict[int, int]], source: Clock) -> Iterator[Clock]:
        yield source
        now, rate = measure()[self.length], source.rate
        if measure()[self.long] <= now:
            return

        def has_risen(length: int) -> bool:
            return self.runs(length) and measure()[length] > now

        # Padding to whole blocks gives a staircase, and one of its steps tells all about it.
        high = min(length for length, value in measure().items() if value > now)
        low = max(length for length, value in measure().items() if value <= now)
        jump = low + 1 + bisect.bisect_left(range(low + 1, high), True, key=has_risen)
        rise = measure()[jump] - now
        if (period := rise / rate).denominator == 1:
            yield Clock.of(lambda t: (t - jump) // int(period) * rise, int(period))
        yield Clock.of(lambda t: t * rate.numerator // rate.denominator, rate.denominator)
        yield Clock.of(lambda t: -(-t * rate.numerator // rate.denominator), rate.denominator)
        # After an upsampling, blocks may fill at uneven times. Then each of them is tried.
        block = math.gcd(*(value - now for value in measure().values()))
        if block <= _MOST_JUMPS:
            self.record_around(source, periods=block)
            yield from (source.windowed(span, block).times(block) for span in range(1, block + 1))

    def _matched(self, recording: Recording) -> dict[Any, Any]:
        calls = {call.key: call for call in recording.calls}
        twins: dict[Any, Any] = {self.main.signal: recording.signal}
        for call in self.main.calls:
            if twin := calls.pop(call.key, None):
                twins[call] = twin
                twins.update(zip(call.results, twin.results, strict=False))
                if len(call.operands) == len(twin.operands):
                    for operand, other in zip(call.operands, twin.operands, strict=True):
                        twins.setdefault(operand, other)
            elif call.is_signal and call.name not in RESIZING:
                raise self._diverging(call)
        for call in calls.values():
            if call.is_signal:
                raise self._diverging(call)
        return twins

    def _diverging(self, call: Call) -> Exception:
        error = call.refusal(
            "its Python code runs differently on a signal of another length",
            "Replace a loop over frames with nn.LSTM, nn.GRU or nn.RNN, and pad or cut without "
            "an `if`, by an amount that may be 0.",
        )
        # Attention takes a shortcut until the signal is longer than its window.
        is_attention = any(c.name == "scaled_dot_product_attention" for c in self.main.calls)
        return TrialTooShort(error) if is_attention else error

    def _optional(self, length: int) -> Recording | None:
        try:
            return self._required(length)
        except SignalRejected:
            return None

    def _required(self, length: int) -> Recording:
        signal = self._signal_of(length)
        try:
            return record(self._model, signal)
        except REJECTIONS as error:
            raise SignalRejected(tuple(signal.shape)) from error


def same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors differ by rounding alone."""
    if first.is_complex() and second.is_complex():
        first, second = (torch.view_as_real(z.resolve_conj()) for z in (first, second))
    return first is second or agree(first, second)
