"""Letting tools see a method's IR after each stage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from multientry.lowering.ir.graph import Function

Observer = Callable[[str, Function], None]
_OBSERVERS: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Calls `observer(stage, function)` after each stage of the exports inside."""
    token = _OBSERVERS.set((*_OBSERVERS.get(), observer))
    try:
        yield
    finally:
        _OBSERVERS.reset(token)


def observed(stage: str, function: Function) -> Function:
    for observer in _OBSERVERS.get():
        observer(stage, function)
    return function
