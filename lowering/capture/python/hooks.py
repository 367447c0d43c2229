"""What rewritten code calls. In any thread but the one that exports, each does what Python does."""

import builtins
import enum
import functools
import logging
import sys
from collections.abc import Callable
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType
from typing import Any, cast

import torch

from multientry.lowering.capture.model.bytecode import Rewritten, code_of, is_rewritten, names_in
from multientry.lowering.capture.model.interrupts import Restart, stop_for_ctrl_c
from multientry.lowering.capture.model.lines import is_users_module
from multientry.lowering.capture.model.stand_in import is_a, settled
from multientry.lowering.capture.python import (
    errors,
    functionals,
    identity,
    keys,
    mathematics,
    stand_ins,
    text,
)
from multientry.lowering.capture.python.numbers import RunTimeBool, expression, with_plain_bools
from multientry.lowering.capture.python.rewriting import rewritten
from multientry.lowering.capture.python.sourceless import compares_identities, scope_without_source
from multientry.lowering.capture.python.syntax import Region
from multientry.lowering.capture.python.tracer import TRACER, internal, unwatched
from multientry.lowering.upstream.tracing import CALLS_USERS_CODE, DECORATORS, uncompiled
from multientry.state.errors import Refusal

RAISES_AS_PYTHON = True
_LOGGING = ("debug", "info", "warning", "warn", "error", "exception", "critical", "log")


class Hooks(Rewritten):
    joined = staticmethod(text.joined)
    shown = staticmethod(text.shown)
    percent = staticmethod(text.percent)
    keyed = staticmethod(keys.keyed)
    known = staticmethod(keys.known)
    is_in = staticmethod(keys.is_in)
    is_not_in = staticmethod(keys.is_not_in)
    same = staticmethod(identity.same)
    different = staticmethod(identity.different)
    is_none, is_true, is_false = map(identity.Singleton, (None, True, False))
    catching = errors.Catching
    caught = staticmethod(errors.caught)
    manager = staticmethod(errors.manager)

    def __init__(self) -> None:
        # The middle operand of the chained comparison that each frame is in, by the frame's id.
        self._middles: dict[int, Any] = {}

    @unwatched
    def callee(self, function: Any) -> Any:
        """What to call in this function's place."""
        if TRACER.get(None) is None:
            return function
        stop_for_ctrl_c()
        kind = type(function)
        if id(function) in _STAND_INS:
            return _STAND_INS[id(function)]
        if kind is FunctionType:
            return self._function(function)
        if kind in (MethodType, BuiltinMethodType) and _is_apply(function):
            return functools.partial(_apply, function)
        if kind is BuiltinMethodType:
            return _builtin_method(function)
        if kind is MethodType:
            return MethodType(self.callee(function.__func__), function.__self__)
        if issubclass(kind, enum.EnumType):
            return lambda *args, **kwargs: function(*settled(args), **kwargs)
        if kind is functools.partial:
            return kind(self.callee(function.func), *function.args, **function.keywords)
        call = next((vars(b)["__call__"] for b in kind.__mro__ if "__call__" in vars(b)), None)
        if type(call) is FunctionType:
            return MethodType(self._function(call), function)
        return function

    def _function(self, function: Any) -> Any:
        if (original := uncompiled(function)) is not function:
            return self.callee(original)
        code, module = code_of(function), function.__globals__.get("__name__") or ""
        if module == DECORATORS and "func" in code.co_freevars:
            return self._decorated(function)
        if module == logging.__name__ and code.co_name in _LOGGING:
            return unwatched(text.for_a_reader(function))
        is_users, tracer = is_users_module(module), TRACER.get()
        if is_prepared(code) or not (is_users or module.startswith(CALLS_USERS_CODE)):
            return function
        if is_users:
            tracer.follow(function)
        path = code.co_filename
        regions = frozenset(region for region in tracer.knowledge.merged if region.path == path)
        new, scope = rewritten(code, path, regions, self), function.__globals__
        if new is None:
            scope = scope_without_source(function, self.callee)
            prepare_for_sourceless(code, function.__globals__, scope is not function.__globals__)
        copy = FunctionType(
            new or marked(code), scope, None, function.__defaults__, function.__closure__
        )
        copy.__kwdefaults__ = function.__kwdefaults__
        return _catching_all(copy) if new is None and code.co_exceptiontable else copy

    def _decorated(self, wrapper: Any) -> Any:
        """`@torch.no_grad()` and its kin rename their wrapper, which hides its source."""
        cells = zip(wrapper.__code__.co_freevars, wrapper.__closure__, strict=True)
        closure = (CellType(self.callee(c.cell_contents)) if n == "func" else c for n, c in cells)
        return FunctionType(wrapper.__code__, wrapper.__globals__, closure=tuple(closure))

    def expect(self, value: Any, wanted: bool, kind: str) -> Any:
        """The test of a guard, such as an `assert`. The trace goes on, and the file checks it."""
        tracer = TRACER.get(None)
        if tracer is None or not (is_a(value, torch.Tensor) or type(value) is RunTimeBool):
            return value
        value = stand_ins.STAND_INS[bool](value)
        if type(value) is not RunTimeBool or tracer.symbols.is_caught(vars(builtins)[kind]):
            return value
        return bool(internal(tracer.symbols.decide)(expression(value), bool, wanted))

    def keep_middle(self, value: Any) -> Any:
        self._middles[id(sys._getframe(1))] = value
        return value

    def middle(self) -> Any:
        return self._middles.pop(id(sys._getframe(1)))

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
# The last constant of code without source that the tracer has looked at.
_SOURCELESS = object()


