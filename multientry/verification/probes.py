"""Running parts of a graph in the runtime, to find where it departs from the interpreter.

A file shows only its results and its state. A probe is a small program that holds consecutive steps
of a call, and also returns each value that one of the user's lines hands on to another. It goes
through partitioning like any method, so its kernels and delegates are those of the file.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from attrs import evolve, frozen
from torch.export import Dim

from multientry.lowering.capture.model.declarations import Declarations, MethodDeclaration
from multientry.lowering.ir.graph import Body, Function, Node, Op, Value, operands, values
from multientry.lowering.ir.observers import observing
from multientry.lowering.ir.options import Options
from multientry.verification.comparison import Difference, Tolerance, differences, widest
from multientry.verification.programs import exported, loaded
from multientry.verification.steps import Budget, Step

# The scratch of one probe, which plans each tensor for its largest size.
_PROBE_BYTES = 256 * 2**20
_PROBE_NODES = 1000


@frozen(eq=False)
class Departure:
    step: Step
    difference: Difference


@frozen(eq=False)
class Prober:
    """`function` is a method's graph after `stage`, which is the last one before partitioning."""

    function: Function
    stage: str
    backend: Any
    budget: Budget

    def first_departure(self, steps: Sequence[Step], tolerance: Tolerance) -> Departure | None:
        readers: dict[Any, set[Node]] = defaultdict(set)
        for step in steps:
            for operand in operands(step.node.args):
                readers[operand].add(step.node)
        # The turns of a loop share their probes.
        probes: dict[Any, Callable[..., Any]] = {}
        for part in self._parts(steps):
            self.budget.spend()
            nodes, scope = tuple(step.node for step in part), part[0].scope
            shown = dict(_handed_on(part, readers))
            body = Body(nodes, tuple(shown))
            needed = [x for x in body.captures() if getattr(x, "data", None) is None]
            inputs = [_as_tensor(scope[operand]) for operand in needed]
            if nodes not in probes:
                probes[nodes] = self._exported(_with_parameters(body, needed, inputs), inputs)
            results = probes[nodes](*inputs)
            for (operand, step), actual in zip(shown.items(), results, strict=True):
                for difference in differences("", actual, scope[operand], tolerance):
                    return Departure(step, difference)
        return None

    def _parts(self, steps: Sequence[Step]) -> Iterator[list[Step]]:
        """Runs of steps with no branch or loop between them, each small enough for a probe."""
        part: list[Step] = []
        nbytes = 0
        for step in (step for step in steps if not step.node.blocks):
            is_full = nbytes > _PROBE_BYTES or len(part) == _PROBE_NODES
            if part and (is_full or step.scope is not part[0].scope):
                yield part
                part, nbytes = [], 0
            part.append(step)
            nbytes += sum(map(self.function.ranges.nbytes, values(step.node.results)))
        if part:
            yield part

    def _exported(self, body: Body, inputs: list[torch.Tensor]) -> Callable[..., Any]:
        """Exports a method that has the probe's signature, with the probe in place of its graph."""

        def swap(stage: str, function: Function) -> Function | None:
            is_due = (stage, function.name) == (self.stage, "probe")
            return evolve(self.function, name="probe", body=body) if is_due else None

        def dims(value: Value) -> list[Any]:
            sizes = zip(value.shape, self.function.ranges.largest(value.shape), strict=True)
            return [None if size == most else Dim.DYNAMIC(max=most) for size, most in sizes]

        shapes = {"given": list(map(dims, body.parameters))}
        method = MethodDeclaration(
            "probe", lambda s, *given: (0,) * len(body.results), True, tuple(inputs), shapes
        )
        declarations = Declarations(torch.nn.Module(), entry_points=(method,))
        with observing(swap):
            program = loaded(exported(declarations, Options(self.backend, "shared", None)))
        return lambda *given: program.call("probe", (given, {}))


def _handed_on(part: list[Step], readers: dict[Any, set[Node]]) -> Iterator[tuple[Any, Step]]:
    """The results that leave their line. Inside a line, a rule may correct what a kernel gives."""
    inside = {step.node for step in part}
    for step in part:
        results = step.node.results
        # A kernel may have further results that nothing uses.
        for result in [r for r in results if readers[r]] or results:
            users = readers[result]
            if not users or any(n not in inside or n.line != step.node.line for n in users):
                yield result, step


def _as_tensor(operand: Any) -> torch.Tensor:
    return widest(operand) if isinstance(operand, float) else torch.as_tensor(operand)


def _with_parameters(body: Body, needed: list[Any], inputs: list[torch.Tensor]) -> Body:
    """A symbol comes in as a tensor with one element."""
    pairs = zip(needed, inputs, strict=True)
    parameters = {x: x if isinstance(x, Value) else Value(given.dtype, ()) for x, given in pairs}
    items = [Node(Op.ITEM, (p,), (x,)) for x, p in parameters.items() if p is not x]
    return Body((*items, *body.nodes), body.results, tuple(parameters.values()))
