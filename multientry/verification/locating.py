"""Finding the first of the user's lines at which a file departs from eager.

The builder is exported again, and the calls are replayed on the new file and on its graphs:

- If the new file matches eager, the old one came from other code or weights.
- If the last graph before partitioning matches eager, a kernel or a delegate differs.
- Otherwise the first graph that differs from eager names the stage at fault.
"""

import hashlib
import io
from collections import defaultdict
from collections.abc import Sequence

import torch
from attrs import frozen

from multientry.lowering.capture.model.declarations import Declarations
from multientry.lowering.capture.model.eager import lent_to_eager
from multientry.lowering.ir.constants import digest
from multientry.lowering.ir.graph import Function, values
from multientry.lowering.ir.interpreter import resolved
from multientry.lowering.ir.observers import observing
from multientry.lowering.ir.options import Options
from multientry.lowering.upstream.serialization import ExtendedHeader
from multientry.state.reports import Constant
from multientry.verification.calls import Call
from multientry.verification.comparison import Difference, Tolerance
from multientry.verification.eager import Eager
from multientry.verification.logs import first_unmatched, where_paths_part
from multientry.verification.mismatch import BAD_CAST, LOST_NAN, Finding
from multientry.verification.probes import Prober
from multientry.verification.programs import (
    BEFORE_PARTITIONING,
    InRuntime,
    Running,
    exported,
    loaded,
)
from multientry.verification.quiet import quiet
from multientry.verification.replay import Diverged, Replay
from multientry.verification.steps import (
    SECONDS,
    Budget,
    Interpreted,
    OverBudget,
    Step,
    eager_log,
    interpreted,
    leading_to,
)
from multientry.verification.watching import Watcher

# An export cannot be interrupted at any point, so one of a larger model is not started.
MODEL_BYTES = 2**30

_REPORT = "This is a bug in multientry. Please report it, with the model."
_CHECK_PYTHON = (
    "Check that the code does the same on every call, and does not ask whether it is being "
    "exported. If both hold, this is a bug in multientry. Please report it, with the model."
)
_WORK_AROUND = (
    "If that is more than rounding, write the line with other operators, or export for another "
    "backend."
)


def locate(
    declarations: Declarations,
    options: Options,
    file: Running,
    tolerance: Tolerance,
    failure: Diverged,
) -> Finding:
    """Never raises: a search that fails must not hide the difference that it was to explain."""
    if not failure.calls:
        return Finding()
    try:
        with quiet():
            return _locate(declarations, options, file, tolerance, failure)
    except OverBudget as limit:
        reason = f"{limit}. A smaller model, such as one with fewer layers, may show the same."
    except Exception as error:
        reason = f"it met {type(error).__name__}: {error}"
    return Finding(f"The search for the line stopped, because {reason}", failure.found[0].line)


def _locate(
    declarations: Declarations,
    options: Options,
    file: Running,
    tolerance: Tolerance,
    failure: Diverged,
) -> Finding:
    budget = Budget()
    with lent_to_eager(declarations) as attributes:
        distinct = {id(tensor): tensor for tensor in attributes.tensors.values()}
        if sum(x.numel() * x.itemsize for x in distinct.values()) > MODEL_BYTES:
            raise OverBudget(f"the model takes more than {MODEL_BYTES:,} bytes")
    graphs: dict[str, dict[str, Function]] = defaultdict(dict)

    def keep(stage: str, function: Function) -> None:
        budget.spend()
        graphs[stage][function.name] = function

    with observing(keep):
        program = exported(declarations, options)
    stages = list(graphs)[: list(graphs).index(BEFORE_PARTITIONING) + 1]
    fresh = loaded(program) if isinstance(file, InRuntime) else file
    with lent_to_eager(declarations) as attributes:
        eager = Eager(declarations, attributes, fresh.manifest, fresh.source)
        replay = Replay(fresh, eager, tolerance, Watcher(SECONDS))
        search = _Search(replay, {s: graphs[s] for s in stages}, options, budget)
        again = search.replay.failure_of(failure.calls)
        if again is None:
            return search.in_another_export(file, failure)
        last = search.run(stages[-1], again.calls)
        if last.failure is not None:
            return search.in_a_stage(last.failure.calls)
        return search.in_the_runtime(last, again)


