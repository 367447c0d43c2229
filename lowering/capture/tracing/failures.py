"""Telling an error that eager would raise too from one that only the tracer has.

The first kind marks a call that the file may refuse. The second must never narrow what it accepts.
"""

import functools
import math
import re
import traceback
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from multientry.lowering.capture.model.lines import is_users_module
from multientry.lowering.capture.tensors.recorder import Recorder, StaleMemory
from multientry.lowering.ir.sizes import plain
from multientry.lowering.upstream.pytrees import pytree
from multientry.lowering.upstream.symbolic import SYMBOLIC
from multientry.lowering.upstream.tracing import untraced
from multientry.state.errors import Error

_OURS = (Error, GuardOnDataDependentSymNode, StaleMemory, NameError, RecursionError, MemoryError)
# Python's own errors name the types that they met, and eager has none of these.
_STAND_INS = re.compile(r"\b(Sym(Int|Float|Bool)|Flag|UnstorableObject|Stack|VaryingText)\b")
# Fake tensors and real ones do not always pick the same one of these.
_REJECTIONS = (RuntimeError, IndexError, ValueError, AssertionError)
_LARGEST_TRIAL = 2**26


def note_if_eager_agrees(
    error: Exception, recorder: Recorder, call: Callable[..., Any], *given: Any
) -> None:
    """Repeats a call into PyTorch that failed, this time on real tensors."""

    symbols = recorder.symbols
    example = functools.cache(lambda: symbols.solver.example(symbols.facts, symbols.typical))

    def number(symbolic: Any) -> Any:
        expr = sympy.sympify(plain(symbolic))
        return plain(sympy.sympify(expr.xreplace({s: example()(s) for s in expr.free_symbols})))

    def real(leaf: Any) -> Any:
        if isinstance(leaf, slice):
            return slice(*map(real, (leaf.start, leaf.stop, leaf.step)))
        if not isinstance(leaf, Tensor):
            return number(leaf) if isinstance(leaf, SYMBOLIC) else leaf
        shape = list(map(number, leaf.shape))
        if math.prod(shape) > _LARGEST_TRIAL:
            raise MemoryError
        return torch.zeros(shape, dtype=leaf.dtype)

    if isinstance(error, _OURS):
        return
    with untraced(), torch.random.fork_rng(devices=()):
        vars(error)["eager_agrees"] = False
        try:
            args, kwargs = pytree.tree_map(real, given)
            call(*args, **kwargs)
        except Exception as own:
            vars(error)["eager_agrees"] = type(own) is type(error) or all(
                isinstance(each, _REJECTIONS) for each in (own, error)
            )


def is_eagers(error: Exception) -> bool:
    if isinstance(error, _OURS):
        return False
    if "eager_agrees" in vars(error):
        return bool(vars(error)["eager_agrees"])
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "")
    is_rejection = is_users_module(module) or module.startswith(
        ("torch.nn", "torch.optim", "torch.distributions")
    )
    # `torch._check` raises from the top of its package, as do the methods of symbolic numbers.
    is_rejection |= module == "torch" and isinstance(error, RuntimeError)
    is_rejection |= module.endswith((".stand_ins", ".stacking", ".keys", ".functionals"))
    return is_rejection and ("NoneType" in str(error) or not _STAND_INS.search(str(error)))
