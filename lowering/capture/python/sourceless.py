"""Tracing a function that has no source, as one typed at a prompt or made by `exec`.

It cannot be rewritten, but it can look up the globals and the builtins that it calls through us.
"""

import builtins
import functools
import itertools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from multientry.lowering.capture.model.containers import instructions


class _Globals(dict[str, Any]):
    def __init__(self, function: FunctionType, callee: Callable[[Any], Any]) -> None:
        scope = function.__globals__
        super().__init__({name: scope[name] for name in scope if name.startswith("__")})
        self._function, self._callee = function, callee

    def __missing__(self, name: str) -> Any:
        own = self._function.__globals__
        value = own[name] if name in own else vars(builtins)[name]
        return self._callee(value) if name in _only_called(self._function.__code__) else value


def scope_without_source(function: FunctionType, callee: Callable[[Any], Any]) -> dict[str, Any]:
    """Python writes a global straight into the dict, so a function that does keeps its own."""
    return _Globals(function, callee) if _only_called(function.__code__) else function.__globals__


@functools.lru_cache(maxsize=1024)
def _only_called(code: CodeType) -> set[str]:
    steps = [step for step in instructions(code) if step.opname.endswith("_GLOBAL")]
    if any(step.opname != "LOAD_GLOBAL" or step.argval == "globals" for step in steps):
        return set()
    # The low bit of the argument says that a call follows.
    others = {step.argval for step in steps if not (step.arg or 0) & 1}
    return {step.argval for step in steps} - others


def compares_with_true(code: CodeType) -> bool:
    pairs = itertools.pairwise(instructions(code))
    return any(isinstance(one.argval, bool) and other.opname == "IS_OP" for one, other in pairs)
