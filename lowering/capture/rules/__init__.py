"""The table of operators that have a rule of their own.

A rule takes the recorder and every argument of the operator, in the order of its schema. The
PyTorch operators that it calls are traced in turn. It may return NotImplemented.
"""

from collections.abc import Callable
from typing import Any

from multientry.lowering.upstream.operators import OpOverload

Rule = Callable[..., Any]
RULES: dict[OpOverload, Rule] = {}


def rule(*ops: OpOverload) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register
