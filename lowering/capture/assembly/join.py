"""The traces of one method as one function, which branches on the form, the sizes and the path."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import sympy
from attrs import frozen

from multientry.lowering.capture.assembly import signatures
from multientry.lowering.capture.assembly.inlining import Inliner
from multientry.lowering.capture.assembly.storage import FORM, Storage
from multientry.lowering.capture.branches.paths import Fork, Path, outcomes_of
from multientry.lowering.capture.forms.forms import Form
from multientry.lowering.capture.model.dimensions import Dimension, Scaled
from multientry.lowering.capture.model.structure import DTYPES
from multientry.lowering.capture.model.trees import map_specs
from multientry.lowering.capture.tracing.method import CapturedMethod
from multientry.lowering.capture.tracing.results import Results
from multientry.lowering.capture.tracing.trace import Box, Ending, Trace
from multientry.lowering.ir.graph import Body, Function, Node, Op, Value
from multientry.lowering.ir.sizes import Ranges, interval, plain, shape_of
from multientry.lowering.ir.writer import Writer
from multientry.lowering.upstream.symbolic import FloorDiv
from multientry.state.manifest import Check
from multientry.state.signature import NumberSpec, Signature


@frozen(eq=False)
class Entry:
    """A method in the making."""

    function: Function
    signature: Signature
    role: Any = "method"
    doc: str = ""


@frozen(eq=False)
class _Outcome:
    """The results of some paths, and the last value of each tensor that they write."""

    results: list[Any]
    finals: dict[Value, Value]


# Writes the code of some paths. It gives None if all of them are refused.
_Code = Callable[[], _Outcome | None]


def join(methods: dict[Form, CapturedMethod], storage: Storage) -> Entry:
    given = next(iter(methods.values())).given
    name, traces = given.method.name, [t for m in methods.values() for _, t in m.pieces]
    bounds, ranges = signatures.accepted_sizes(name, traces), Ranges()
    for trace in traces:
        ranges.known |= trace.ranges.known
    sizes = {}
    for dimension, (low, high) in bounds.items():
        used = (trace.dimensions[dimension] for trace in traces)
        symbol = next((s for s in used if isinstance(s, sympy.Symbol)), None)
        sizes[dimension] = ranges.new_symbol(low, high) if symbol is None else symbol
        ranges.known[sizes[dimension]] = interval(low, high)
    writer = Writer(ranges)
    inputs = _inputs(writer, given.sizes, traces[0], sizes)
    returned = Results(name, [ending for trace in traces for ending in trace.endings])
    joiner = _Joiner(writer, storage, inputs, sizes, returned)
    outcome = joiner.forms(methods)
    assert outcome is not None
    for target, final in outcome.finals.items():
        writer.line = joiner.lines.get(target, "")
        writer.node(Op.STORE, [target, final])
    results = tuple(result for result in outcome.results if result is not None)
    body = Body(tuple(writer.nodes), results, tuple(inputs.values()))
    mutated = {position for position, value in inputs.items() if value in outcome.finals}
    working = [method.fixed for method in methods.values() if method.pieces]
    fixed = {p: n for p, n in working[0].items() if all(p in other for other in working)}
    signature = Signature(
        tuple(signatures.parameters(given, fixed, bounds, mutated)),
        map_specs(
            returned.spec, iter(outcome.results), functools.partial(signatures.bounded, ranges)
        ),
    )
    return Entry(
        Function(name, body, ranges), signature, doc=inspect.getdoc(given.method.function) or ""
    )


class _Joiner:
    def __init__(
        self,
        writer: Writer,
        storage: Storage,
        inputs: dict[int, Value],
        sizes: dict[Dimension, Any],
        results: Results,
    ) -> None:
        self._writer, self._storage, self._inputs = writer, storage, inputs
        self._sizes, self._results, self._kinds = sizes, results, results.kinds
        self.lines: dict[Value, str] = {}

    def forms(self, methods: dict[Form, CapturedMethod]) -> _Outcome | None:
        storage, writer = self._storage, self._writer
        groups: dict[Any, dict[int, Form]] = {}
        one_each = {number: form for form, number in reversed(storage.numbers.items())}
        for number, form in reversed(one_each.items()):
            key = storage.code_for(form, methods[form]) if len(one_each) > 1 else None
            groups.setdefault(key, {})[number] = form
        cases = []
        for forms in groups.values():
            form = next(iter(forms.values()))
            cases.append((list(forms), functools.partial(self._method, form, methods[form])))
        if len(cases) == 1:
            return cases[0][1]()
        return self._by_form(writer.item(storage.buffers[FORM], 0, 2**62), cases)

    def _by_form(self, number: Any, cases: Sequence[tuple[list[int], _Code]]) -> _Outcome | None:
        """Halves the cases, so that many forms make a shallow tree."""
        if len(cases) == 1:
            return cases[0][1]()
        cases = sorted(cases, key=lambda case: case[0])
        first, second = cases[: len(cases) // 2], cases[len(cases) // 2 :]
        numbers = [each for own, _ in first for each in own]
        is_first = number <= max(numbers)
        if any(each < max(numbers) for own, _ in second for each in own):
            is_first = sympy.Or(*(sympy.Eq(number, each) for each in numbers))
        halves = (functools.partial(self._by_form, number, half) for half in (first, second))
        return self._either(is_first, *halves)

    def _method(self, form: Form, method: CapturedMethod, index: int = 0) -> _Outcome | None:
        """Runs the first piece from `index` on whose box holds the sizes."""
        writer, misfit = self._writer, "the method does not accept these sizes"
        if index == len(method.pieces):
            return self._refuse(method.failure.check if method.failure else Check(misfit, ""))
        box, trace = method.pieces[index]
        inside = _inside(writer.ranges, box, self._sizes)

        def piece() -> _Outcome | None:
            inliner = Inliner(writer, self._storage, form, trace, self._inputs)
            return self._tree(inliner, trace.nodes, trace.tree)

        if index == len(method.pieces) - 1:
            writer.require(inside, misfit)
            return piece()
        return self._either(inside, piece, lambda: self._method(form, method, index + 1))

    def _tree(self, inliner: Inliner, nodes: list[Node], tree: Path | Fork) -> _Outcome | None:
        endings = [outcome for outcome in outcomes_of(tree) if isinstance(outcome, Ending)]
        if not endings:
            return self._refuse(next(outcomes_of(tree)).check)
        inliner.add(nodes, endings)
        if isinstance(tree, Fork):
            sides = (functools.partial(self._tree, inliner, *side) for side in tree.sides)
            return self._either(tree.condition, *sides)
        finals = inliner.stored(tree.outcome)
        for written, (final, line) in tree.outcome.writes.items():
            target = inliner.target(written)
            finals[target] = self._writer.view(inliner.renamed(final), target.shape)
            self.lines.setdefault(target, line)
        results = self._results.of(self._writer, tree.outcome)
        return _Outcome(list(map(inliner.renamed, results)), finals)

    def _refuse(self, check: Check) -> _Outcome | None:
        self._writer.node(Op.ASSERT, [False], check=check)
        return None

    def _either(self, condition: Any, *sides: _Code) -> _Outcome | None:
        writer, blocks, outcomes = self._writer, [], []
        for side in sides:
            with writer.block() as nodes:
                outcomes.append(side())
            blocks.append(nodes)
        working = [outcome for outcome in outcomes if outcome]
        if len(working) < 2:
            # The side that is refused is a check, and the other follows it with no branch.
            checks = tuple(
                Body(() if o else tuple(b)) for b, o in zip(blocks, outcomes, strict=True)
            )
            writer.node(Op.COND, [condition], blocks=checks)
            writer.nodes.extend(n for b, o in zip(blocks, outcomes, strict=True) if o for n in b)
            return working[0] if working else None
        targets, bodies = list(working[0].finals | working[1].finals), []
        for nodes, outcome in zip(blocks, working, strict=True):
            with writer.block() as more:  # A branch hands on tensors alone.
                passed = [
                    writer.full((), x, DTYPES[kind.type]) if isinstance(kind, NumberSpec) else x
                    for x, kind in zip(outcome.results, self._kinds, strict=True)
                ]
            handed = [x for x in passed if isinstance(x, Value)] + [
                outcome.finals.get(t, t) for t in targets
            ]
            bodies.append(Body((*nodes, *more), tuple(handed)))
        merged = iter(writer.cond(condition, bodies, writer.ranges.new_symbol))
        results = [next(merged) if isinstance(x, Value) else x for x in passed]
        for place, kind in enumerate(self._kinds):
            if isinstance(kind, NumberSpec):
                results[place] = writer.node(Op.ITEM, [results[place]], [sympy.Dummy()]).result
        return _Outcome(results, dict(zip(targets, merged, strict=True)))


def _inputs(
    writer: Writer, scaled: list[dict[int, Scaled]], trace: Trace, sizes: dict[Dimension, Any]
) -> dict[int, Value]:
    """The method's inputs, and the nodes that read each dimension off them."""
    inputs = {}
    for position, traced in trace.inputs.items():
        dynamic = scaled[position]
        shape = list(traced.shape)
        for dim, size in dynamic.items():
            shape[dim] = sizes[size.dimension] * size.scale + size.shift
        inputs[position] = Value(traced.dtype, shape_of(shape))
        for dim, size in dynamic.items():
            symbol = sizes[size.dimension]
            if symbol not in writer.producers:
                own = writer.ranges.new_symbol(*writer.ranges.bounds(shape[dim]))
                writer.node(Op.SIZE, [inputs[position], dim], [own])
                writer.node(Op.LET, [FloorDiv(own - size.shift, size.scale)], [symbol])
    return inputs


def _inside(ranges: Ranges, box: Box, sizes: dict[Dimension, Any]) -> Any:
    facts = []
    for dimension, (low, high) in box.items():
        least, most = ranges.bounds(sizes[dimension])
        facts += [sizes[dimension] >= low] if low > least else []
        facts += [sizes[dimension] <= high] if high < most else []
    return plain(sympy.And(*facts))
