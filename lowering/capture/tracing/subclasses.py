"""Subclasses of Tensor. The trace runs one's `__torch_function__`, and has only plain results."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from multientry.lowering.upstream.tracing import FakeTensor, has_own_dispatch, has_torch_function
from multientry.state.errors import Refusal

_INERT = {"__module__", "__doc__", "__dict__", "__weakref__", "__qualname__", "__new__", "__init__"}
_INERT |= {"__firstlineno__", "__static_attributes__", "__repr__", "__annotations__"}


def overriding(types: Collection[type]) -> type | None:
    """The first of these types with a `__torch_function__` of its own."""
    return next((kind for kind in types if _has_own_function(kind)), None)


def check_subclass(kind: type, mentioned: Collection[str], is_argument: bool = False) -> None:
    """Refuses a type that changes what its tensors compute, in a way that the trace would drop."""
    if kind in (Tensor, FakeTensor, torch.nn.Parameter):
        return
    if has_own_dispatch(kind):
        raise refusal(kind, "has its own __torch_dispatch__")
    if is_argument and _has_own_function(kind):
        raise refusal(kind, "has its own __torch_function__, though a file is passed plain tensors")
    if has_torch_function(kind) and not _has_own_function(kind):
        bases = kind.__mro__[: kind.__mro__.index(Tensor)]
        if any(vars(base).keys() - _INERT or base.__name__ in mentioned for base in bases):
            raise refusal(kind, "passes its type on to results")


def refusal(kind: type, cause: str) -> Refusal:
    return Refusal(
        f"uses a {kind.__name__}, a subclass of Tensor that {cause}.",
        "Use a plain tensor, and write what the subclass does as a function or a module.",
    )


def _has_own_function(kind: Any) -> bool:
    if kind is FakeTensor or not has_torch_function(kind):
        return False
    own = getattr(kind.__torch_function__, "__func__", None)
    return own is not Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
