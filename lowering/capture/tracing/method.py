"""Capturing one method for all of its sizes.

Where the code branches on a dynamic size, each side is traced, and the file branches too.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NoReturn

from attrs import frozen

from multientry.lowering.capture.branches.paths import Failure, Fork, Path, outcomes_of
from multientry.lowering.capture.forms.inputs import TraceInputs
from multientry.lowering.capture.model.interrupts import Outdated, Restart
from multientry.lowering.capture.model.trees import flatten
from multientry.lowering.capture.tensors.copies import CopyNoticed
from multientry.lowering.capture.tensors.symbols import WIDEST_SPLIT, outcomes
from multientry.lowering.capture.tracing.trace import (
    Box,
    BranchOnDimensions,
    Ending,
    Trace,
    TraceFailed,
    trace,
)
from multientry.lowering.ir.graph import Body, Node, Op, walk
from multientry.state import limits
from multientry.state.errors import Error, Refusal


@frozen(eq=False)
class CapturedMethod:
    """A trace for each box of sizes that eager accepts. `fixed` holds numbers, by position.

    `failure` is eager's error for the example, if it raises one in this form.
    """

    given: TraceInputs
    pieces: list[tuple[Box, Trace]]
    fixed: dict[int, Any]
    failure: Failure | None

    @property
    def endings(self) -> list[Ending]:
        return [ending for _, piece in self.pieces for ending in piece.endings]


def capture_method(given: TraceInputs) -> CapturedMethod:
    """A few ranges of sizes each get code of their own. More are told apart at run time."""
    dimensions = [size.dimension for sizes in given.sizes for size in sizes.values()]
    pending: list[Box] = [{d: (d.low, d.high) for d in dimensions}]
    pieces: list[tuple[Box, Trace]] = []
    failure = None
    while pending:
        box = pending.pop()
        try:
            piece = trace(given, box)
        except BranchOnDimensions as branch:
            pending += itertools.islice(_split(box, branch), limits.SIZE_RANGES + 1)
            if len(pending) + len(pieces) > limits.SIZE_RANGES or not _is_splittable(box, branch):
                given.known.splits_sizes = False
                reason = "the code tells many sizes apart, so it does that at run time"
                raise Restart(reason, branch.line, Outdated.METHOD) from None
            continue
        except TraceFailed as failed:
            is_ours = isinstance(failed.error, Error | CopyNoticed) or failed.merges
            if is_ours or not (smaller := _without_least(box)):
                raise
            pending += smaller
            continue
        if piece.endings:
            pieces.append((box, piece))
        elif _has_example(box):
            failure = next(outcomes_of(piece.tree))
        else:
            pending += _without_least(box)
    for _, piece in pieces:
        if (found := _unbounded(piece)) is not None:
            _bound_sources(given, piece, *found)
    examples = list(flatten(given.method.arguments()))
    return CapturedMethod(given, pieces, {p: examples[p] for p in given.known.fixed}, failure)


def _has_example(box: Box) -> bool:
    return all(low <= d.example <= high for d, (low, high) in box.items())


def _named(branch: BranchOnDimensions) -> list[tuple[Any, Any]]:
    return [(s, d) for s, d in branch.symbols.items() if s in branch.fact.free_symbols]


def _is_splittable(box: Box, branch: BranchOnDimensions) -> bool:
    named = _named(branch)
    return len(named) == 1 and box[named[0][1]][1] - box[named[0][1]][0] < WIDEST_SPLIT


def _split(box: Box, branch: BranchOnDimensions) -> Iterator[Box]:
    """The box, cut wherever the branch goes the other way."""
    if not _is_splittable(box, branch):
        return
    ((symbol, dimension),) = _named(branch)
    low, high = box[dimension]
    for _, run in itertools.groupby(outcomes(branch.fact, symbol, low, high), lambda r: r[2]):
        spans = list(run)
        yield {**box, dimension: (spans[0][0], spans[-1][1])}


def _without_least(box: Box) -> list[Box]:
    """A size of 0 or 1 apart from the rest. PyTorch may reject the range and accept that size."""
    for dimension, (low, high) in box.items():
        if low < min(high, 2):
            return [{**box, dimension: (low, low)}, {**box, dimension: (low + 1, high)}]
    return []


def _bound_sources(given: TraceInputs, piece: Trace, size: Any, line: str) -> NoReturn:
    """Has `max_length` bound the numbers that a size comes from."""
    knowledge, producers = given.model.knowledge, piece.solver.writer.producers
    nodes = (producers.get(symbol) for symbol in piece.solver.sources_of(size.free_symbols))
    reads = [node for node in nodes if node and node.op in (Op.ITEM, Op.SCALAR)]
    names = {f"{given.method.name}({p})": x for p, x in piece.inputs.items()}
    names |= {slot.name: x for x, slot in piece.loaded.slots.items()}
    found = {next((n for n, x in names.items() if x is node.args[0]), node.line) for node in reads}
    if "*" in given.model.declarations.bounds and found - knowledge.bounded:
        knowledge.bounded |= found
        raise Restart("a size has no bound of its own, so max_length bounds it", line)
    raise Refusal(
        "has a tensor whose size has no upper bound, so its memory cannot be planned.",
        "Give each Dim a max. Bound any other size with Builder(model, max_length=...), or with "
        "torch._check(n <= limit).",
        line=line,
    )


def _unbounded(piece: Trace) -> tuple[Any, str] | None:
    """The first size that has no greatest value, and its line."""
    made = [(value, "") for value in piece.inputs.values()]
    made += [(r, node.line) for node in _all_nodes(piece.nodes, piece.tree) for r in node.results]
    seen: set[Any] = set()
    for value, line in made:
        for size in set(getattr(value, "shape", ())) - seen:
            seen.add(size)
            if not isinstance(piece.ranges.upper(size), int):
                return size, line
    return None


def _all_nodes(nodes: list[Node], tree: Path | Fork) -> Iterator[Node]:
    yield from walk(Body(tuple(nodes)))
    for side in tree.sides if isinstance(tree, Fork) else ():
        yield from _all_nodes(*side)
