"""Following Python code both ways where it branches on a value known only at run time.

A run stops at the first such question. The code then runs again from its start, once with each
answer. The writer merges repeated nodes, so what comes before the question is recorded once.
"""

import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from attrs import define, frozen

from multientry.lowering.capture.model.bytecode import is_rewritten
from multientry.lowering.capture.model.interrupts import Outdated, Restart
from multientry.lowering.capture.model.knowledge import Knowledge
from multientry.lowering.capture.model.lines import current_line, line_of
from multientry.lowering.capture.python.errors import refuse
from multientry.lowering.capture.python.syntax import Region, regions_at
from multientry.lowering.capture.python.text import with_blanks
from multientry.lowering.capture.tensors.recorder import Checkpoint, Recorder
from multientry.lowering.capture.tensors.symbols import CallRefused
from multientry.lowering.ir.graph import Node
from multientry.state import limits
from multientry.state.errors import Refusal
from multientry.state.manifest import Check

_DEEPEST = 48


@frozen(eq=False)
class Path:
    outcome: Any
    checkpoint: Checkpoint


@frozen(eq=False)
class Fork:
    """Each side has its nodes and what follows them. The first is for a condition that holds."""

    condition: Any
    line: str
    sides: tuple[tuple[list[Node], "Path | Fork"], ...]


@frozen(eq=False)
class Failure:
    """A path on which eager raises an error, or that passes a limit. The file refuses the call."""

    error: BaseException

    @property
    def check(self) -> Check:
        kind = "" if isinstance(self.error, CallRefused) else f"{type(self.error).__name__}: "
        with with_blanks():
            return Check(f"{kind}{self.error}".partition("\n")[0], line_of(self.error))


class TooManyPaths(Refusal):
    pass


@define
class _Run:
    answers: deque[tuple[str, bool]]
    block: list[Node]
    question: tuple[Any, str] | None = None
    refusal: Exception | None = None


class _Undecided(BaseException):
    pass


class Paths:
    """Paths are merged in the smallest region around a branch that has not been given up."""

    def __init__(self, recorder: Recorder, knowledge: Knowledge) -> None:
        self._recorder, self.knowledge = recorder, knowledge
        self._runs: list[_Run] = []

    def explore(self, run: Callable[[], Any], undo: Callable[[], None]) -> Path | Fork:
        """With one path, its effects stay. With several, all is as it was before them."""
        recorder, start, count = self._recorder, self._recorder.checkpoint(), 0

        def roll_back(outer_symbols: Any) -> None:
            if recorder.has_reshaped_since(start):
                raise Refusal("changes a tensor's shape in place near a branch.", "Use a view.")
            undo()
            recorder.resume(start)
            recorder.symbols.outer_symbols = outer_symbols

        def attempt(answers: tuple[tuple[str, bool], ...]) -> Path | Fork:
            nonlocal count
            current = _Run(deque(answers), recorder.writer.nodes)
            outer_symbols = recorder.symbols.outer_symbols
            outcome = self._run(current, run)
            if current.question is None:
                path = Path(outcome, recorder.checkpoint())
                if answers:
                    roll_back(outer_symbols)
                return path
            roll_back(outer_symbols)
            (condition, line), count, sides = current.question, count + 1, []
            if count >= limits.PATHS or len(answers) >= _DEEPEST:
                raise _too_many(line)
            for answer in (True, False):
                with recorder.block() as nodes:
                    sides.append((nodes, attempt((*answers, (line, answer)))))
            return Fork(condition, line, tuple(sides))

        return attempt(())

    def _run(self, current: _Run, run: Callable[[], Any]) -> Any:
        self._runs.append(current)
        try:
            outcome = run()
            if current.refusal and not isinstance(outcome, Failure):
                raise refuse(current.refusal)
            return outcome
        except (_Undecided, CallRefused, Exception):
            # A bare `except:` may have caught the question, and then anything may follow.
            if current.question is None:
                raise
        finally:
            self._runs.pop()

    def refuse_unless_failing(self, error: Exception) -> None:
        self._runs[-1].refusal = self._runs[-1].refusal or error

    def choose(self, condition: Any) -> bool:
        run, line = self._runs[-1], current_line()
        if run.answers and run.question is None:
            asked_at, answer = run.answers.popleft()
            if asked_at != line:
                cause = "takes another path when it is run again."
                raise Refusal(cause, "Keep all that it changes on the model.", line=line)
            return answer
        self._merge(next(self._regions_here(), None))
        is_of_sizes = condition.free_symbols <= self._recorder.symbols.declared
        if self._recorder.writer.nodes is not run.block and not is_of_sizes:
            raise Refusal(
                "branches in Python, inside torch.cond or torch.while_loop, on a run-time value.",
                "Use torch.where or torch.cond there too.",
            )
        run.question = run.question or (condition, line)
        raise _Undecided

    def try_loop(self) -> None:
        """A number that Python needs may be the end of a `range`, and then a loop does without."""
        region = next(self._regions_here(), None)
        if region and region.kind == "loop":
            self._merge(region)

    def _merge(self, region: Region | None) -> None:
        if region is not None and region not in self.knowledge.merged:
            self.knowledge.merged.add(region)
            reason = f"the code branches, so the {region.kind} at line {region.line} is merged"
            raise Restart(reason, outdated=Outdated.METHOD)

    def _regions_here(self) -> Iterator[Region]:
        for frame, line in () if self.knowledge.is_plain else traceback.walk_stack(sys._getframe()):
            code = frame.f_code
            if is_rewritten(code) and not code.co_name.startswith("<"):  # As lambdas do.
                regions = regions_at(code.co_filename, line)
                yield from (region for region in regions if region not in self.knowledge.given_up)


def outcomes_of(tree: Path | Fork) -> Iterator[Any]:
    if isinstance(tree, Path):
        yield tree.outcome
    else:
        for _, side in tree.sides:
            yield from outcomes_of(side)


def _too_many(line: str) -> Refusal:
    return TooManyPaths(
        f"takes more than {limits.PATHS} paths through its branches on run-time values, or more "
        f"than {_DEEPEST} such branches in a row, and they cannot be merged.",
        "Have both sides of a branch, and each turn of a loop, leave the same kinds of value in "
        "the same variables. For example, keep a number or a tensor in place of text or a dict.",
        line=line,
    )
