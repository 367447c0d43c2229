"""Finding the user's line."""

import contextlib
import functools
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

_LIBRARIES = {"torch", "sympy", "mpmath", "attr", "numpy", "z3", *sys.stdlib_module_names}
_OURS = ("multientry.lowering", "multientry.state")


def current_line() -> str:
    return _format(*current_place())


def current_place() -> tuple[str, int]:
    """The path and the line number."""
    return _innermost(traceback.walk_stack(sys._getframe(1)))


def line_of(error: BaseException) -> str:
    return _format(*_innermost(reversed(list(traceback.walk_tb(error.__traceback__)))))


def line_that_causes(has_happened: Callable[[], bool], run: Callable[[], object]) -> str:
    """Runs code again a line at a time, to find an assignment. Python has no hook for one."""
    lines = [""]

    def watch(frame: FrameType, event: str, _arg: object) -> Any:
        if not _is_users(frame):
            return None
        if has_happened():
            raise _Found
        if event == "line":
            lines.append(_format(frame.f_code.co_filename, frame.f_lineno))
        elif event == "return" and frame.f_back:
            lines.append(_format(*_innermost(traceback.walk_stack(frame.f_back))))
        return watch

    earlier = sys.gettrace()
    sys.settrace(watch)
    try:
        with contextlib.suppress(_Found, Exception):
            run()
    finally:
        sys.settrace(earlier)
    return lines[-1]


class _Found(BaseException):
    pass


def is_users_module(name: str | None) -> bool:
    return not name or (name.partition(".")[0] not in _LIBRARIES and not name.startswith(_OURS))


def _is_users(frame: FrameType) -> bool:
    return is_users_module(frame.f_globals.get("__name__"))


def _innermost(frames: Iterable[tuple[FrameType, int]]) -> tuple[str, int]:
    for frame, number in frames:
        if frame.f_globals.get("__name__") == "multientry.lowering.capture.model.declarations":
            break
        if _is_users(frame):
            return frame.f_code.co_filename, number
    return "", 0


@functools.lru_cache(maxsize=4096)
def _format(path: str, number: int) -> str:
    if not path:
        return ""
    # The line ends up in the file, which should not give away the folders of its maker.
    source = linecache.getline(path, number).strip()
    return f"{os.path.basename(path)}:{number}" + (f": {source}" if source else "")
