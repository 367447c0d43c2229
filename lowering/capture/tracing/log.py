"""The calls that traced code makes, for telling whether two traces took one path."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import sympy
from attrs import frozen

from multientry.lowering.ir.sizes import plain
from multientry.lowering.upstream.pytrees import pytree
from multientry.lowering.upstream.symbolic import SYMBOLIC, original_expression


@frozen(eq=False)
class Branch:
    """The log of one side of a `cond`. Given a real bool, PyTorch runs only the side it picks."""

    condition: Any
    side: bool
    log: list[Any]


def logged_numbers(log: list[Any], symbols: dict[Any, Any]) -> list[Any]:
    """The log with only its lines and Python values, and with `symbols` put in."""

    def number(leaf: Any) -> Any:
        if isinstance(leaf, slice):
            return [number(bound) for bound in (leaf.start, leaf.stop, leaf.step)]
        if isinstance(leaf, (*SYMBOLIC, sympy.Basic)):
            expr = leaf if isinstance(leaf, sympy.Basic) else original_expression(leaf)
            expr = sympy.sympify(expr).xreplace(symbols)
            leaf = ... if getattr(expr, "free_symbols", None) else plain(expr)
        return leaf if isinstance(leaf, int | float) or type(leaf) is str else ...

    def calls(entries: list[Any]) -> Iterator[Any]:
        for entry in entries:
            if not isinstance(entry, Branch):
                yield entry
            elif number(entry.condition) in (..., entry.side):
                yield from calls(entry.log)

    return [[line, *map(number, pytree.tree_leaves(call))] for line, *call in calls(log)]


def first_missing(calls: Iterable[Any], others: Iterable[Any]) -> str | None:
    """The line of the first call that is like none of the others."""
    by_line: dict[str, dict[str, Any]] = defaultdict(dict)
    for other in others:
        by_line[other[0]][repr(other)] = other
    missing = (c for c in calls if not any(alike(c, other) for other in by_line[c[0]].values()))
    return next((call[0] for call in missing), None)


def alike(left: Any, right: Any) -> bool:
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(alike, left, right))
    if isinstance(left, float) and isinstance(right, int | float):
        return math.isclose(left, right) or (math.isnan(left) and math.isnan(right))
    return left is ... or right is ... or left == right
