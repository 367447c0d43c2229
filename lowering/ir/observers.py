"""Letting tools see a method's IR after each stage."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from urllib.parse import quote

from multientry.lowering.ir.graph import Function
from multientry.lowering.ir.printer import function_text
from multientry.state.errors import Error

# If this environment variable names a folder, every graph is printed to a file there.
DUMP = "MULTIENTRY_DUMP"

Observer = Callable[[str, Function], Function | None]
_OBSERVERS: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())
# The stages in the order in which they first ran, so that a method's dumps sort in that order.
_STAGE_NUMBERS: dict[str, int] = {}


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Calls `observer(stage, function)` after each stage of the exports inside.

    If the observer returns a function, the export goes on with that one.
    """
    token = _OBSERVERS.set((*_OBSERVERS.get(), observer))
    try:
        yield
    finally:
        _OBSERVERS.reset(token)


def observed(stage: str, function: Function) -> Function:
    number = _STAGE_NUMBERS.setdefault(stage, len(_STAGE_NUMBERS))
    name = f"{quote(function.name, safe='')}.{number:02}.{stage}"
    dump_text(name, lambda: function_text(function))
    for observer in _OBSERVERS.get():
        function = observer(stage, function) or function
    return function


def dump_text(name: str, text: Callable[[], str]) -> None:
    if not (folder := os.environ.get(DUMP)):
        return
    path = Path(folder, f"{name}.txt")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text(), encoding="utf-8")
    except OSError as error:
        raise Error(
            f"Cannot write {path}: {error.strerror}.", f"Set {DUMP} to another folder, or unset it."
        ) from error
