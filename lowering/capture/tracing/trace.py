"""One method on fake tensors, from one form of the state and for one range of its dynamic sizes."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import sympy
import torch
from attrs import frozen

from multientry.lowering.capture.branches.paths import (
    Fork,
    Path,
    Retrace,
    TooManyPaths,
    outcomes_of,
)
from multientry.lowering.capture.branches.running import Running
from multientry.lowering.capture.forms.assignments import Assignments, apply_assignments
from multientry.lowering.capture.forms.forms import State
from multientry.lowering.capture.forms.loading import Full, Loaded
from multientry.lowering.capture.forms.subject import Model, TraceInputs
from multientry.lowering.capture.forms.variables import Restart
from multientry.lowering.capture.model.dimensions import Dimension
from multientry.lowering.capture.model.interrupts import interruptible
from multientry.lowering.capture.model.lines import line_of
from multientry.lowering.capture.model.trees import describe, flatten, map_leaves
from multientry.lowering.capture.python.hooks import HOOKS
from multientry.lowering.capture.python.stand_ins import VaryingText
from multientry.lowering.capture.python.syntax import Region
from multientry.lowering.capture.tensors.recorder import Recorder
from multientry.lowering.capture.tensors.reshapes import Reshapes
from multientry.lowering.capture.tensors.solver import Fact, Solver
from multientry.lowering.capture.tensors.symbols import SizeBranch, Symbols
from multientry.lowering.capture.tracing.autograd import Autograd
from multientry.lowering.capture.tracing.failures import is_eagers
from multientry.lowering.capture.tracing.log import Branch, logged_numbers
from multientry.lowering.capture.tracing.modes import tracing
from multientry.lowering.ir.graph import Node, Value
from multientry.lowering.ir.sizes import Ranges, plain, shape_of
from multientry.lowering.upstream.symbolic import original_expression
from multientry.lowering.upstream.tracing import FakeTensor
from multientry.state.errors import Refusal
from multientry.state.manifest import Check
from multientry.state.signature import NUMBER_DTYPES, Spec, leaves

# The least and the greatest value of each dimension.
Box = Mapping[Dimension, tuple[int, Any]]


@frozen(eq=False)
class Ending:
    """How one path leaves things.

    `writes` gives the last value, and the user's line, of each source or input that changes.
    `tensors` are the values of those in `state`.
    """

    spec: Spec
    results: list[Any]
    writes: dict[Value, tuple[Value, str]]
    assignments: Assignments
    state: State
    tensors: list[Value]
    facts: tuple[Fact, ...]
    log: list[Any]


@frozen(eq=False)
class Failure:
    """A path on which eager raises an error, so that the file refuses the call."""

    error: Exception

    @property
    def check(self) -> Check:
        kind = "" if isinstance(self.error, Full) else f"{type(self.error).__name__}: "
        return Check(f"{kind}{self.error}".partition("\n")[0], line_of(self.error))


@frozen(eq=False)
class Trace:
    """`inputs` has a value for each leaf of the arguments that travels, by the leaf's position.

    `nodes` come before the first branch of `tree`, whose outcomes are endings and failures.
    """

    nodes: list[Node]
    tree: Path | Fork
    ranges: Ranges
    solver: Solver
    dimensions: dict[Dimension, Any]
    inputs: dict[int, Value]
    loaded: Loaded
    sources: set[Value]
    log: Callable[[Mapping[int, Any]], list[Any]]

    @property
    def endings(self) -> list[Ending]:
        return [outcome for outcome in outcomes_of(self.tree) if isinstance(outcome, Ending)]


class BranchOnDimensions(Exception):
    """A `SizeBranch`, with the dimension that each of its symbols stands for."""

    def __init__(self, branch: SizeBranch, symbols: dict[Any, Dimension]) -> None:
        self.fact, self.symbols = branch.fact, symbols


def trace(subject: TraceInputs, box: Box, fixed: Mapping[int, Any], splits: bool) -> Trace:
    """`fixed` gives the value of each Python number that is not to be symbolic, by position.

    With `splits`, a branch on a dynamic size raises `BranchOnDimensions`.
    """
    learning = subject.model.variables.learning
    was_learning = learning.is_on
    while True:
        attempt = _Tracing(subject, box, fixed, splits)
        try:
            return attempt.run()
        except Retrace:
            if learning.is_on != was_learning:  # Other methods may leave graphs on the state.
                raise Restart from None
        finally:
            attempt.symbols.release()


class _Running(Running):
    """Paths that a gradient flows through stay apart, as a merged tensor would have no graph."""

    def __init__(self, autograd: Autograd, recorder: Recorder, model: Model) -> None:
        super().__init__(recorder, model.attributes, model.caches, model.regions, model.longest)
        self._autograd = autograd

    def run_region(self, run: Callable[[], tuple[str, Any]], region: Region) -> tuple[str, Any]:
        result, is_cut = self._autograd.cuts_graph(partial(super().run_region, run, region))
        if is_cut:
            self.paths.regions.give_up([region])
        return result


class _Tracing:
    def __init__(
        self, subject: TraceInputs, box: Box, fixed: Mapping[int, Any], splits: bool
    ) -> None:
        self.subject, self.symbols = subject, Symbols(next(subject.model.first_symbols), splits)
        model = subject.model
        self.recorder = Recorder(
            self.symbols,
            model.sources,
            model.written,
            model.assumed_constant,
            subject.reads_weights,
        )
        self.autograd = Autograd(
            self.recorder, model.attributes, model.variables.learning, subject.method.name
        )
        self.sizes = {d: _size(self.symbols, d, *bounds) for d, bounds in box.items()}
        self.inputs: dict[int, Value] = {}
        self.stand_ins = list(self._stand_ins(fixed))
        self.starts = {
            p: self.recorder.view_of(x) for p, x in enumerate(self.stand_ins) if torch.is_tensor(x)
        }
        self.loaded = Loaded(self.recorder, model, subject.form)
        self.running = _Running(self.autograd, self.recorder, model)

    def run(self) -> Trace:
        dimensions = {dimension: plain(size) for dimension, size in self.sizes.items()}
        try:
            with self.running.active():
                tree = self.running.paths.explore(self._path, self._undo)
        except SizeBranch as branch:
            by_symbol = {symbol: dimension for dimension, symbol in dimensions.items()}
            raise BranchOnDimensions(branch, by_symbol) from None
        finally:
            self._undo()

        def log_for(numbers: Mapping[int, Any]) -> list[Any]:
            known = {_expr(self.stand_ins[p]): sympy.sympify(n * 1) for p, n in numbers.items()}
            return logged_numbers(_log(tree), known)

        writer, recorder = self.symbols.writer, self.recorder
        return Trace(
            writer.nodes,
            tree,
            writer.ranges,
            self.symbols.solver,
            dimensions,
            self.inputs,
            self.loaded,
            set(recorder.memories),
            log_for,
        )

    def _undo(self) -> None:
        self.subject.model.attributes.restore()
        self.subject.model.caches.forget_new()

    def _stand_ins(self, fixed: Mapping[int, Any]) -> Iterator[Any]:
        writer, examples = self.symbols.writer, self.subject.method.arguments()
        paths = [
            path for name, x in examples.items() for path, _ in leaves(describe(x, name), name)
        ]
        for position, leaf in enumerate(flatten(examples)):
            if isinstance(leaf, torch.Tensor):
                shape = list(leaf.shape)
                for dim, size in self.subject.sizes[position].items():
                    shape[dim] = self.sizes[size.dimension] * size.scale + size.shift
                self.inputs[position] = Value(leaf.dtype, shape_of(shape))
                leaf = self.recorder.tensor(self.inputs[position])
            elif isinstance(leaf, int | float):
                kind = (
                    "bool"
                    if isinstance(leaf, bool)
                    else "int"
                    if isinstance(leaf, int)
                    else "float"
                )
                value = self.inputs[position] = Value(NUMBER_DTYPES[kind], ())
                number = self.recorder.scalars.item(
                    writer.cast(value, torch.bool) if kind == "bool" else value
                )
                leaf = fixed.get(position, number)
                if position in fixed:
                    message = f"{paths[position]} is not {leaf!r}, the value that it was fixed at"
                    writer.require(sympy.Eq(_expr(number), sympy.sympify(leaf * 1)), message)
            yield leaf

    def _path(self) -> Ending | Failure:
        if self.autograd.is_on:  # An earlier path may have left a graph on the arguments.
            for position, view in self.starts.items():
                x = self.recorder.first_tensor(view.memory)
                self.stand_ins[position] = self.recorder.alias(x, x.shape, x.stride())
        subject, stand_ins = self.subject, iter(self.stand_ins)
        arguments = map_leaves(lambda _: next(stand_ins), subject.method.arguments())
        reshapes = Reshapes(self.recorder)
        self.loaded.install()
        slots = {slot.names[0]: memory for slot, memory in self.loaded.memories().items()}
        try:
            with (
                interruptible(),
                self.autograd.active(slots),
                tracing(self.recorder, reshapes, self.autograd, self._assigned) as log,
            ):
                result = subject.method.call(subject.model.module, arguments, HOOKS.callee)
                log = [*log, ("result", result)]
            self._check(arguments, result)
            return self._ending(result, reshapes, log)
        except Exception as error:
            if isinstance(error, Full) or is_eagers(error):
                return Failure(error)
            if not isinstance(error, TooManyPaths):
                self.running.unmerge_for(error)
            vars(error)["suspects"] = self.loaded.numbers_in(getattr(error, "cond", None))
            raise

    def _assigned(self) -> dict[Any, int]:
        return {place: id(value) for place, value in self.subject.model.attributes.edits().items()}

    def _check(self, arguments: dict[str, Any], result: Any) -> None:
        if list(map(id, flatten(arguments))) != list(map(id, self.stand_ins)):
            raise Refusal(
                "changes a container that it was passed.", "Return the new items instead."
            )
        if any(self.recorder.view_of(self.stand_ins[p]) != view for p, view in self.starts.items()):
            raise Refusal("changes the shape of an argument in place.", "Work on a view of it.")
        if any(isinstance(leaf, str) and _varies(leaf, self.symbols) for leaf in flatten(result)):
            raise Refusal("returns text made from a value that varies.", "Return the value itself.")

    def _ending(self, result: Any, reshapes: Reshapes, log: list[Any]) -> Ending:
        recorder = self.recorder
        changes = self.subject.model.variables.plain_changes()
        state = self.loaded.state_now()
        spec = describe(result, "Its result", lambda tensor: ())
        results = [recorder.read(x) if torch.is_tensor(x) else plain(x) for x in flatten(result)]
        held = [tensor for _, tensor in state.pieces.tensors]
        tensors = list(map(recorder.read, held))
        reshapes.use([*flatten(result), *changes.values(), *held])
        slots = self.loaded.memories(), self.loaded.holders(state)
        assignments = apply_assignments(recorder, dict(changes), reshapes.telling, *slots)
        memories = {view.memory: self.inputs[position] for position, view in self.starts.items()}
        memories |= {memory: source for source, memory in recorder.memories.items()}
        writes = {
            target: (recorder.current(memory), recorder.write_lines[memory])
            for memory, target in memories.items()
            if recorder.current(memory) is not memory.first
        }
        left = [*tensors, *(value for value, _ in writes.values())]
        is_changed = any(x.dtype.is_floating_point and x not in recorder.slots for x in left)
        self.autograd.check_state(changes, dict(state.pieces.tensors), is_changed)
        return Ending(spec, results, writes, assignments, state, tensors, self.symbols.facts, log)


def _log(tree: Path | Fork) -> list[Any]:
    if isinstance(tree, Path):
        return tree.outcome.log if isinstance(tree.outcome, Ending) else [("failure",)]
    sides = zip((True, False), tree.sides, strict=True)
    return [Branch(tree.condition, answer, _log(side)) for answer, (_, side) in sides]


def _varies(text: str, symbols: Symbols) -> bool:
    """Code without source makes plain text, in which only the name of a symbol tells."""
    names = {FakeTensor.__name__, *map(str, symbols.var_to_range)}
    return isinstance(text, VaryingText) or not names.isdisjoint(
        re.findall(r"[a-z]+\d+|\w+Tensor", text)
    )


def _size(symbols: Symbols, dimension: Dimension, low: int, high: Any) -> Any:
    if low == high:
        return low
    # PyTorch's questions about a size get the answers of this hint, so it avoids 0 and 1.
    hint = min(max(dimension.example, low, 2), high)
    return symbols.dynamic_size(dimension, hint, low, high)


def _expr(number: Any) -> sympy.Symbol:
    (symbol,) = original_expression(number).free_symbols
    return symbol