def is_prepared(code: CodeType) -> bool:
    return is_rewritten(code) or (bool(code.co_consts) and code.co_consts[-1] is _SOURCELESS)


def marked(code: CodeType) -> CodeType:
    inner = (marked(each) if type(each) is CodeType else each for each in code.co_consts)
    return code.replace(co_consts=(*inner, _SOURCELESS))


def prepare_for_sourceless(code: CodeType, scope: dict[str, Any], has_hooks: bool) -> None:
    knowledge = TRACER.get().knowledge
    if not has_hooks and not {"type", "id"}.isdisjoint(names_in(code).globals):
        errors.refuse(
            Refusal(
                f"runs {code.co_name}, which has no source file, and calls type() or id().",
                "Define the function in a file.",
            )
        )
    if not knowledge.is_plain and compares_identities(code, scope):
        knowledge.is_plain, knowledge.are_bools_pinned = True, True
        knowledge.merged.clear()
        raise Restart(f"{code.co_name} has no source and uses `is`, so no paths are merged")


def _catching_all(function: Any) -> Any:
    """For code without source that has a `try` or a `with`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with errors.Catching():
            return function(*args, **kwargs)

    return call


def _builtin_method(method: Any) -> Any:
    owner = method.__self__
    if type(owner) is str:
        return text.str_method(method)
    if is_a(owner, torch.Tensor) or (method.__module__ or "").startswith("torch"):
        return functools.partial(_of_pytorch, method)
    holder = TRACER.get().attributes.natives.get(id(owner))
    if holder and not holder.container.is_readable() and owner not in (sys.stdout, sys.stderr):
        errors.refuse(
            Refusal(
                f"uses {holder.prefix[:-1]}, a {type(owner).__name__} that export cannot see into.",
                "Keep its data in tensors, numbers and Python's containers, or use it outside.",
            )
        )
    return keys.keyed_method(method)


def _of_pytorch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch checks the types of the arguments before any mode sees the call."""
    try:
        return function(*args, **kwargs)
    except TypeError as error:
        if cast(Any, error.__traceback__).tb_next or not errors.names_stand_in(error):
            raise
    args, kwargs = with_plain_bools(args, kwargs)
    return function(*args, **kwargs)


def _is_apply(method: Any) -> bool:
    is_function = issubclass(type(method.__self__), type(torch.autograd.Function))
    return is_function and method.__name__ == "apply"


def _apply(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """No mode sees the call of an `autograd.Function`, so it would miss a buffer's graph."""

    def traced(arg: Any) -> Any:
        return arg.view_as(arg) if type(arg) is torch.Tensor else arg

    return apply(*map(traced, args) if torch.is_grad_enabled() else args, **kwargs)


def stand_in(function: Any, replacement: Callable[..., Any]) -> None:
    """Has traced code call `replacement` wherever it calls `function`."""
    _STAND_INS[id(function)] = replacement


def stand_in_for_some(function: Any, kind: type, replacement: Callable[..., Any]) -> None:
    """The same, for the calls whose first argument is of this kind."""
    usual = _STAND_INS.get(id(function), function)

    def call(*args: Any, **kwargs: Any) -> Any:
        return (replacement if args and is_a(args[0], kind) else usual)(*args, **kwargs)

    stand_in(function, call)


_STAND_INS = {
    id(function): own
    for function, own in (
        stand_ins.STAND_INS | mathematics.STAND_INS | functionals.STAND_INS
    ).items()
}
