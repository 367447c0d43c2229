"""A captured method as one function and its signature."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from attrs import evolve, frozen

from multientry.lowering.capture.dimensions import Dimension, Scaled
from multientry.lowering.capture.method import CapturedMethod
from multientry.lowering.capture.trace import Box, Trace
from multientry.lowering.capture.trees import describe, flatten, map_specs
from multientry.lowering.ir.graph import Body, Function, Op, Value, map_values
from multientry.lowering.ir.sizes import Ranges, interval, plain, shape_of
from multientry.lowering.ir.writer import Writer
from multientry.lowering.upstream.symbolic import FloorDiv
from multientry.state.errors import Error, Refusal
from multientry.state.signature import (
    NUMBER_DTYPES,
    PASSING,
    Leaf,
    NumberSpec,
    Parameter,
    Signature,
    Size,
    TensorSpec,
    leaves,
)

_DTYPES = NUMBER_DTYPES | {"bool": torch.bool}
_PASSING: dict[Any, Any] = {kind: name for name, kind in PASSING.items()}


@frozen(eq=False)
class Entry:
    """A method in the making."""

    function: Function
    signature: Signature
    role: Any = "method"
    doc: str = ""


def join(captured: CapturedMethod) -> Entry:
    method, traces = captured.subject.method, [trace for _, trace in captured.pieces]
    bounds = _bounds(captured)
    ranges = Ranges()
    for trace in traces:
        ranges.known |= trace.ranges.known
    sizes = {}
    for dimension, (low, high) in bounds.items():
        used = (trace.dimensions[dimension] for trace in traces)
        symbol = next((s for s in used if isinstance(s, sympy.Symbol)), None)
        sizes[dimension] = ranges.new_symbol(low, high) if symbol is None else symbol
        ranges.known[sizes[dimension]] = interval(low, high)
    writer = Writer(ranges)
    inputs = _inputs(writer, captured, sizes)

    def target(trace: Trace, written: Value) -> Value:
        return next((inputs[p] for p, own in trace.inputs.items() if own is written), written)

    writes = [{target(t, w): change for w, change in t.writes.items()} for t in traces]
    lines = {written: line for each in writes for written, (_, line) in each.items()}

    def piece(index: int) -> list[Any]:
        results, rename = _inline(writer, traces[index], inputs)
        finals = [rename(writes[index][t][0]) if t in writes[index] else t for t in lines]
        return [*results, *finals]

    outcome = _choose(writer, captured, sizes, piece)
    results = outcome[: len(outcome) - len(lines)]
    for written, final in zip(lines, outcome[len(results) :], strict=True):
        writer.line = lines[written]
        writer.node(Op.STORE, [written, final])
    body = Body(
        tuple(writer.nodes), tuple(r for r in results if r is not None), tuple(inputs.values())
    )
    mutated = {position for position, value in inputs.items() if value in lines}
    result = map_specs(traces[0].spec, iter(results), lambda s, r: _bounded(ranges, s, r))
    signature = Signature(tuple(_parameters(captured, bounds, mutated)), result)
    doc = inspect.getdoc(method.function) or ""
    return Entry(Function(method.name, body, ranges), signature, doc=doc)


def _bounds(captured: CapturedMethod) -> dict[Dimension, tuple[int, int]]:
    """The values of each dimension that some trace accepts."""
    bounds = {}
    for dimension in captured.pieces[0][0]:
        each = [trace.ranges.bounds(trace.dimensions[dimension]) for _, trace in captured.pieces]
        low, high = min(b[0] for b in each), max(b[1] for b in each)
        name = captured.subject.method.name
        if not low <= dimension.example <= high:
            raise Error(
                f"The example does not fit {name}: {dimension.name} is {dimension.example}, and "
                f"the code needs {low} to {high}.",
                "Pass an example that the method accepts.",
            )
        if low == high and dimension.low < dimension.high and not dimension.automatic:
            checks = [node.line for node in captured.pieces[0][1].nodes if node.op is Op.ASSERT]
            raise Refusal(
                f"works only if {dimension.name} is {low}, but that size is dynamic.",
                "Take it out of dynamic_shapes, or write the code for any size.",
                method=name,
                line=checks[0] if checks else "",
            )
        bounds[dimension] = (low, high)
    return bounds


def _inputs(
    writer: Writer, captured: CapturedMethod, sizes: dict[Dimension, Any]
) -> dict[int, Value]:
    """The method's inputs, and the nodes that read each dimension off them."""
    inputs = {}
    for position, traced in captured.pieces[0][1].inputs.items():
        dynamic = captured.subject.sizes[position]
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


