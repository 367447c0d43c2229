"""Python's and PyTorch's arithmetic in z3. A bool is 0 or 1, and a float is a real number."""

import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import z3

from multientry.recipes.streams.runtime.clocks import Clock

Formula = Any
LENGTH = z3.Int("length")
# The index along a tensor's first time axis, and along its second.
INDICES = z3.Ints("first_index second_index")
# Masks close a place with infinity or with the least float, which no bias opens again.
_HUGE = 10**30
INFINITY = z3.RealVal(_HUGE)


def numeral(value: Any) -> Formula:
    if isinstance(value, int):
        return z3.IntVal(int(value))
    if isinstance(value, complex) or value != value:
        return z3.FreshReal()
    return z3.RealVal(Fraction(max(-_HUGE, min(value, _HUGE))))


def frames_of(clock: Clock) -> Formula:
    jumps = [size * ((LENGTH + offset) / clock.period) for offset, size in clock.jumps]
    steady = z3.Sum(jumps) + clock.base
    return z3.simplify(z3.If(z3.And(steady > 0, clock.start <= LENGTH), steady, 0))


def at_length(formula: Formula, length: int) -> Formula:
    return z3.simplify(z3.substitute(formula, (LENGTH, z3.IntVal(length))))


def unknowns(formula: Formula) -> set[str]:
    """The names of its variables, and of its functions that z3 knows nothing about."""
    names, seen, pending = set(), set(), [formula]
    while pending:
        term = pending.pop()
        if term.get_id() not in seen:
            seen.add(term.get_id())
            pending += term.children()
            if term.decl().kind() == z3.Z3_OP_UNINTERPRETED:
                names.add(term.decl().name())
    return names


def follows_from_length(formula: Formula) -> bool:
    return unknowns(formula) <= {str(LENGTH)}


def some_function(*arguments: Formula) -> Formula:
    """A value of which only this is known: equal arguments give equal values."""
    return z3.FreshFunction(*(each.sort() for each in arguments), z3.RealSort())(*arguments)


def real(a: Formula) -> Formula:
    return z3.ToReal(a) if a.is_int() else a


def flag(condition: Formula) -> Formula:
    return z3.If(condition, 1, 0)


def _floor(a: Formula) -> Formula:
    return a if a.is_int() else z3.ToInt(a)


def _ceil(a: Formula) -> Formula:
    return -_floor(-a)


def _floor_divide(a: Formula, b: Formula) -> Formula:
    if a.is_int() and b.is_int():
        return z3.If(b > 0, a / b, (-a) / (-b))
    return _floor(real(a) / real(b))


def _add(a: Formula, b: Formula) -> Formula:
    if (a.is_int() and b.is_int()) or follows_from_length(a + b):
        return a + b
    return z3.If(z3.Or(real(a) <= -INFINITY, real(b) <= -INFINITY), -INFINITY, a + b)


def _comparison(compare: Callable[..., Any]) -> Callable[..., Formula]:
    return lambda a, b: flag(compare(a, b))


COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
# By the names that both Python's special methods and PyTorch's functions have.
OPERATIONS: dict[str, Callable[..., Formula]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, -b),
    "mul": lambda a, b: a * b,
    **dict.fromkeys(("truediv", "div"), lambda a, b: real(a) / real(b)),
    **dict.fromkeys(("floordiv", "floor_divide"), _floor_divide),
    **dict.fromkeys(("mod", "remainder"), lambda a, b: a - b * _floor_divide(a, b)),
    "neg": operator.neg,
    "pos": lambda a: a,
    "abs": lambda a: z3.If(a < 0, -a, a),
    "floor": _floor,
    "ceil": _ceil,
    "trunc": lambda a: z3.If(a < 0, _ceil(a), _floor(a)),
    "minimum": lambda a, b: z3.If(a < b, a, b),
    "maximum": lambda a, b: z3.If(a > b, a, b),
    "where": lambda mask, a, b: z3.If(mask != 0, a, b),
    "masked_fill": lambda a, mask, b: z3.If(mask != 0, b, a),
    **{name: _comparison(compare) for name, compare in COMPARISONS.items()},
}
LOGIC: dict[str, Callable[..., Formula]] = {
    "and": lambda a, b: flag(z3.And(a != 0, b != 0)),
    "or": lambda a, b: flag(z3.Or(a != 0, b != 0)),
    "xor": lambda a, b: flag(z3.Xor(a != 0, b != 0)),
    **dict.fromkeys(("not", "invert"), lambda a: flag(a == 0)),  # type: ignore[misc, arg-type]
}
