"""Whether eager would raise an error that a call into PyTorch raised in the trace.

The call is made again on real tensors. Fake ones do not always raise the same kind of error, so the
user's code gets the real one.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import sympy
import torch
from torch import Tensor

from multientry.lowering.capture.python.errors import OURS, OnlyInTrace
from multientry.lowering.capture.tensors.symbols import REJECTIONS, CallRefused, Symbols
from multientry.lowering.ir.sizes import plain, shape_of
from multientry.lowering.upstream.pytrees import pytree
from multientry.lowering.upstream.symbolic import SYMBOLIC
from multientry.lowering.upstream.tracing import untraced
from multientry.state import limits

RAISES_AS_PYTHON = True
_LARGEST_TRIAL = 2**26
_FAILURES = (*REJECTIONS, TypeError, LookupError, AttributeError, ArithmeticError)
_Fill = Callable[[list[int], torch.dtype], Tensor]


def raise_as_eager(error: Exception, symbols: Symbols, call: Any, *given: Any) -> NoReturn:
    """`given` are the arguments and the keywords. Any other error becomes `OnlyInTrace`."""
    # PyTorch also raises to leave a function early, as `checkpoint` does.
    if isinstance(error, (*OURS, RecursionError)) or not isinstance(error, _FAILURES):
        raise error
    for tensor in filter(torch.is_tensor, pytree.tree_leaves(given)):
        if refusal := limits.tensor_refusal([s for s in shape_of(tensor.shape) if type(s) is int]):
            raise refusal
    example = functools.cache(lambda: symbols.solver.example(symbols.facts, symbols.typical))
    trial = functools.partial(_real_error, example, call, given)
    with untraced(), torch.random.fork_rng(devices=()):
        own = trial(_zeros)
        if symbols.has_failed_check:
            own = own or trial(_out_of_range)
        elif own is not None and trial(_harmless) is None:
            own = None
    if own is not None and (type(own) is type(error) or _are_rejections(own, error)):
        raise own.with_traceback(None) from None
    if symbols.has_failed_check:
        raise CallRefused(str(error))
    raise only_in_trace(error, given) from error


def only_in_trace(error: Exception, given: Any) -> Exception:
    numbers = (plain(leaf) for leaf in pytree.tree_leaves(given) if isinstance(leaf, SYMBOLIC))
    used = {symbol for each in numbers for symbol in getattr(each, "free_symbols", ())}
    return error if isinstance(error, OURS) else OnlyInTrace(error, used)


def _are_rejections(*errors: Exception) -> bool:
    return all(isinstance(error, REJECTIONS) for error in errors)


def _real_error(example: Callable[[], Any], call: Any, given: Any, fill: _Fill) -> Exception | None:
    def number(symbolic: Any) -> Any:
        expr = sympy.sympify(plain(symbolic))
        return plain(sympy.sympify(expr.xreplace({s: example()(s) for s in expr.free_symbols})))

    def real(leaf: Any) -> Any:
        if isinstance(leaf, slice):
            return slice(*map(real, (leaf.start, leaf.stop, leaf.step)))
        if isinstance(leaf, torch.Size):
            return torch.Size(map(real, leaf))
        if not isinstance(leaf, Tensor):
            return number(leaf) if isinstance(leaf, SYMBOLIC) else leaf
        shape = list(map(number, leaf.shape))
        if math.prod(shape) > _LARGEST_TRIAL:
            raise MemoryError
        return fill(shape, leaf.dtype)

    try:
        args, kwargs = pytree.tree_map(real, given)
    except Exception:  # There are no real arguments to be had, so eager has shown nothing.
        return None
    try:
        call(*args, **kwargs)
    except Exception as error:
        return error
    return None


def _zeros(shape: list[int], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype)


def _harmless(shape: list[int], dtype: torch.dtype) -> Tensor:
    """Data for the operators that reject zeros, such as an inverse or an integer division."""
    if dtype.is_floating_point and len(shape) > 1:
        return torch.eye(*shape[-2:], dtype=dtype).expand(shape).clone()
    return torch.ones(shape, dtype=dtype)


def _out_of_range(shape: list[int], dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.full(shape, math.nan, dtype=dtype)
    return torch.full(shape, 2**20).to(dtype)