def _inline(writer: Writer, trace: Trace, inputs: dict[int, Value]) -> tuple[list[Any], Any]:
    renamed = {own: writer.view(inputs[p], own.shape) for p, own in trace.inputs.items()}

    def rename(arg: Any) -> Any:
        return map_values(lambda value: renamed.get(value, value), arg)

    def copy(block: Body) -> Body:
        nodes = (
            evolve(n, args=rename(n.args), blocks=tuple(map(copy, n.blocks))) for n in block.nodes
        )
        return evolve(block, nodes=tuple(nodes), results=rename(block.results))

    for node in copy(Body(tuple(trace.nodes))).nodes:
        writer.add(node)
    return list(map(rename, trace.results)), rename


def _choose(
    writer: Writer, captured: CapturedMethod, sizes: Any, piece: Any, index: int = 0
) -> list[Any]:
    """Runs the first piece from `index` on whose box holds the sizes."""
    inside = _inside(writer.ranges, captured.pieces[index][0], sizes)
    if index == len(captured.pieces) - 1:
        writer.require(inside, "the method does not accept these sizes")
        return piece(index)
    spec = captured.pieces[index][1].spec
    kinds: list[Any] = [leaf for _, leaf in leaves(spec, "")]
    blocks: list[Body] = []
    for run in (lambda: piece(index), lambda: _choose(writer, captured, sizes, piece, index + 1)):
        with writer.block() as nodes:
            outcome = run()
            # A branch hands on tensors alone.
            passed = [
                writer.full((), x, _DTYPES[kind.type]) if isinstance(kind, NumberSpec) else x
                for x, kind in zip(outcome, kinds + [None] * len(outcome), strict=False)
            ]
        blocks.append(Body(tuple(nodes), tuple(x for x in passed if isinstance(x, Value))))
    ranks = [[len(value.shape) for value in block.results] for block in blocks]
    if ranks[0] != ranks[1] or spec != captured.pieces[index + 1][1].spec:
        raise Error(
            f"What {captured.subject.method.name} returns has another rank, dtype or structure "
            "for some dynamic sizes.",
            "Narrow the Dim, or give squeeze the dimensions to drop.",
        )
    merged = iter(writer.cond(inside, blocks, writer.ranges.new_symbol))
    outcome = [next(merged) if isinstance(x, Value) else x for x in passed]
    for place, kind in enumerate(kinds):
        if isinstance(kind, NumberSpec):
            outcome[place] = writer.node(Op.ITEM, [outcome[place]], [sympy.Dummy()]).result
    return outcome


def _inside(ranges: Ranges, box: Box, sizes: dict[Dimension, Any]) -> Any:
    facts = []
    for dimension, (low, high) in box.items():
        least, most = ranges.bounds(sizes[dimension])
        facts += [sizes[dimension] >= low] if low > least else []
        facts += [sizes[dimension] <= high] if high < most else []
    return plain(sympy.And(*facts))


def _bounded(ranges: Ranges, spec: Leaf, result: Any) -> Leaf:
    if not isinstance(spec, TensorSpec):
        return spec
    bounds = map(ranges.bounds, result.shape)
    return evolve(spec, shape=tuple(Size(int(max(low, 0)), high) for low, high in bounds))


def _parameters(
    captured: CapturedMethod, bounds: dict[Dimension, tuple[int, int]], mutated: set[int]
) -> Iterator[Parameter]:
    def size(fixed: Size, scaled: Scaled | None) -> Size:
        if scaled is None:
            return fixed
        low, high = (bound * scaled.scale + scaled.shift for bound in bounds[scaled.dimension])
        return (
            fixed
            if low == high
            else Size(low, high, scaled.dimension.name, scaled.scale, scaled.shift)
        )

    def refine(spec: Leaf, position: int) -> Leaf:
        if isinstance(spec, TensorSpec):
            dynamic = captured.subject.sizes[position]
            shape = tuple(size(fixed, dynamic.get(dim)) for dim, fixed in enumerate(spec.shape))
            return evolve(spec, shape=shape, mutated=position in mutated)
        if isinstance(spec, NumberSpec):
            return evolve(spec, fixed=captured.fixed.get(position))
        return spec

    method = captured.subject.method
    positions = iter(range(len(captured.subject.sizes)))
    for name, example in method.arguments().items():
        parameter = method.signature().parameters[name]
        spec = map_specs(describe(example, name), positions, refine)
        yield Parameter(name, spec, _PASSING[parameter.kind], _default(parameter.default, example))


def _default(default: Any, example: Any) -> tuple[Any, ...] | None:
    """The leaves of a default that the method accepts as exported, and that JSON can hold."""

    def widened(spec: Leaf, like: Any) -> Leaf:
        is_widened = isinstance(spec, NumberSpec) and isinstance(like, float)
        return NumberSpec("float") if is_widened else spec

    try:
        likes = itertools.chain(flatten(example), itertools.repeat(None))
        spec = map_specs(describe(default, ""), likes, widened)
    except Error:
        return None
    given = list(flatten(default))
    if spec != describe(example, "") or any(torch.is_tensor(x) and x.is_complex() for x in given):
        return None
    return tuple(x.tolist() if isinstance(x, torch.Tensor) else x for x in given)
