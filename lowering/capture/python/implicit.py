"""The user's functions that Python or a library calls, such as properties, `__init__` and hooks.

No hook of the rewritten code sees such a call. So for the length of an export the function gets a
detour for its code, which runs the rewritten copy in the exporting thread, and the original in any
other. A profile function notices any of the user's code that still runs as it was written.
"""

import concurrent.futures
import functools
import gc
import inspect
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import date, datetime
from types import CodeType, FrameType, FunctionType
from typing import Any

from multientry.lowering.capture.model.bytecode import Detour, code_of
from multientry.lowering.capture.model.interrupts import Outdated, Restart
from multientry.lowering.capture.model.lines import is_users_frame, line_text
from multientry.lowering.capture.model.stand_in import settled
from multientry.lowering.capture.python.errors import refuse
from multientry.lowering.capture.python.hooks import HOOKS, is_prepared, prepare_for_sourceless
from multientry.lowering.capture.python.stand_ins import CLOCKS
from multientry.lowering.capture.python.syntax import definition_of
from multientry.lowering.capture.python.tracer import TRACER, Watcher
from multientry.state.errors import Refusal

RAISES_AS_PYTHON = True
_LOCK = threading.Lock()
# How many exports need each function's detour.
_USERS: Counter[Any] = Counter()
# Python takes nothing but its own types from these.
_CONVERSIONS = {f"__{name}__" for name in "bool index int float hash str repr format".split()}  # noqa: SIM905
_THREADS = (threading.Thread.start, concurrent.futures.ThreadPoolExecutor.submit)
_THREAD_CODE = {id(function.__code__) for function in _THREADS}
# These give another answer in each call.
_UNREPEATABLE = {*CLOCKS, time.localtime, time.gmtime, time.strftime, datetime.now, date.today}
_UNREPEATABLE |= {datetime.utcnow, datetime.today, input}
_OWNERS = (type(time), type)


@contextmanager
def detoured(functions: Iterable[Any]) -> Iterator[None]:
    done = []
    try:
        with _LOCK:
            for function in functions:
                if not _USERS[function]:
                    function.__code__ = _detour(function)
                _USERS[function] += 1
                done.append(function)
        yield
    finally:
        with _LOCK:
            for function in done:
                _USERS[function] -= 1
                if not _USERS[function]:
                    function.__code__ = code_of(function)
                    del _USERS[function]


def _detour(function: Any) -> CodeType:
    code = function.__code__
    count = code.co_argcount + code.co_kwonlyargcount
    flags = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    names = code.co_varnames[: count + flags.bit_count()]
    shape = (code.co_posonlyargcount, code.co_argcount, count, flags)
    new = _template(names, shape, code.co_freevars)

    def enter(*args: Any, **kwargs: Any) -> Any:
        if TRACER.get(None) is not None and isinstance(sys.getprofile(), Watcher):
            result = HOOKS.callee(function)(*args, **kwargs)
            return settled(result) if code.co_name in _CONVERSIONS else result
        original = FunctionType(code, function.__globals__, None, None, function.__closure__)
        return original(*args, **kwargs)

    constants = (enter if constant is ... else constant for constant in new.co_consts)
    return new.replace(
        co_consts=(*constants, Detour(code)),
        co_name=code.co_name,
        co_qualname=code.co_qualname,
        co_filename=code.co_filename,
        co_firstlineno=code.co_firstlineno,
    )


@functools.lru_cache(maxsize=1024)
def _template(names: tuple[str, ...], shape: tuple[int, ...], cells: tuple[str, ...]) -> CodeType:
    """Code with these parameters and cells, which passes its arguments on to the constant `...`."""
    only, positional, count, flags = shape
    rest = iter(names[count:])
    star = [f"*{next(rest)}"] if flags & inspect.CO_VARARGS else []
    stars = [f"**{name}" for name in rest]
    keywords = names[positional:count]
    parameters = [*names[:only], *["/"] * bool(only), *names[only:positional]]
    parameters += [*(star or ["*"] * bool(keywords)), *keywords, *stars]
    passed = [*names[:positional], *star, *(f"{name}={name}" for name in keywords), *stars]
    source = (
        f"def outer({', '.join(cells)}):\n"
        f" def inner({', '.join(parameters)}): "
        f"return (...).__call__({', '.join(passed)}) if True else [{', '.join(cells)}]"
    )
    outer = next(x for x in compile(source, "", "exec").co_consts if type(x) is CodeType)
    return next(x for x in outer.co_consts if type(x) is CodeType)


