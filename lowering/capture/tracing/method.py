"""Capturing one method for all of its arguments' values.

A Python number stays symbolic unless the code needs its value. Where the code branches on a
dynamic size, each side is traced, and the file branches too.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from attrs import frozen
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from multientry.lowering.capture.branches.paths import Fork, Path, outcomes_of
from multientry.lowering.capture.forms.assignments import BadAssignment
from multientry.lowering.capture.forms.subject import TraceInputs
from multientry.lowering.capture.model.lines import line_of, line_that_causes
from multientry.lowering.capture.model.trees import flatten
from multientry.lowering.capture.tensors.symbols import WIDEST_SPLIT, outcomes
from multientry.lowering.capture.tracing.log import alike
from multientry.lowering.capture.tracing.results import Results
from multientry.lowering.capture.tracing.trace import (
    Box,
    BranchOnDimensions,
    Ending,
    Failure,
    Trace,
    trace,
)
from multientry.lowering.ir.graph import Body, Node, walk
from multientry.state import limits
from multientry.state.errors import Error, Refusal
from multientry.state.signature import Spec


@frozen(eq=False)
class CapturedMethod:
    """A trace for each box of sizes that eager accepts. `fixed` holds numbers, by position.

    `failure` is eager's error for the example, if it raises one in this form.
    """

    subject: TraceInputs
    pieces: list[tuple[Box, Trace]]
    fixed: dict[int, Any]
    failure: Failure | None

    @property
    def endings(self) -> list[Ending]:
        return [ending for _, piece in self.pieces for ending in piece.endings]

    def result(self) -> Spec | None:
        return Results(self.subject.method.name, self.endings).spec if self.endings else None

    def example_piece(self) -> tuple[Box, Trace] | None:
        return next((piece for piece in self.pieces if _has_example(piece[0])), None)


class _TooManyRanges(Exception):
    pass


def capture_method(subject: TraceInputs) -> CapturedMethod:
    leaves = flatten(subject.method.arguments())
    numbers = {p: leaf for p, leaf in enumerate(leaves) if isinstance(leaf, int | float)}
    best = _captured(subject, numbers)
    for freed in [set(numbers)] + [{position} for position in numbers if len(numbers) > 1]:
        if not best.fixed:
            break
        try:
            candidate = _captured(subject, {p: n for p, n in best.fixed.items() if p not in freed})
            is_alike = not best.endings or candidate.result() == best.result()
            if is_alike and _follows_eager(candidate, best, numbers):
                best = candidate
        except Error:
            continue
    return best


def _follows_eager(
    candidate: CapturedMethod, reference: CapturedMethod, numbers: dict[int, Any]
) -> bool:
    """Whether the code treats symbolic numbers as real ones, which code without source may not."""
    free = {p: number for p, number in numbers.items() if p not in candidate.fixed}
    ours, theirs = candidate.example_piece(), reference.example_piece()
    if ours is None or theirs is None:
        return theirs is None
    (box, symbolic), (known_box, known) = ours, theirs
    for flipped in [None, *(p for p, number in free.items() if isinstance(number, bool))]:
        probe = {p: not number if p == flipped else number for p, number in numbers.items()}
        is_known = flipped is None and known_box == box
        real = (
            (box, known) if is_known else _captured(candidate.subject, probe, box).example_piece()
        )
        given = {p: probe[p] for p in free if is_known and p not in reference.fixed}
        expected = real[1].log(given) if real else [["failure"]]
        if not alike(symbolic.log({p: probe[p] for p in free}), expected):
            return False
    return True


def _has_example(box: Box) -> bool:
    return all(low <= d.example <= high for d, (low, high) in box.items())


def _captured(
    subject: TraceInputs, fixed: dict[int, Any], box: Box | None = None
) -> CapturedMethod:
    """A few ranges of sizes each get code of their own. More are told apart at run time."""
    dimensions = [size.dimension for sizes in subject.sizes for size in sizes.values()]
    box = box or {d: (d.low, d.high) for d in dimensions}
    try:
        captured = _pieces(subject, fixed, box, splits=True)
    except _TooManyRanges:
        captured = _pieces(subject, fixed, box, splits=False)
    for _, piece in captured.pieces:
        if (line := _unbounded(piece)) is not None:
            raise Refusal(
                "has a tensor whose size has no upper bound, so its memory cannot be planned.",
                "Give each Dim a max, and bound any other size with torch._check(n <= limit).",
                method=subject.method.name,
                line=line,
            )
    return captured


def _pieces(
    subject: TraceInputs, fixed: dict[int, Any], whole: Box, splits: bool
) -> CapturedMethod:
    pending, failure = [whole], None
    pieces: list[tuple[Box, Trace]] = []
    while pending:
        box = pending.pop()
        try:
            piece = trace(subject, box, fixed, splits)
        except BranchOnDimensions as branch:
            pending += itertools.islice(_split(box, branch), limits.SIZE_RANGES + 1)
            if len(pending) + len(pieces) > limits.SIZE_RANGES or not _is_splittable(box, branch):
                raise _TooManyRanges from None
            continue
        except Exception as error:
            if not isinstance(error, Error) and (smaller := _without_least(box)):
                pending += smaller
                continue
            again = functools.partial(trace, subject, box, fixed, splits)
            raise _explained(subject, error, again) from error
        if piece.endings:
            pieces.append((box, piece))
        elif _has_example(box):
            failure = next(outcomes_of(piece.tree))
        else:
            pending += _without_least(box)
    return CapturedMethod(subject, pieces, fixed, failure)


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


def _unbounded(piece: Trace) -> str | None:
    """The line of the first tensor that has no greatest size."""
    made = [(value, "") for value in piece.inputs.values()]
    made += [(r, node.line) for node in _all_nodes(piece.nodes, piece.tree) for r in node.results]
    seen: set[Any] = set()
    for value, line in made:
        for size in set(getattr(value, "shape", ())) - seen:
            seen.add(size)
            if not isinstance(piece.ranges.upper(size), int):
                return line
    return None


def _all_nodes(nodes: list[Node], tree: Path | Fork) -> Iterator[Node]:
    yield from walk(Body(tuple(nodes)))
    for side in tree.sides if isinstance(tree, Fork) else ():
        yield from _all_nodes(*side)


def _explained(subject: TraceInputs, error: Exception, again: Callable[[], Any]) -> Error:
    name, line = subject.method.name, line_of(error)
    if isinstance(error, BadAssignment):
        line = line_that_causes(lambda: error.name in subject.model.attributes.changes(), again)
    if isinstance(error, Error):
        return error.located(name, line)
    if isinstance(error, RuntimeError) and "integer multiplication overflow" in str(error):
        # torch cannot even describe such a tensor, so it never reaches our own check of sizes.
        cause = f"needs too large a tensor, and the limit is {limits.TENSOR_ELEMENTS:,} elements."
        return Refusal(cause, limits.SMALLER, method=name, line=line)
    if isinstance(error, GuardOnDataDependentSymNode):
        return Refusal(
            f"needs, in Python, a number that is known only at run time and may have "
            f"more than {limits.PATHS} values.",
            "Compute with it, and do not index a list or call a function of math or NumPy with it. "
            "Or bound it, as in torch._check(0 <= n) and torch._check(n < 8).",
            method=name,
            line=line,
        )
    remedy = "Write that line with operators on tensors."
    if isinstance(error, TypeError) and "unhashable type: non-nested SymInt" in str(error):
        remedy = "Count with torch.bincount, or take a path for each value with operator.index(n)."
    return Refusal(
        f"cannot be traced, because of {type(error).__name__}: {error}",
        remedy,
        method=name,
        line=line,
    )
