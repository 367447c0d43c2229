"""Tracing every method in every form of the state that some sequence of calls can reach."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import sympy
from attrs import evolve, frozen

from multientry.lowering.capture.branches.paths import TooManyPaths
from multientry.lowering.capture.forms.capacities import Length, Step, capacities
from multientry.lowering.capture.forms.forms import Form, State, Unknown, widened
from multientry.lowering.capture.forms.loading import TRIAL_ITEMS, TRIAL_LENGTH, unbounded
from multientry.lowering.capture.forms.subject import Model, TraceInputs
from multientry.lowering.capture.forms.variables import Restart
from multientry.lowering.capture.model.declarations import MethodDeclaration
from multientry.lowering.capture.model.dimensions import dynamic_sizes
from multientry.lowering.capture.model.structure import ConstantLeaf, constant_leaf
from multientry.lowering.capture.tensors.symbols import BranchOnWeights
from multientry.lowering.capture.tracing.log import first_missing, logged_numbers
from multientry.lowering.capture.tracing.method import CapturedMethod, capture_method
from multientry.state import limits
from multientry.state.errors import Error, Refusal

# Past this many forms, flags are stored, in place of having a form for each of their values.
_FORMS_WITH_FLAGS = 16


@frozen(eq=False)
class Explored:
    """`methods` has each method as it runs in each form. The first form is the initial one."""

    initial: State
    forms: dict[tuple[Any, ...], Form]
    methods: dict[Form, list[CapturedMethod]]

    @property
    def captured(self) -> list[CapturedMethod]:
        return [method for methods in self.methods.values() for method in methods]


class Exploration:
    """`methods` gives the declarations to trace, which depend on the variables that were found."""

    def __init__(
        self,
        model: Model,
        methods: Callable[[], Iterator[MethodDeclaration]],
        report: Callable[[str, str], None],
    ) -> None:
        self._model, self._methods, self._report = model, methods, report
        self._never_pinned: set[str] = set()
        # Sizes are traced up to a trial length, and then up to the capacity that this shows.
        self._are_sizes_settled = False

    def run(self) -> Explored:
        while True:
            self._model.variables.restart()
            self._model.assumed_constant.clear()
            try:
                explored = self._reachable()
                self._settle_sizes(explored)
                for form, methods in explored.methods.items():
                    self._check_numbers(form, methods)
            except Restart:
                continue
            for in_each_form in zip(*explored.methods.values(), strict=True):
                _check_example(in_each_form)
            return explored

    def _initial(self) -> State:
        model = self._model

        def as_constant(tensor: Any) -> ConstantLeaf | None:
            if (source := model.sources.locate(tensor).source) in model.written:
                return None
            model.assumed_constant.add(source)
            return constant_leaf(tensor)

        return State(tuple(model.variables.places), model.variables.pieces(as_constant))

    def _reachable(self) -> Explored:
        initial = self._initial()
        first = widened(None, initial, lambda number: number)
        forms = {initial.skeleton: first}
        done: dict[Form, list[CapturedMethod]] = {}
        while form := next((form for form in forms.values() if form not in done), None):
            methods = []
            for method in self._methods():
                methods.append(self._capture(method, form))
                if len(initial.places) < len(self._model.variables.places):
                    # The very first trace found these, and its start was the initial state.
                    initial = self._initial()
                    form = widened(None, initial, lambda number: number)
                    forms = {initial.skeleton: form}
                for _, trace in methods[-1].pieces:
                    for state in (ending.state for ending in trace.endings):
                        known = forms.get(state.skeleton)
                        forms[state.skeleton] = widened(known, state, trace.ranges.lower)
                self._check_count(list(forms.values()))
                if forms[form.example.skeleton] is not form:
                    break
            done[form] = methods
        return Explored(initial, forms, {form: done[form] for form in forms.values()})

    def _capture(self, method: MethodDeclaration, form: Form) -> CapturedMethod:
        """Code may branch on a tensor of the model, as long as no method turns out to write it."""
        self._report("capture", method.name)
        model = self._model
        subject = TraceInputs(method, dynamic_sizes(method), model, form)
        try:
            try:
                captured = capture_method(subject)
            except TooManyPaths:
                raise
            except (BranchOnWeights, Error):
                captured = capture_method(evolve(subject, reads_weights=True))
        except Error as error:
            self._narrow(form, error)
            raise
        model.written.update(t for e in captured.endings for t in e.writes if t.data is not None)
        if model.written & model.assumed_constant:
            raise Restart
        return captured

    def _narrow(self, form: Form, error: Error) -> None:
        """Code that fails on an unknown number may work on each of its values."""
        model = self._model
        suspects = set(vars(error.__cause__ or error).get("suspects", ())) - self._never_pinned
        if suspects - model.variables.pinned:
            model.variables.pinned |= suspects
            raise Restart
        if any(model.is_stacked.values()):
            model.is_stacked = dict.fromkeys(model.is_stacked, False)
            raise Restart
        sizes = [u.position for u in form.unknowns if u.position.tensor]
        if untried := [size for size in sizes if size.name not in model.capacities]:
            for size in untried:
                model.capacities[size.name] = model.bound(size.tensor) or TRIAL_ITEMS
            raise Restart

    def _check_numbers(self, form: Form, methods: list[CapturedMethod]) -> None:
        """Code can tell a symbolic number from a real one, by its type or its text.

        So each method is also traced on real numbers, and must make no new call then.
        """
        real = form.example_numbers()
        known = Form(form.example, {at: real.get(x, x) for at, x in form.numbers.items()})
        for method in methods if real else ():
            subject = method.subject
            line = first_missing(
                _calls(self._capture(subject.method, known), {}), _calls(method, real)
            )
            if line is not None:
                names = {unknown.position.name for unknown in real}
                error = Refusal(
                    f"depends on the type or text of {' or '.join(sorted(names))}, which varies.",
                    "Compute with the number itself.",
                    method=subject.method.name,
                    line="" if line == "result" else line,
                )
                vars(error)["suspects"] = names
                self._narrow(form, error)
                raise error

    def _check_count(self, forms: list[Form]) -> None:
        variables = self._model.variables
        if len(forms) <= _FORMS_WITH_FLAGS:
            return
        pairs = {(n, constant_leaf(x)) for form in forms for n, x in form.example.pieces.kept}
        values = Counter(name for name, _ in pairs)
        flags = (values[name] > 1 for name, each in pairs if isinstance(each.value, bool))
        if variables.are_bools_pinned and any(flags):
            variables.are_bools_pinned = False
            raise Restart
        if endless := {name for name in variables.pinned if values[name] > limits.PATHS}:
            variables.pinned -= endless
            self._never_pinned |= endless
            raise Restart
        if len(forms) > limits.FORMS:
            skeletons = zip(*(form.example.skeleton for form in forms), strict=True)
            counts = Counter(
                dict(zip(variables.places.values(), map(len, map(set, skeletons)), strict=True))
            )
            names = ", ".join(name for name, count in counts.most_common(4) if count > 1)
            raise Error(
                f"The state kept in Python takes more than {limits.FORMS} forms, through {names}.",
                "Start these as tensors and not as None, keep a tensor that grows by torch.cat in "
                "place of a long list, and keep a number in place of changing text.",
            )

    def _settle_sizes(self, explored: Explored) -> None:
        model = self._model

        def traced(length: Length) -> int:
            return model.capacities.get(length[1].position.name, TRIAL_LENGTH)

        def given(length: Length) -> int:
            if (bound := model.bound(length[1].position.tensor)) is None:
                raise unbounded(length[1].position.tensor)
            return bound

        lengths = [(f, u) for f in explored.methods for u in f.unknowns if u.position.tensor]
        if not lengths or (self._are_sizes_settled and TRIAL_LENGTH not in map(traced, lengths)):
            return
        found: dict[str, int] = {}
        for (_, unknown), high in capacities(list(_steps(explored)), traced, given).items():
            found[unknown.position.name] = max(found.get(unknown.position.name, 1), high)
        self._are_sizes_settled = True
        if found != model.capacities:
            model.capacities = found
            raise Restart


def _calls(method: CapturedMethod, numbers: dict[Unknown, Any]) -> Iterator[Any]:
    for _, trace in method.pieces:
        own = trace.loaded.symbols
        known = {s: sympy.sympify(n * 1) for u, n in numbers.items() for s in own[u].free_symbols}
        for ending in trace.endings:
            yield from logged_numbers(ending.log, known)


def _steps(explored: Explored) -> Iterator[Step]:
    def of(state: State, *known: Any) -> Iterator[Step]:
        form = explored.forms[state.skeleton]
        for unknown in (unknown for unknown in form.unknowns if unknown.position.tensor):
            yield Step((form, unknown), state.numbers[unknown.position], *known)

    yield from of(explored.initial, {}, (), None)
    for form, methods in explored.methods.items():
        for trace in (trace for method in methods for _, trace in method.pieces):
            symbols = {s: (form, u) for u, s in trace.loaded.symbols.items() if u.position.tensor}
            for ending in trace.endings:
                yield from of(ending.state, symbols, ending.facts, trace.solver)


def _check_example(methods: tuple[CapturedMethod, ...]) -> None:
    """A method may raise in some forms, as one that must follow `init` does, but not in all."""
    failures = [method.failure for method in methods if method.failure]
    if len(failures) == len(methods):
        error = failures[0].error
        raise Refusal(
            f"fails on its example with {type(error).__name__}: {error}",
            "Pass an example= that the method accepts.",
            method=methods[0].subject.method.name,
            line=failures[0].check.line,
        ) from error
