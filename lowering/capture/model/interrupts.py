"""Stopping a trace from inside the user's code, even if that code catches every exception."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_RAISED: ContextVar[list["Interrupt"] | None] = ContextVar("interrupts", default=None)


class Interrupt(BaseException):
    """The trace has to start again with what it has just learnt."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if (raised := _RAISED.get()) is not None:
            raised.append(self)


@contextmanager
def interruptible() -> Iterator[None]:
    """Raises the first interrupt inside again at the end, as a bare `except:` may have taken it."""
    raised: list[Interrupt] = []
    token = _RAISED.set(raised)
    try:
        yield
    finally:
        _RAISED.reset(token)
        if raised:
            raise raised[0]
