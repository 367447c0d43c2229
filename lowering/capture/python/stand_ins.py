"""What builtins do in traced code, where a number may be known only at run time."""

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from multientry.lowering.capture.model.structure import UnstorableObject
from multientry.lowering.upstream.symbolic import SYMBOLIC, symbolic_math
from multientry.lowering.upstream.tracing import FakeTensor
from multientry.state.errors import Refusal

_EXAMPLES = {torch.SymBool: False, torch.SymInt: 0, torch.SymFloat: 0.0}


class VaryingText(str):
    """Text made from a value that varies. It can be printed, but nothing may depend on it."""

    def _refuse(self, *_args: Any) -> Any:
        raise Refusal(
            "depends on text made from a value that varies.", "Use the value itself, not its text."
        )

    __eq__ = __ne__ = __lt__ = __gt__ = __le__ = __ge__ = __hash__ = _refuse
    __len__ = __iter__ = __getitem__ = __contains__ = __int__ = __float__ = _refuse

    def __add__(self, other: str) -> str:
        return joined(self, other)

    def __radd__(self, other: str) -> str:
        return joined(other, self)


def joined(*parts: str) -> str:
    text = "".join(parts)
    return VaryingText(text) if VaryingText in map(type, parts) else text


def shown(value: Any, conversion: int = -1, spec: str = "") -> str:
    """One field of an f-string."""
    if _varies(value):
        return VaryingText(str.__str__(value) if isinstance(value, str) else repr(value))
    convert = {ord("s"): str, ord("r"): repr, ord("a"): ascii}.get(conversion, lambda same: same)
    return format(convert(value), spec)


def _varies(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_varies, value))
    return isinstance(value, (*SYMBOLIC, FakeTensor, VaryingText))


def _example(value: Any) -> Any:
    """A value of the type that eager would see in this one's place."""
    if isinstance(value, UnstorableObject):
        value.refuse()
    return next((x for kind, x in _EXAMPLES.items() if isinstance(value, kind)), value)


def _number(value: Any) -> Any:
    value = value.item() if isinstance(value, Tensor) else value
    return torch.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else value


def _converter(builtin: Any, symbolic: Callable[[Any], Any]) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        args = tuple(map(_number, args))
        if builtin is math.log and len(args) == 2 and _varies(args):
            return convert(args[0]) / convert(args[1])
        is_symbolic = len(args) == 1 and isinstance(args[0], SYMBOLIC)
        return symbolic(*args) if is_symbolic else builtin(*args, **kwargs)

    return convert


def _extreme(builtin: Any, of_ints: Any, is_better: Any) -> Callable[..., Any]:
    def better(best: Any, other: Any) -> Any:
        if not isinstance(best, Tensor) and not isinstance(other, Tensor):
            is_symbolic = isinstance(best, SYMBOLIC) or isinstance(other, SYMBOLIC)
            return of_ints(best, other) if is_symbolic else builtin(best, other)
        wins = is_better(other, best)
        return torch.where(wins, other, best) if wins.numel() == 1 else builtin(best, other)

    def extreme(*args: Any, **kwargs: Any) -> Any:
        items = list(args[0]) if len(args) == 1 else args
        if kwargs or not items or not any(_varies(x) or torch.is_tensor(x) for x in items):
            return builtin(items, **kwargs)
        return functools.reduce(better, items)

    return extreme


def _length(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, Tensor) and sized.dim() else len(sized)


def _type(*args: Any, **kwargs: Any) -> Any:
    if len(args) != 1:
        return type(*args, **kwargs)
    return Tensor if isinstance(args[0], FakeTensor) else type(_example(args[0]))


def _text(builtin: Any) -> Callable[..., str]:
    return lambda *args, **kwargs: shown(args[0]) if _varies(args) else builtin(*args, **kwargs)


def _divmod(left: Any, right: Any) -> Any:
    return (left // right, left % right) if _varies((left, right)) else divmod(left, right)


def _is_compiling() -> bool:
    """An optimiser that is being compiled works out its step size in float32, unlike eager."""
    return not sys._getframe(1).f_globals.get("__name__", "").startswith("torch.optim")


def _on_tensors(builtin: Any, function: Any) -> Callable[..., Any]:
    """A function of `math` that PyTorch has no symbolic form of."""

    def compute(*args: Any) -> Any:
        if not _varies(args := tuple(map(_number, args))):
            return builtin(*args)
        numbers = [torch.full((), number, dtype=torch.float64) for number in args]
        result = function(*numbers)
        if result.is_floating_point() and torch.stack(numbers).isfinite().all() > result.isfinite():
            raise ValueError(f"math.{builtin.__name__} got a number outside its domain")
        return result.item()

    return compute


_MATH = {
    **{name: getattr(torch, name) for name in ("isnan", "isinf", "isfinite", "log10", "log1p")},
    **{name: getattr(torch, name) for name in ("expm1", "erf", "erfc", "lgamma", "copysign")},
    **{name: getattr(torch, name) for name in ("asinh", "acosh", "atanh", "atan2")},
    "fabs": torch.abs,
    "hypot": lambda *sides: functools.reduce(torch.hypot, sides).abs(),
}
STAND_INS: dict[Any, Callable[..., Any]] = {
    len: _length,
    int: _converter(int, torch.sym_int),
    float: _converter(float, torch.sym_float),
    max: _extreme(max, torch.sym_max, operator.gt),
    min: _extreme(min, torch.sym_min, operator.lt),
    divmod: _divmod,
    isinstance: lambda value, kinds: isinstance(value, kinds) or isinstance(_example(value), kinds),
    type: _type,
    **{builtin: _text(builtin) for builtin in (str, repr, format)},
    **{getattr(math, name): _converter(getattr(math, name), f) for name, f in symbolic_math()},
    **{getattr(math, name): _on_tensors(getattr(math, name), f) for name, f in _MATH.items()},
    torch.compiler.is_compiling: _is_compiling,
    torch.compiler.is_exporting: lambda: True,
    torch.compile: lambda model=None, **_options: model if model is not None else lambda f: f,
}
