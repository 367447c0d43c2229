"""A profile as tables, and as a trace."""

import itertools
import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from attrs import field, frozen

from multientry.profiling.steps import Step
from multientry.state.files import write_atomically
from multientry.terminal import printable

OUTSIDE = "(passing the arguments and the results)"
NO_LINE = "(checks and copies that belong to no line)"
MOST_ROWS = 15
# What is slow for its size is marked only if it takes this share of the call.
_LEAST_MARKED = 0.03


@frozen
class Row:
    """A line or an operator. `delegated` is the share of its time that a delegate ran.

    It has `advice` if it was slow for its size.
    """

    name: str
    seconds: float
    calls: int
    delegated: float
    advice: str


@frozen
class Profile:
    """One call. `seconds` is its own time, measured apart with nothing recording."""

    method: str
    seconds: float
    threads: int
    _outside: float = field(repr=False)
    _steps: tuple[Step, ...] = field(repr=False)
    _has_lines: bool = field(repr=False)

    @property
    def lines(self) -> tuple[Row, ...]:
        """The costliest first. A file from before format version 3 has none."""
        return self._rows(lambda step: step.line or NO_LINE) if self._has_lines else ()

    @property
    def operators(self) -> tuple[Row, ...]:
        """The costliest first."""
        return self._rows(lambda step: step.operator)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file that ui.perfetto.dev opens."""
        save_trace([self], path)

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        parts = [f"{self.method}: {_time(self.seconds)} a call, on {threads}", ""]
        if self._has_lines:
            parts += [*self._table("line", self.lines), ""]
        else:
            parts += ["This file has no table of lines. Export it again to get one.", ""]
        parts += self._table("operator", self.operators)
        for row in self._rows(
            lambda step: f"{step.operator} at {step.line}" if step.line else step.operator
        ):
            if row.advice:
                parts += ["", f"Slow for its size: {row.name}", f"  {row.advice}"]
        return "\n".join(map(printable, parts))

    def _rows(self, name_of: Callable[[Step], str]) -> tuple[Row, ...]:
        groups: dict[str, list[Step]] = defaultdict(list)
        for step in self._steps:
            groups[name_of(step)].append(step)
        rows = [Row(OUTSIDE, self._outside, 1, 0, "")]
        for name, steps in groups.items():
            seconds, advised = sum(step.seconds for step in steps), Counter[str]()
            for step in steps:
                advised[step.advice] += step.seconds if step.advice else 0  # type: ignore[assignment]
            ((advice, slow),) = advised.most_common(1)
            delegated = sum(step.seconds for step in steps if step.is_delegated)
            share = delegated / seconds if seconds else float(steps[0].is_delegated)
            is_marked = slow >= _LEAST_MARKED * self.seconds
            rows.append(Row(name, seconds, len(steps), share, advice if is_marked else ""))
        return tuple(sorted(rows, key=lambda row: -row.seconds))

    def _table(self, title: str, rows: Sequence[Row]) -> Iterator[str]:
        yield f"{'time':>10}  share   calls  delegated        {title}"
        for row in rows[:MOST_ROWS]:
            delegated = {0: "no", 1: "yes"}.get(row.delegated, f"{row.delegated:.0%}")  # type: ignore[call-overload]
            yield (
                f"{_time(row.seconds):>10}  {row.seconds / self.seconds:5.0%}  {row.calls:6}  "
                f"{delegated:>9}  {'slow' if row.advice else '':4}  {row.name}"
            )
        if rest := rows[MOST_ROWS:]:
            seconds = sum(row.seconds for row in rest)
            yield f"{_time(seconds):>10}  {seconds / self.seconds:5.0%}{'':27}({len(rest)} more)"


def save_trace(profiles: Sequence[Profile], path: str | os.PathLike[str]) -> None:
    """Each method is a track, with its operators end to end under their lines."""
    events = [event for pair in enumerate(profiles, 1) for event in _trace_events(*pair)]
    write_atomically(path, [json.dumps({"traceEvents": events}).encode()])


def _trace_events(track: int, profile: Profile) -> Iterator[dict[str, Any]]:
    def span(name: str, start: int, end: int, **facts: Any) -> dict[str, Any]:
        times = {"ts": start / 1000, "dur": (end - start) / 1000}
        return {"name": name, "ph": "X", "pid": 1, "tid": track, **times, "args": facts}

    yield {
        "name": "thread_name",
        "ph": "M",
        "pid": 1,
        "tid": track,
        "args": {"name": profile.method},
    }
    # Whole nanoseconds, so that the spans nest exactly.
    clock, spans = 0, []
    for line, steps in itertools.groupby(profile._steps, lambda step: step.line):
        first, inner = clock, []
        for step in steps:
            start, clock = clock, clock + round(step.seconds * 1e9)
            inner.append(span(step.operator, start, clock, line=line, delegated=step.is_delegated))
        spans += [span(line, first, clock), *inner] if line else inner
    yield span(profile.method, 0, clock)
    yield from spans


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:,.1f} µs"
