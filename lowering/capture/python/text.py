"""Text that is made from a value known only at run time.

Most of it is for a log or an error, so it is made only if the code looks at it. Then each value
in it gets a path of its own, and one that may have too many is refused.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from multientry.lowering.capture.model.lines import current_line
from multientry.lowering.capture.model.stand_in import StandIn, is_a, settled
from multientry.lowering.capture.python.errors import refuse
from multientry.lowering.capture.python.tracer import TRACER
from multientry.state.errors import Refusal

RAISES_AS_PYTHON = True
_BLANKS: ContextVar[list[bool] | None] = ContextVar("blanks", default=None)
_IMMUTABLE = (str, int, float, type(None), StandIn)


class NeedsText(Refusal):
    """`symbols` are the numbers that would have to be known."""

    symbols: frozenset[Any] = frozenset()


@contextmanager
def with_blanks() -> Iterator[list[bool]]:
    """Inside, a run-time value shows as a blank. The list gets an item for each."""
    blanks: list[Any] = []
    token = _BLANKS.set(blanks)
    try:
        yield blanks
    finally:
        _BLANKS.reset(token)


def leaves_blank() -> bool:
    """Asked by a stand-in that is being shown."""
    if (blanks := _BLANKS.get()) is not None:
        blanks.append(True)
    return blanks is not None or TRACER.get(None) is None


def _needs_text(symbols: Any) -> NeedsText:
    error = NeedsText(
        "depends on text that is made from a value known only at run time.",
        "Compute with the value itself. Only an int or a bool with few values can go into a name.",
        line=current_line(),
    )
    error.symbols = frozenset(symbols)
    return error


def refuse_text(symbols: Any = ()) -> NoReturn:
    raise refuse(_needs_text(symbols))


def blank(symbols: Any = ()) -> str:
    """For code that was not rewritten. Its text does no harm if the path ends in an error."""
    TRACER.get().symbols.paths.refuse_unless_failing(_needs_text(symbols))
    return "?"


class RunTimeText(StandIn):
    """`draft` is the text with blanks in it."""

    def __init__(self, draft: str, make: Callable[[], str]) -> None:
        self._draft, self._make = draft, make

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return str

    def settled(self) -> str:
        return self._draft if leaves_blank() else self._make()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(str, name):
            raise AttributeError(f"'str' object has no attribute {name!r}")
        return lambda *args, **kwargs: getattr(self.settled(), name)(*settled(args), **kwargs)

    def __add__(self, other: Any) -> Any:
        return made_by(operator.add, self, other)

    def __radd__(self, other: Any) -> Any:
        return made_by(operator.add, other, self)

    def __deepcopy__(self, _memo: Any = None) -> "RunTimeText":
        return self

    __copy__ = __deepcopy__


def _on_settled(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*settled(args))


for _function in (str, repr, format, hash, len, iter, bool, int, float):
    setattr(RunTimeText, f"__{_function.__name__}__", _on_settled(_function))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "getitem", "contains", "mul", "mod"):
    setattr(RunTimeText, f"__{_name}__", _on_settled(getattr(operator, _name)))


def made_by(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The text that a call makes, or a stand-in for it if it shows a run-time value."""

    def call() -> Any:
        return function(*map(_plain_text, args), **kwargs)

    def make() -> str:
        if not all(map(_is_immutable, (*args, *kwargs.values()))):
            refuse_text()
        try:
            return function(*settled(args), **{name: settled(x) for name, x in kwargs.items()})
        except GuardOnDataDependentSymNode as error:
            refuse_text(error.cond.free_symbols)

    with with_blanks() as blanks:
        draft = call()
    if not blanks:
        return draft
    return draft if leaves_blank() else RunTimeText(draft, make)


def _plain_text(arg: Any) -> Any:
    if type(arg) in (list, tuple) and RunTimeText in map(type, arg):
        return type(arg)(map(_plain_text, arg))
    return arg.settled() if type(arg) is RunTimeText else arg


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else is_a(value, _IMMUTABLE)


def joined(*parts: Any) -> Any:
    """The parts of an f-string."""
    return made_by("".join, parts) if RunTimeText in map(type, parts) else "".join(parts)


def shown(value: Any, conversion: int = -1, spec: Any = "") -> Any:
    """One field of an f-string."""
    convert = {ord("s"): str, ord("r"): repr, ord("a"): ascii}.get(conversion, lambda same: same)
    return made_by(lambda value, spec: format(convert(value), spec), value, spec)


def percent(left: Any, right: Any) -> Any:
    return made_by(operator.mod, left, right) if type(left) is str else left % right


def str_method(method: Any) -> Callable[..., Any]:
    """What to call in place of a method of a plain string."""
    if method.__name__ == "join":
        return lambda parts: made_by(method, tuple(parts))
    if method.__name__ == "format":
        return lambda *args, **kwargs: made_by(method, *args, **kwargs)
    return lambda *args, **kwargs: method(*settled(args), **kwargs)


def for_a_reader(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that only shows its arguments to a person, such as a logger's."""

    def show(*args: Any, **kwargs: Any) -> Any:
        with with_blanks():
            return function(*map(_plain_text, args), **kwargs)

    return show
