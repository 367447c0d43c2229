"""Watching the user's code run in eager: which way it goes, and whether it ends."""

import contextlib
import dis
import itertools
import sys
import time
from collections import ChainMap
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from attrs import define

from multientry.lowering.capture.model.lines import is_users_module

# A call is stopped in a loop, once it has taken this many times as long as any earlier call of its
# method, and has also made twice as many turns.
_PATIENCE = 30
_LEAST_SECONDS, _LEAST_TURNS = 0.02, 16


class Unfinished(BaseException):
    """A call was stopped. This passes through the user's `except Exception`."""


@define
class _Longest:
    seconds: float
    turns: int = 0


class Watcher:
    """`jumps` holds each step from a line to another that some call took.

    `thresholds` holds the numbers that the code compares with, or divides by for a remainder.
    The first call of a method is stopped after `first_seconds` of processor time.
    """

    def __init__(self, first_seconds: float) -> None:
        self.jumps: set[tuple[CodeType, int, int]] = set()
        self.thresholds: dict[int | float, None] = {}
        self._first_seconds = first_seconds
        self._longest: dict[str, _Longest] = {}
        self._is_users: dict[CodeType, bool] = {}
        self._turns, self._most_turns, self._deadline = 0, 0, 0.0

    @contextlib.contextmanager
    def watching(self, method: str, slowdown: float = 1) -> Iterator[None]:
        """Raises `Unfinished` in a loop that goes on too long. `slowdown` allows for a mode."""
        longest, start = self._longest.get(method), time.thread_time()
        seconds = _LEAST_SECONDS + _PATIENCE * longest.seconds if longest else self._first_seconds
        self._deadline = start + seconds * slowdown
        self._turns, self._most_turns = 0, _LEAST_TURNS + 2 * (longest.turns if longest else 0)
        earlier = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            is_stopped = sys.gettrace() is None
            sys.settrace(earlier)
        if is_stopped:  # A bare `except:` took the exception.
            raise Unfinished
        if slowdown == 1:
            longest = self._longest.setdefault(method, _Longest(0))
            longest.seconds = max(longest.seconds, time.thread_time() - start)
            longest.turns = max(longest.turns, self._turns)

    def _on_call(self, frame: FrameType, _event: str, _arg: object) -> Any:
        code = frame.f_code
        if (is_users := self._is_users.get(code)) is None:
            is_users = self._is_users[code] = _is_users(frame)
            if is_users:
                self.thresholds |= dict.fromkeys(_thresholds(frame))
        if not is_users:
            return None
        line, offset = frame.f_lineno, -1

        def on_line(frame: FrameType, event: str, _arg: object) -> Any:
            nonlocal line, offset
            self.jumps.add((code, line, frame.f_lineno))
            if event == "line" and frame.f_lasti <= offset:
                self._turn()
            line, offset = frame.f_lineno, frame.f_lasti
            return on_line

        return on_line

    def _turn(self) -> None:
        self._turns += 1
        if self._turns > self._most_turns and time.thread_time() > self._deadline:
            raise Unfinished


def _is_users(frame: FrameType) -> bool:
    name = frame.f_globals.get("__name__") or ""
    return is_users_module(name) and not name.startswith("multientry.verification")


def _thresholds(frame: FrameType) -> Iterator[int | float]:
    """The numbers on each line that compares, as constants or as the values of names."""
    owners = [vars(x) for x in frame.f_locals.values() if type(x).__dictoffset__]
    scope = ChainMap[str, Any](dict(frame.f_locals), *owners, frame.f_globals)
    steps = dis.get_instructions(frame.f_code)
    for _, group in itertools.groupby(steps, lambda step: step.positions and step.positions.lineno):
        line = list(group)
        if any(step.opname == "COMPARE_OP" or step.argrepr == "%" for step in line):
            for step in line:
                value = scope.get(step.argval) if isinstance(step.argval, str) else step.argval
                if step.opname.startswith("LOAD") and type(value) in (int, float):
                    yield value  # type: ignore[misc]
