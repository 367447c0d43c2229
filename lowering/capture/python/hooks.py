"""What rewritten code calls. Only the exporting thread ever runs such code."""

import enum
import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any, Protocol

import torch

from multientry.lowering.capture.model.caches import CACHED_FUNCTION, Caches
from multientry.lowering.capture.model.lines import is_users_module
from multientry.lowering.capture.python import functionals, keys, stand_ins
from multientry.lowering.capture.python.rewriting import rewritten
from multientry.lowering.capture.python.sourceless import compares_with_true, scope_without_source
from multientry.lowering.capture.python.syntax import Region
from multientry.lowering.capture.tensors.recorder import Recorder
from multientry.lowering.capture.tensors.symbols import Symbols
from multientry.lowering.upstream.symbolic import SYMBOLIC
from multientry.lowering.upstream.tracing import CALLS_USERS_CODE, DECORATORS, uncompiled
from multientry.state.errors import Refusal


class Tracer(Protocol):
    recorder: Recorder
    symbols: Symbols
    caches: Caches

    def has_flags(self) -> bool: ...

    def existed(self, item: Any) -> bool: ...

    def regions_in(self, path: str) -> frozenset[Region]: ...

    def run_region(self, run: Callable[[], tuple[str, Any]], region: Region) -> tuple[str, Any]: ...


TRACER: ContextVar[Tracer] = ContextVar("tracer")


class Hooks:
    joined = staticmethod(stand_ins.joined)
    shown = staticmethod(stand_ins.shown)
    keyed = staticmethod(keys.keyed)
    known = staticmethod(keys.known)

    def callee(self, function: Any) -> Any:
        """What to call in this function's place."""
        kind = type(function)
        if id(function) in _STAND_INS:
            return _STAND_INS[id(function)]
        if kind is FunctionType:
            return self._function(function)
        if kind in (MethodType, BuiltinMethodType) and _is_apply(function):
            return functools.partial(_apply, function)
        if kind is BuiltinMethodType:
            return keys.keyed_method(function)
        if kind is MethodType:
            return MethodType(self.callee(function.__func__), function.__self__)
        if isinstance(function, enum.EnumType):
            return lambda *args, **kwargs: function(*keys.known(args), **kwargs)
        if kind is functools.partial:
            return kind(self.callee(function.func), *function.args, **function.keywords)
        if kind is CACHED_FUNCTION:
            TRACER.get().caches.watch(function)
        call = next(
            (vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base)), 0
        )
        return (
            MethodType(self._function(call), function) if type(call) is FunctionType else function
        )

    def _function(self, function: Any) -> Any:
        if (original := uncompiled(function)) is not function:
            return self.callee(original)
        code, module = function.__code__, function.__globals__.get("__name__") or ""
        if module == DECORATORS and "func" in code.co_freevars:
            return self._decorated(function)
        if is_rewritten(code) or not (
            is_users_module(module) or module.startswith(CALLS_USERS_CODE)
        ):
            return function
        new = rewritten(code, code.co_filename, TRACER.get().regions_in(code.co_filename), self)
        scope = (
            function.__globals__ if new is not code else scope_without_source(function, self.callee)
        )
        if new is code and TRACER.get().has_flags() and compares_with_true(code):
            raise Refusal(
                f"runs {code.co_name}, which has no source file, and tests a flag with `is`.",
                "Write `if flag:`, or define the function in a file.",
            )
        copy = FunctionType(new, scope, None, function.__defaults__, function.__closure__)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    def _decorated(self, wrapper: Any) -> Any:
        """`@torch.no_grad()` and its kin rename their wrapper, which hides its source."""
        cells = zip(wrapper.__code__.co_freevars, wrapper.__closure__, strict=True)
        closure = (CellType(self.callee(c.cell_contents)) if n == "func" else c for n, c in cells)
        return FunctionType(wrapper.__code__, wrapper.__globals__, closure=tuple(closure))

    def identity(self, value: Any) -> Any:
        """The left side of `is True`."""
        return bool(value) if isinstance(value, torch.SymBool) else value

    def power(self, base: Any, exponent: Any) -> Any:
        """PyTorch checks that the base of any float power is not negative, even for a square."""
        is_whole = isinstance(exponent, int | float) and exponent % 1 == 0
        if not (isinstance(base, SYMBOLIC) and is_whole):
            return base**exponent
        with TRACER.get().symbols.checking(None):
            return base**exponent

    def region(self, run: Callable[[], tuple[str, Any]], where: tuple[Any, ...]) -> tuple[str, Any]:
        return TRACER.get().run_region(run, Region(*where))

    def counter(self, *bounds: Any) -> list[Any]:
        """The next number of a `range`, its end and its step."""
        numbers = [x.item() if isinstance(x, torch.Tensor) else x for x in bounds]
        return [0, *numbers, 1] if len(numbers) == 1 else [*numbers, 1][:3]

    def is_done(self, counter: list[Any]) -> Any:
        at, end, step = counter
        return at >= end if step > 0 else at <= end

    def take(self, counter: list[Any]) -> Any:
        at, _, step = counter
        counter[0] = at + step
        return at


HOOKS = Hooks()


def is_rewritten(code: Any) -> bool:
    return bool(code.co_consts) and code.co_consts[-1] is HOOKS


def check(condition: Any, message: Any = None) -> None:
    """`torch._check`, which keeps its message to itself unless the check fails while tracing."""
    if not isinstance(condition, torch.SymBool) or message is None:
        return torch._check(condition, message)
    with TRACER.get().symbols.checking(message):
        torch._check(condition, message)


def _next(iterator: Any, *default: Any) -> Any:
    if TRACER.get().existed(iterator):
        raise Refusal("advances an iterator that outlasts the call.", "Count with a number.")
    return next(iterator, *default)


def _is_apply(method: Any) -> bool:
    is_function = issubclass(type(method.__self__), type(torch.autograd.Function))
    return is_function and method.__name__ == "apply"


def _apply(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """No mode sees the call of an `autograd.Function`, so it would miss a buffer's graph."""

    def traced(arg: Any) -> Any:
        return arg.view_as(arg) if type(arg) is torch.Tensor else arg

    return apply(*map(traced, args) if torch.is_grad_enabled() else args, **kwargs)


def _pow(base: Any, exponent: Any) -> Any:
    if isinstance(base, SYMBOLIC) or isinstance(exponent, SYMBOLIC):
        return HOOKS.power(torch.sym_float(base), exponent)
    return math.pow(base, exponent)


def stand_in(function: Any, replacement: Callable[..., Any]) -> None:
    """Has traced code call `replacement` wherever it calls `function`."""
    _STAND_INS[id(function)] = replacement


def stand_in_for_some(function: Any, kind: type, replacement: Callable[..., Any]) -> None:
    """The same, for the calls whose first argument is of this kind."""
    usual = _STAND_INS.get(id(function), function)

    def call(*args: Any, **kwargs: Any) -> Any:
        return (replacement if args and isinstance(args[0], kind) else usual)(*args, **kwargs)

    stand_in(function, call)


_OWN: dict[Any, Any] = {torch._check: check, math.pow: _pow, next: _next}
_STAND_INS = {
    id(function): own
    for function, own in (stand_ins.STAND_INS | functionals.STAND_INS | _OWN).items()
}