@frozen(eq=False)
class _Search:
    """`replay` runs the new export. `graphs` holds its methods after each stage, in order."""

    replay: Replay
    graphs: dict[str, dict[str, Function]]
    options: Options
    budget: Budget

    def run(self, stage: str, calls: Sequence[Call]) -> Interpreted:
        return interpreted(self.replay, self.graphs[stage], calls, self.budget)

    def in_another_export(self, file: Running, failure: Diverged) -> Finding:
        fresh = self.replay.program
        steps = self._causes(failure, self.run(list(self.graphs)[-1], failure.calls))
        text = "A new export matches eager, so the file came from other code or weights."
        remedy = "Export it again."
        if (backend := file.manifest.backend) != self.options.backend_name:
            text = f"A portable export matches eager, so {backend} differs, or the code changed."
            remedy = "Export it again, and leave that line to the portable kernels if need be."
            return _at_the_end(text, steps, failure, remedy)
        held = _constants(file)
        missing = {key: c for key, c in _constants(fresh).items() if key not in held}
        # A delegate may store a weight in another order, and only the name shows that it is one.
        names = {name for constant in missing.values() for name in constant.names}
        for step in steps:
            for value in (x for x in values(step.node.args) if x.data is not None):
                if names.intersection(value.names) or digest(value) in missing:
                    what = next(filter(None, value.names), "a constant")
                    text += f" It does not hold the present values of {what}."
                    return Finding(text, step.node.line, remedy)
        return _at_the_end(text, steps, failure, remedy)

    def in_a_stage(self, calls: Sequence[Call]) -> Finding:
        before = None
        for stage in self.graphs:
            run = self.run(stage, calls)
            if run.failure is not None:
                break
            before = stage
        assert run.failure is not None
        failure, wrong, tolerance = run.failure, run.log(), self.replay.tolerance
        if line := failure.found[0].line:
            return Finding(f"The graph refuses the call after the stage {stage!r}.", line)
        if before is None:
            text, remedy = "The traced graph computes something else than eager.", _CHECK_PYTHON
            right = eager_log(self.replay, failure.calls, self.budget)
            line = first_unmatched(right, wrong, tolerance)
            line = line and where_paths_part(line, right, wrong, tolerance)
        else:
            text, remedy = f"The pass {stage!r} changes what the method computes.", _REPORT
            line = first_unmatched(self.run(before, failure.calls).log(), wrong, tolerance)
        steps = self._causes(failure, run)
        remedy = _known(line, steps, failure.found) or remedy
        return Finding(text, line, remedy) if line else _at_the_end(text, steps, failure, remedy)

    def in_the_runtime(self, run: Interpreted, failure: Diverged) -> Finding:
        steps, backend = self._causes(failure, run), self.options.backend
        prober = Prober(run.function, list(self.graphs)[-1], backend, self.budget)
        departure = prober.first_departure(steps, self.replay.tolerance)
        if departure is None:
            text = (
                "The graph matches eager, and so does each of its lines in the runtime. Either "
                "small differences add up, or the fault is in the memory plan."
            )
            return _at_the_end(text, steps, failure, "")
        line, difference = departure.step.node.line, departure.difference
        text = f"A kernel or a delegate computes something else than eager: {difference.detail}"
        return Finding(text, line, _known(line, steps, [difference]) or _WORK_AROUND)

    def _causes(self, failure: Diverged, run: Interpreted) -> list[Step]:
        return leading_to(failure.found, run, self.replay.program.manifest)


def _at_the_end(text: str, steps: Sequence[Step], failure: Diverged, remedy: str) -> Finding:
    """With nothing earlier to show, the line is the one that computes a value which differs."""
    lines = [step.node.line for step in steps if step.node.line]
    if failure.found[0].line or not lines:
        return Finding(text, failure.found[0].line, remedy)
    return Finding(f"{text} The difference arises at or before this line.", lines[-1], remedy)


def _known(line: str, steps: Sequence[Step], found: Sequence[Difference]) -> str:
    """The remedy for a difference that the manual lists, if this is one."""
    if any(_casts_out_of_range(step) for step in steps if step.node.line == line):
        return BAD_CAST
    return LOST_NAN if any(difference.loses_nan for difference in found) else ""


def _casts_out_of_range(step: Step) -> bool:
    node = step.node
    if node.op is not torch.ops.aten._to_copy.default or not node.args[0].dtype.is_floating_point:
        return False
    if (dtype := node.result.dtype).is_floating_point or dtype.is_complex or dtype == torch.bool:
        return False
    whole, limits = resolved(node.args[0], step.scope).double().trunc(), torch.iinfo(dtype)
    return not ((whole >= float(limits.min)) & (whole < float(limits.max + 1))).all()


def _constants(program: Running) -> dict[str, Constant]:
    """The constants of a program's file, by the digest of their bytes."""
    source, found = program.source, {}
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        file.seek(8)
        header = ExtendedHeader.from_bytes(file.read(ExtendedHeader.EXPECTED_LENGTH))
        for constant in program.manifest.constants:
            file.seek(header.segment_base_offset + constant.offset)
            found[hashlib.sha256(file.read(constant.nbytes)).hexdigest()] = constant
    return found
