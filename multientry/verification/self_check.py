"""The short comparison with eager that each export ends with."""

import contextlib
import inspect
import linecache
import os
import time
from collections.abc import Iterator

from attrs import evolve, field, frozen

from multientry.lowering.capture.model.declarations import Declarations
from multientry.lowering.capture.model.eager import lent_to_eager
from multientry.lowering.ir.graph import Function
from multientry.lowering.ir.observers import observing
from multientry.lowering.ir.options import Options
from multientry.notes import note
from multientry.program import Program
from multientry.state.errors import Error
from multientry.verification.comparison import default_tolerance
from multientry.verification.eager import Eager
from multientry.verification.exploring import Explorer
from multientry.verification.locating import locate
from multientry.verification.mismatch import mismatch
from multientry.verification.programs import BEFORE_PARTITIONING, InInterpreter, Running, loaded
from multientry.verification.quiet import quiet
from multientry.verification.replay import Diverged, Replay
from multientry.verification.watching import Watcher

# The check may take this share of the export's time, loading included,
SHARE = 0.15
# but it always has this long for its calls.
LEAST_SECONDS = 0.4
_SEQUENCES, _LENGTH = 3, 12
# The trace has shown that no method writes to the weights, so the large ones need no copy.
_LARGEST_COPY = 2**18
_UNCHECKED = "To export with no check, pass verify=False, or --no-verify in a shell."


@frozen(eq=False)
class SelfCheck:
    """Make it as the export starts, and lower the program inside `watching`."""

    _declarations: Declarations
    _options: Options
    _start: float = field(factory=time.thread_time)
    _graphs: dict[str, Function] = field(factory=dict)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def keep(stage: str, function: Function) -> None:
            if stage == BEFORE_PARTITIONING:
                self._graphs[function.name] = function

        with observing(keep):
            yield

    def check(self, program: Program) -> None:
        """Raises `Mismatch` if the program differs from eager. A note says what went unchecked."""
        exported = time.thread_time()
        seconds = exported - self._start
        running = self._running(program)
        deadline = max(exported + SHARE * seconds, time.thread_time() + LEAST_SECONDS)
        declarations, manifest = self._declarations, running.manifest
        with quiet(), lent_to_eager(declarations) as attributes:
            tolerance = default_tolerance(declarations, attributes, manifest)
            eager = Eager(declarations, attributes, manifest, running.source, _LARGEST_COPY)
            replay = Replay(running, eager, tolerance, Watcher(max(seconds, 1)))
            try:
                Explorer(replay, declarations, attributes, 0, deadline).run(_SEQUENCES, _LENGTH)
                failure = None
            except Diverged as first:
                failure = replay.shortest(first)
        if failure:
            finding = locate(declarations, self._options, running, replay.tolerance, failure)
            method = failure.calls[-1].method if failure.calls else ""
            line = finding.line or _definition(declarations, method)
            finding = evolve(finding, line=line)
            error = mismatch("The new program", failure, finding)
            error.remedy = f"{error.remedy} {_UNCHECKED}".strip()
            raise error
        for method in (entry.name for entry in declarations.entry_points):
            if not replay.compared[method]:
                note(
                    f"Export could not compare {method} with eager. Its last call met "
                    f"{replay.last_rejection.get(method, 'a state that rounding had changed')}. "
                    "Give multientry.verify a script that reaches it."
                )

    def _running(self, program: Program) -> Running:
        try:
            running = loaded(program)
        except Error as error:
            note(
                "This machine cannot run the file, so export compared its graph before "
                f"partitioning with eager. {error.cause}"
            )
            source = b"".join(program._parts) if self._options.calibration else None
            return InInterpreter(program._manifest, self._graphs, source=source)
        self._graphs.clear()
        return running


def _definition(declarations: Declarations, method: str) -> str:
    """The first line of a method, for a difference that has no line of its own."""
    entry = next((each for each in declarations.entry_points if each.name == method), None)
    code = getattr(inspect.unwrap(getattr(entry, "function", print)), "__code__", None)
    if code is None:
        return ""
    source = linecache.getline(code.co_filename, code.co_firstlineno).strip()
    return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}: {source}"