class ImplicitCalls(Watcher):
    """The profile function of one trace."""

    def __init__(self) -> None:
        self._harmless: dict[int, CodeType] = {}
        self._aside: FrameType | None = None
        # While PyTorch may call back: what to enter for the user's code, and the frame that did.
        self._callback: Callable[[], AbstractContextManager[Any]] | None = None
        self._entered: list[tuple[FrameType, ExitStack, Any]] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        earlier: Any = sys.getprofile()
        sys.setprofile(self)
        try:
            yield
        finally:
            sys.setprofile(earlier if callable(earlier) else None)
            if earlier is not None and not callable(earlier):
                earlier.enable()  # cProfile is no function.

    @contextmanager
    def calling_back(self, context: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
        """Inside, PyTorch may call the user's code, which then runs in this context."""
        earlier, self._callback = self._callback, context
        try:
            with self.installed():
                yield
        finally:
            self._callback = earlier

    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        if self._aside is not None:
            if event == "return" and frame is self._aside:
                self._aside = None
        elif event == "call":
            if self._callback is not None and is_users_frame(frame):
                stack = ExitStack()
                stack.enter_context(self._callback())
                self._entered.append((frame, stack, self._callback))
                self._callback = None
            if id(frame.f_code) not in self._harmless:
                self._look_at(frame)
        elif event == "c_call":
            if arg is os.urandom or (
                type(arg.__self__) in _OWNERS and arg in _UNREPEATABLE and is_users_frame(frame)
            ):
                _refuse_unrepeatable(arg)
        elif event == "return" and self._entered and self._entered[-1][0] is frame:
            _, stack, self._callback = self._entered.pop()
            stack.close()

    def _look_at(self, frame: FrameType) -> None:
        code = frame.f_code
        # Neither an import nor a callback of the garbage collector is a part of the call.
        is_collecting = any(getattr(each, "__code__", None) is code for each in gc.callbacks)
        if is_collecting or frame.f_globals.get("__name__") == "importlib._bootstrap":
            self._aside = frame
            return
        if id(code) in _THREAD_CODE:
            caller = frame.f_back
            if caller is not None and (is_users_frame(caller) or code.co_name == "submit"):
                refuse(Refusal("runs code in another thread.", "Call that code directly."))
            return
        is_detour = bool(code.co_consts) and type(code.co_consts[-1]) is Detour
        if is_users_frame(frame) and not is_detour and not is_prepared(code):
            _prepare(code, frame.f_globals)
        self._harmless[id(code)] = code


def _prepare(code: CodeType, scope: dict[str, Any]) -> None:
    """Starts the trace again with a detour, or else treats the code as one without source."""
    tracer, line = TRACER.get(), line_text(code.co_filename, code.co_firstlineno)
    known = tracer.knowledge.implicit
    functions = [function for function in tracer.attributes.followed if function.__code__ is code]
    is_repeated = any(code_of(function) == code for function in known.values())
    if not functions and not is_repeated and definition_of(code) is not None:
        functions = [each for each in gc.get_referrers(code) if type(each) is FunctionType]
    # A comprehension has no parameters that a detour could name.
    if not functions or not all(map(str.isidentifier, code.co_varnames[: code.co_argcount])):
        prepare_for_sourceless(code, scope, has_hooks=False)
        return
    known.update((id(function), function) for function in functions)
    raise Restart(f"Python calls {code.co_qualname}, so it is rewritten", line, Outdated.METHOD)


def _refuse_unrepeatable(function: Any) -> None:
    refuse(
        Refusal(
            f"calls {function.__qualname__}(), which gives another answer in each call.",
            "Pass its result in as an argument.",
        )
    )
