"""A number that follows from the signal's length, with its formula.

It is no subclass of `int`, so no code can read it unseen. PyTorch takes it for one of its own
symbolic numbers, and hands it to the recorder with the call that it is an argument of.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import z3

from multientry.recipes.streams.proof.formulas import COMPARISONS, OPERATIONS, Formula, numeral
from multientry.recipes.streams.proof.paths import Path


class Number:
    """`value` is the plain number, at the length of the run that made it."""

    def __init__(self, value: Any, formula: Formula, path: Path) -> None:
        self.value = value
        self.formula = formula
        self.path = path

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def pinned(self) -> Any:
        self.path.pin(self.formula)
        return self.value

    def __bool__(self) -> bool:
        return self.path.decide(self.formula != 0, bool(self.value))

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __round__(self, digits: int | None = None) -> Any:
        return self if isinstance(self.value, int) else round(self.pinned(), digits)

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, form: str) -> str:
        return format(self.value, form)

    def __deepcopy__(self, _memo: Any) -> "Number":
        return self


class _Whole(Number, torch.SymInt):
    def __index__(self) -> int:
        return self.pinned()


class _Fractional(Number, torch.SymFloat):  # type: ignore[misc]
    pass


def number(value: Any, formula: Formula, path: Path) -> Any:
    if isinstance(value, bool):
        return path.decide(formula != 0, value)
    formula = z3.simplify(formula)
    if z3.is_int_value(formula) or z3.is_rational_value(formula):
        return value
    return (_Whole if isinstance(value, int) else _Fractional)(value, formula, path)


def formula_of(item: Any) -> Formula:
    return item.formula if isinstance(item, Number) else numeral(item)


def value_of(item: Any) -> Any:
    return item.value if isinstance(item, Number) else item


def _method(name: str, function: Callable[..., Any], is_reflected: bool = False) -> Any:
    def method(self: Number, *others: Any) -> Any:
        others = tuple(x.item() if isinstance(x, np.generic) else x for x in others)
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)
        if name not in OPERATIONS:
            return function(*(x.pinned() if isinstance(x, Number) else x for x in operands))
        value = function(*map(value_of, operands))
        return number(value, OPERATIONS[name](*map(formula_of, operands)), self.path)

    return method


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
):
    _function = getattr(operator, f"__{_name}__")
    setattr(Number, f"__{_name}__", _method(_name, _function))
    setattr(Number, f"__r{_name}__", _method(_name, _function, is_reflected=True))
for _name in (*COMPARISONS, "neg", "pos", "abs"):
    setattr(Number, f"__{_name}__", _method(_name, getattr(operator, _name)))
for _name in ("floor", "ceil", "trunc"):
    setattr(Number, f"__{_name}__", _method(_name, getattr(math, _name)))
