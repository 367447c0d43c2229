"""The table of operators that have a rule of their own. Each module in this folder adds to it.

A rule takes the recorder and every argument of the operator, in the order of its schema. The
PyTorch operators that it calls are traced in turn. It may return NotImplemented.

An operator without a rule runs on ExecuTorch's kernel, or else goes through PyTorch's
decomposition. So a rule, or its module, says why neither of those will do.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from multientry.lowering.upstream.operators import OpOverload

Rule = Callable[..., Any]
RULES: dict[OpOverload, Rule] = {}
# The operators of other libraries go by name, so that none of those has to be installed.
BY_NAME: dict[str, Rule] = {}


def rule(*ops: OpOverload) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
