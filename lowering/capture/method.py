"""Capturing one method for all of its arguments' values.

A Python number stays symbolic unless the code needs its value. Where the code branches on a
dynamic size, each side is traced, and the file branches too.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
from attrs import frozen
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from multientry.lowering.capture.log import alike
from multientry.lowering.capture.python.assignments import BadAssignment, Untie
from multientry.lowering.capture.python.lines import line_of, line_that_causes
from multientry.lowering.capture.symbols import WIDEST_SPLIT, outcomes
from multientry.lowering.capture.trace import Box, BranchOnDimensions, Subject, Trace, trace
from multientry.lowering.capture.trees import flatten
from multientry.lowering.ir.graph import Body, walk
from multientry.state import limits
from multientry.state.errors import Error, Refusal

_SYMBOLS_PER_TRACE = 1_000_000


@frozen(eq=False)
class CapturedMethod:
    """A trace for each box of sizes that eager accepts. `fixed` holds numbers, by position."""

    subject: Subject
    pieces: list[tuple[Box, Trace]]
    fixed: dict[int, Any]


def capture_method(subject: Subject) -> CapturedMethod:
    leaves = flatten(subject.method.arguments())
    numbers = {p: leaf for p, leaf in enumerate(leaves) if isinstance(leaf, int | float)}
    best = CapturedMethod(subject, _pieces(subject, numbers), numbers)
    for freed in [set(numbers)] + [{position} for position in numbers if len(numbers) > 1]:
        if not best.fixed:
            break
        fixed = {p: number for p, number in best.fixed.items() if p not in freed}
        try:
            candidate = CapturedMethod(subject, _pieces(subject, fixed), fixed)
            if _follows_eager(candidate, best, numbers):
                best = candidate
        except Error:
            continue
    return best


def _follows_eager(
    candidate: CapturedMethod, reference: CapturedMethod, numbers: dict[int, Any]
) -> bool:
    """Whether the code treats symbolic numbers as real ones, which `is` and `isinstance` do not."""
    free = {p: number for p, number in numbers.items() if p not in candidate.fixed}
    (box, symbolic), (known_box, known) = (
        next(piece for piece in captured.pieces if _has_example(piece[0]))
        for captured in (candidate, reference)
    )
    for flipped in [None, *(p for p, number in free.items() if isinstance(number, bool))]:
        probe = {p: not number if p == flipped else number for p, number in numbers.items()}
        is_known = flipped is None and known_box == box
        pieces = [(box, known)] if is_known else _pieces(candidate.subject, probe, box)
        real = next(piece for part, piece in pieces if _has_example(part))
        ours = symbolic.log({p: probe[p] for p in free})
        theirs = real.log({p: probe[p] for p in free if is_known and p not in reference.fixed})
        if not alike(ours, theirs):
            return False
    return True


def _has_example(box: Box) -> bool:
    return all(low <= d.example <= high for d, (low, high) in box.items())


def _pieces(
    subject: Subject, fixed: Mapping[int, Any], whole: Box | None = None
) -> list[tuple[Box, Trace]]:
    name = subject.method.name
    dimensions = [size.dimension for sizes in subject.sizes for size in sizes.values()]
    pending: list[Box] = [whole or {d: (d.low, d.high) for d in dimensions}]
    pieces: list[tuple[Box, Trace]] = []
    while pending:
        box = pending.pop()
        try:
            pieces.append((box, trace(subject, box, fixed, len(pieces) * _SYMBOLS_PER_TRACE)))
        except BranchOnDimensions as branch:
            pending += itertools.islice(_split(box, branch), limits.SIZE_RANGES + 1)
            if len(pending) + len(pieces) > limits.SIZE_RANGES or not _is_splittable(box, branch):
                fact = branch.fact.xreplace({s: sympy.Symbol(d.name) for s, d in _named(branch)})
                raise Refusal(
                    f"takes a path in Python that holds only if {fact}, and dynamic_shapes allows "
                    "too many other cases.",
                    "Write x.shape[0] for len(x), and torch.sym_sqrt or a tensor for math's "
                    "functions. Else narrow the Dim or derive it from another, or use torch.cond.",
                    method=name,
                    line=branch.line,
                ) from None
        except Untie:
            raise
        except Exception as error:
            # Sizes for which the code raises are sizes that eager rejects too.
            if _has_example(box) or isinstance(error, Error | GuardOnDataDependentSymNode):
                again = functools.partial(trace, subject, box, fixed, 0)
                raise _explained(subject, error, again) from error
            pending += _without_least(box)
    for _, piece in pieces:
        if (line := _unbounded(piece)) is not None:
            raise Refusal(
                "has a tensor whose size has no upper bound, so its memory cannot be planned.",
                "Give each Dim a max, and bound a size from .item() with torch._check(n <= limit).",
                method=name,
                line=line,
            )
    return pieces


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
    made += [(r, node.line) for node in walk(Body(tuple(piece.nodes))) for r in node.results]
    seen: set[Any] = set()
    for value, line in made:
        for size in set(getattr(value, "shape", ())) - seen:
            seen.add(size)
            if not isinstance(piece.ranges.upper(size), int):
                return line
    return None


def _explained(subject: Subject, error: Exception, again: Callable[[], Any]) -> Error:
    name, line = subject.method.name, line_of(error)
    if isinstance(error, BadAssignment):
        line = line_that_causes(lambda: error.name in subject.attributes.changes(), again)
    if isinstance(error, Error):
        return error.located(name, line)
    if isinstance(error, GuardOnDataDependentSymNode):
        return Refusal(
            "needs, in Python, a value that a tensor holds only at run time.",
            "Use torch.where or torch.cond for a choice, .item() in place of int() or float(), "
            "and torch._check to state what holds.",
            method=name,
            line=line,
        )
    return Refusal(
        f"fails on its example with {type(error).__name__}: {error}",
        "Pass an example= that the method accepts, and keep to operators on tensors.",
        method=name,
        line=line,
    )
