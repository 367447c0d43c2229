"""The operations of `Op.SCALAR`, under the names of ExecuTorch's scalar operators.

sympy takes a float for a real number, and would reorder sums and fold `v == v`. So each operation
on a float is a node. None of them raises: the checks that Python makes are nodes of their own.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

# Each defines an int that is 1 if the comparison holds, and else 0.
COMPARISONS = ("lt", "le", "eq")


def _divide(left: float, right: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.float64(left) / right)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "truediv": _divide,
    "neg": operator.neg,
    "floordiv": operator.floordiv,
    "sym_float": float,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "lt": lambda left, right: int(left < right),
    "le": lambda left, right: int(left <= right),
    "eq": lambda left, right: int(left == right),
    "sym_ite": lambda condition, if_true, if_false: if_true if condition else if_false,
}
