"""What builtins do in traced code, where a number may be known only at run time."""

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import MultiStepLR

from multientry.lowering.capture.python.structure import Lost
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
    if isinstance(value, Lost):
        value.refuse()
    return next((x for kind, x in _EXAMPLES.items() if isinstance(value, kind)), value)


def _number(value: Any) -> Any:
    value = value.item() if isinstance(value, Tensor) else value
    return torch.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else value


def _converter(builtin: Any, symbolic: Callable[[Any], Any]) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        args = tuple(map(_number, args))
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


def _rates_by_milestones(scheduler: MultiStepLR) -> list[Any]:
    """PyTorch looks the count of steps up in a dict, which would need its value."""
    milestones = scheduler.milestones.items()
    reached = (count for step, count in milestones if scheduler.last_epoch == step)
    factor = scheduler.gamma ** next(reached, 0)
    return [group["lr"] * factor for group in scheduler.optimizer.param_groups]


STAND_INS: dict[Any, Callable[..., Any]] = {
    len: _length,
    int: _converter(int, torch.sym_int),
    float: _converter(float, torch.sym_float),
    max: _extreme(max, torch.sym_max, operator.gt),
    min: _extreme(min, torch.sym_min, operator.lt),
    divmod: _divmod,
    MultiStepLR.get_lr: _rates_by_milestones,
    isinstance: lambda value, kinds: isinstance(value, kinds) or isinstance(_example(value), kinds),
    type: _type,
    **{builtin: _text(builtin) for builtin in (str, repr, format)},
    **{getattr(math, name): _converter(getattr(math, name), f) for name, f in symbolic_math()},
    torch.compiler.is_compiling: _is_compiling,
    torch.compiler.is_exporting: lambda: True,
    torch.compile: lambda model=None, **_options: model if model is not None else lambda f: f,
}
