"""A copy of a model in whose code `int`, `float`, `len` and `range` keep a number's formula.

The copy's functions are twins of the model's, with globals of their own. Nothing that another
thread could see is replaced. Code that this misses makes a plain number, which the path records.
"""

import inspect
import math
import types
from typing import Any

import torch
from torch import nn

from multientry.recipes.common import working_copy
from multientry.recipes.streams.proof.numbers import Number, number


def followable_copy(model: nn.Module) -> nn.Module:
    model = working_copy(model)
    for module in model.modules():
        for name in {name for kind in type(module).__mro__ for name in vars(kind)}:
            method = inspect.getattr_static(module, name)
            is_static = isinstance(method, staticmethod)
            function = method.__func__ if is_static else method
            if _is_models(function) and name not in vars(module):
                twin = _twin(function)
                vars(module)[name] = twin if is_static else types.MethodType(twin, module)
        vars(module).update({k: _twin(v) for k, v in vars(module).items() if _is_models(v)})
    return model


def _is_models(item: Any) -> bool:
    if not isinstance(item, types.FunctionType):
        return False
    return not item.__globals__.get("__name__", "").startswith("torch.nn.")


def _twin(function: Any) -> Any:
    """A decorator's wrapper holds the model's function in a cell, which gets a twin too."""

    def twin_cell(cell: types.CellType) -> types.CellType:
        wrapped = getattr(function, "__wrapped__", None)
        if _is_models(wrapped) and cell == types.CellType(wrapped):
            return types.CellType(_twin(wrapped))
        return cell

    closure = tuple(map(twin_cell, function.__closure__ or ()))
    scope = _Globals(function.__globals__)
    twin = types.FunctionType(function.__code__, scope, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin


class _Globals(dict[str, Any]):
    """Each function that the code names is a twin in turn."""

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            return _BUILTINS[name]
        found = super().__getitem__(name)
        return _twin(found) if _is_models(found) else found


class _Conversion(type):
    """Stands for `int` or `float`, also as the second argument of `isinstance`."""

    def __instancecheck__(cls, item: Any) -> bool:
        return isinstance(item, cls.__bases__[0])

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        kind = cls.__bases__[0]
        item = args[0] if len(args) == 1 and not kwargs else None
        if isinstance(item, torch.Tensor):
            item = item.item()
        if not isinstance(item, Number):
            return kind(*args, **kwargs)
        whole: Any = item
        return (
            math.trunc(whole) if kind is int else number(float(item.value), item.formula, item.path)
        )


def _len(item: Any) -> Any:
    return item.shape[0] if isinstance(item, torch.Tensor) and item.dim() else len(item)


def _range(*args: Any) -> Any:
    if not any(isinstance(each, Number) for each in args):
        return range(*args)
    start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    items = []
    while (start < stop) if step > 0 else (start > stop):
        items.append(start)
        start = start + step
    return items


_BUILTINS = {
    "int": _Conversion("int", (int,), {}),
    "float": _Conversion("float", (float,), {}),
    "len": _len,
    "range": _range,
}
