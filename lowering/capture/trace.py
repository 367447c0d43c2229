"""One run of a method on fake tensors, for one range of its dynamic sizes."""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from attrs import frozen
from torch import nn

from multientry.lowering.capture.declarations import MethodDeclaration
from multientry.lowering.capture.dimensions import Dimension, Scaled
from multientry.lowering.capture.log import logged_numbers
from multientry.lowering.capture.python.assignments import Assignments, apply_assignments
from multientry.lowering.capture.python.attributes import Attributes
from multientry.lowering.capture.python.caches import Caches
from multientry.lowering.capture.recorder import Recorder
from multientry.lowering.capture.reshapes import Reshapes
from multientry.lowering.capture.sources import Sources
from multientry.lowering.capture.symbols import SizeBranch, Symbols
from multientry.lowering.capture.tracer import tracing
from multientry.lowering.capture.trees import describe, flatten, map_leaves
from multientry.lowering.ir.graph import Node, Value
from multientry.lowering.ir.sizes import Ranges, plain, shape_of
from multientry.lowering.upstream.symbolic import original_expression
from multientry.lowering.upstream.tracing import FakeTensor
from multientry.state.errors import Refusal
from multientry.state.signature import NUMBER_DTYPES, Spec, leaves

# The least and the greatest value of each dimension.
Box = Mapping[Dimension, tuple[int, Any]]


@frozen(eq=False)
class Subject:
    """A method, and the model that it runs on."""

    method: MethodDeclaration
    sizes: list[dict[int, Scaled]]
    model: nn.Module
    attributes: Attributes
    sources: Sources
    caches: Caches
    may_be_state: Callable[[Value], bool]


@frozen(eq=False)
class Trace:
    """`inputs` has a value for each leaf of the arguments that travels, by the leaf's position.

    `writes` gives the last value, and the user's line, of each source or input that changes.
    """

    nodes: list[Node]
    ranges: Ranges
    dimensions: dict[Dimension, Any]
    inputs: dict[int, Value]
    spec: Spec
    results: list[Any]
    writes: dict[Value, tuple[Value, str]]
    assignments: Assignments
    sources: set[Value]
    assumed_constant: set[Value]
    log: Callable[[Mapping[int, Any]], list[Any]]


class BranchOnDimensions(Exception):
    """A `SizeBranch`, with the dimension that each of its symbols stands for."""

    def __init__(self, branch: SizeBranch, symbols: dict[Any, Dimension]) -> None:
        self.fact, self.line, self.symbols = branch.fact, branch.line, symbols


def trace(subject: Subject, box: Box, fixed: Mapping[int, Any], first_symbol: int) -> Trace:
    """`fixed` gives the value of each Python number that is not to be symbolic, by position."""
    symbols = Symbols(first_symbol)
    recorder = Recorder(symbols, subject.sources, subject.may_be_state)
    sizes = {d: _size(symbols, d, *bounds) for d, bounds in box.items()}
    dimensions = {dimension: plain(size) for dimension, size in sizes.items()}
    inputs: dict[int, Value] = {}
    stand_ins: list[Any] = []
    examples = subject.method.arguments()
    paths = [path for name, x in examples.items() for path, _ in leaves(describe(x, name), name)]

    def stand_in(leaf: Any) -> Any:
        position = len(stand_ins)
        if isinstance(leaf, torch.Tensor):
            shape = list(leaf.shape)
            for dim, size in subject.sizes[position].items():
                shape[dim] = sizes[size.dimension] * size.scale + size.shift
            inputs[position] = Value(leaf.dtype, shape_of(shape))
            leaf = recorder.tensor(inputs[position])
        elif isinstance(leaf, int | float):
            kind = "bool" if isinstance(leaf, bool) else "int" if isinstance(leaf, int) else "float"
            value = inputs[position] = Value(NUMBER_DTYPES[kind], ())
            number = recorder.item(
                symbols.writer.cast(value, torch.bool) if kind == "bool" else value
            )
            leaf = fixed.get(position, number)
            if position in fixed:
                message = f"{paths[position]} is not {leaf!r}, the value that it was fixed at"
                symbols.writer.require(sympy.Eq(_expr(number), sympy.sympify(leaf * 1)), message)
        stand_ins.append(leaf)
        return leaf

    arguments = map_leaves(stand_in, examples)
    given = map_leaves(lambda leaf: leaf, arguments)
    starts = {p: recorder.view_of(x) for p, x in enumerate(stand_ins) if torch.is_tensor(x)}

    def assigned() -> dict[str, int]:
        return {name: id(value) for name, value in subject.attributes.changes().items()}

    reshapes = Reshapes(recorder)
    try:
        with tracing(recorder, reshapes, assigned) as log:
            result = subject.method.call(subject.model, arguments)
            log = [*copy.copy(log), ("result", result)]
        changes = subject.attributes.changes()
    except SizeBranch as branch:
        by_symbol = {symbol: dimension for dimension, symbol in dimensions.items()}
        raise BranchOnDimensions(branch, by_symbol) from None
    finally:
        subject.attributes.restore()
        subject.caches.forget_new()

    if list(map(id, flatten(arguments))) != list(map(id, flatten(given))):
        raise Refusal("changes a list or dict that it was passed.", "Return the new items instead.")
    if any(recorder.view_of(stand_ins[position]) != view for position, view in starts.items()):
        raise Refusal("changes the shape of an argument in place.", "Work on a view of it.")
    if any(isinstance(leaf, str) and _shows_a_symbol(leaf, symbols) for leaf in flatten(result)):
        raise Refusal("returns text made from a value that varies.", "Return the value itself.")
    spec = describe(result, "Its result", lambda tensor: ())
    results = [recorder.read(x) if torch.is_tensor(x) else plain(x) for x in flatten(result)]
    memories = {view.memory: inputs[position] for position, view in starts.items()}
    reshapes.use([*flatten(result), *changes.values()])
    assignments = apply_assignments(recorder, changes, reshapes.telling)
    memories |= {memory: source for source, memory in recorder.memories.items()}
    writes = {
        target: (recorder.current(memory), recorder.write_lines[memory])
        for memory, target in memories.items()
        if recorder.current(memory) is not memory.first
    }

    def log_for(numbers: Mapping[int, Any]) -> list[Any]:
        known = {_expr(stand_ins[p]): sympy.sympify(n * 1) for p, n in numbers.items()}
        return logged_numbers(log, known)

    writer, assumed = symbols.writer, recorder.assumed_constant
    return Trace(
        writer.nodes,
        writer.ranges,
        dimensions,
        inputs,
        spec,
        results,
        writes,
        assignments,
        set(recorder.memories),
        assumed,
        log_for,
    )


def _shows_a_symbol(text: str, symbols: Symbols) -> bool:
    names = {FakeTensor.__name__, *map(str, symbols.var_to_range)}
    return not names.isdisjoint(re.findall(r"[a-z]+\d+|\w+Tensor", text))


def _size(symbols: Symbols, dimension: Dimension, low: int, high: Any) -> Any:
    if low == high:
        return low
    # PyTorch's questions about a size get the answers of this hint, so it avoids 0 and 1.
    hint = min(max(dimension.example, low, 2), high)
    return symbols.dynamic_size(dimension, hint, low, high)


def _expr(number: Any) -> sympy.Symbol:
    (symbol,) = original_expression(number).free_symbols
    return symbol
