"""Following Python code both ways where it branches on a value known only at run time.

A run stops at the first such question. The code then runs again from its start, once with each
answer. The writer merges repeated nodes, so what comes before the question is recorded once.
"""

import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from attrs import Factory, define, frozen

from multientry.lowering.capture.model.interrupts import Interrupt
from multientry.lowering.capture.model.lines import current_line
from multientry.lowering.capture.python.hooks import is_rewritten
from multientry.lowering.capture.python.syntax import Region, regions_at
from multientry.lowering.capture.tensors.recorder import Checkpoint, Recorder
from multientry.lowering.ir.graph import Node
from multientry.state import limits
from multientry.state.errors import Refusal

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


class Retrace(Interrupt):
    """Paths are to be merged in other regions."""


class TooManyPaths(Refusal):
    pass


@define
class Regions:
    """Where paths are merged. It starts at the smallest region around a branch, and grows."""

    chosen: set[Region] = Factory(set)
    failed: set[Region] = Factory(set)

    def choose(self, region: Region) -> None:
        if region not in self.chosen:
            self.chosen.add(region)
            raise Retrace

    def give_up(self, regions: Iterable[Region]) -> NoReturn:
        self.failed.update(regions)
        self.chosen -= self.failed
        raise Retrace


@define
class _Run:
    answers: deque[tuple[str, bool]]
    block: list[Node]
    question: tuple[Any, str] | None = None


class _Undecided(BaseException):
    pass


class Paths:
    def __init__(self, recorder: Recorder, regions: Regions) -> None:
        self._recorder, self.regions = recorder, regions
        self._runs: list[_Run] = []
        # The regions around the latest question.
        self.around: list[Region] = []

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
            return run()
        except (_Undecided, Exception):
            # A bare `except:` may have caught the question, and then anything may follow.
            if current.question is None:
                raise
        finally:
            self._runs.pop()

    def choose(self, condition: Any) -> bool:
        run, line = self._runs[-1], current_line()
        if run.answers and run.question is None:
            asked_at, answer = run.answers.popleft()
            if asked_at != line:
                cause = "takes another path when it is run again."
                raise Refusal(cause, "Keep all that it changes on the model.", line=line)
            return answer
        self.around = list(self._regions_here())
        if self.around:
            self.regions.choose(self.around[0])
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
            self.regions.choose(region)

    def _regions_here(self) -> Iterator[Region]:
        for frame, line in traceback.walk_stack(sys._getframe()):
            code = frame.f_code
            if is_rewritten(code) and not code.co_name.startswith("<"):  # As lambdas do.
                regions = regions_at(code.co_filename, line)
                yield from (region for region in regions if region not in self.regions.failed)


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
