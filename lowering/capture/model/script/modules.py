"""Scripted and traced modules as plain ones, for as long as the model is borrowed.

A module stays the same object, so every name for it sees the change. It gets a class with Python
methods, and attributes in place of those that it keeps in C++. Outside a trace those methods run
the TorchScript itself, so that the check of an export also checks the translation.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from attrs import frozen
from torch import nn

from multientry.lowering.capture.model.script.translation import translated
from multientry.lowering.upstream import torchscript
from multientry.lowering.upstream.torchscript import ScriptMethod, ScriptObject
from multientry.state.errors import Error, Refusal

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_OF_CONTAINERS = ("__len__", "__iter__", "__getitem__", "__contains__")
_REMEDY = "Pass the Python module that it was compiled from."


@frozen(eq=False)
class _Lent:
    """`names` are the attributes that the `compiled` module holds, apart from its children."""

    module: nn.Module
    compiled: Any
    names: tuple[str, ...]


_LENT: dict[int, _Lent] = {}
_METHODS: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()


def is_script_module(item: Any) -> bool:
    return issubclass(type(item), torch.jit.ScriptModule)


@contextlib.contextmanager
def as_python(module: Any) -> Iterator[None]:
    """Inside, this TorchScript module and its children are plain modules."""
    compiled, kind, own = torchscript.compiled_of(module), type(module), vars(module)
    held = torchscript.attributes_of(compiled)
    attributes = _python_attributes(module, held)
    plain = type(torchscript.class_name(compiled), (nn.Module,), _members(module, attributes))
    names = tuple(name for name in held if name not in attributes["_modules"])
    with contextlib.ExitStack() as stack:
        for child in attributes["_modules"].values():
            if is_script_module(child):
                stack.enter_context(as_python(child))
        stack.callback(_become, module, kind, own)
        stack.callback(_LENT.pop, id(module), None)
        _LENT[id(module)] = _Lent(module, compiled, names)
        _become(module, plain, attributes)
        yield


def python_callable(compiled: Any) -> Callable[..., Any]:
    """What a trace calls in place of a `ScriptFunction` or a `ScriptMethod`."""
    if not isinstance(compiled, ScriptMethod):
        return _function(compiled)
    for lent in _LENT.values():
        if hash(lent.compiled) == hash(compiled.owner):
            return getattr(lent.module, compiled.name)
    raise Refusal(
        f"calls {compiled.name} of a TorchScript module that it holds by that method alone.",
        "Keep the module itself in an attribute, and call the method on it.",
    )


def entry_point(method: Any, model: nn.Module) -> MethodType:
    """A Python method with the parameters of a `ScriptMethod` of one of the model's modules."""
    for module in filter(is_script_module, model.modules()):
        if hash(torchscript.compiled_of(module)) == hash(method.owner):
            return MethodType(_methods(module)[method.name], module)
    raise Error(
        f"{method.name} is a method of a TorchScript module that is no part of the model.",
        "Pass that module to Builder, or make it a child of the model.",
    )


@functools.lru_cache(maxsize=256)
def _function(compiled: Any) -> Any:
    return translated(compiled, compiled.name)


def _become(module: nn.Module, kind: type, attributes: dict[str, Any]) -> None:
    object.__setattr__(module, "__class__", kind)
    object.__setattr__(module, "__dict__", attributes)


def _python_attributes(module: Any, held: dict[str, Any]) -> dict[str, Any]:
    wrapper = torchscript.wrapper_of(module)
    found = vars(nn.Module()) | vars(wrapper) | vars(module)
    found |= {name: dict(vars(wrapper)[name].items()) for name in _REGISTRIES}
    for name in _HOOKS:
        hooks = found[name].items()
        if any(isinstance(hook, torch.jit.ScriptFunction) for _, hook in hooks):
            found[name] = {
                key: _function(hook) if isinstance(hook, torch.jit.ScriptFunction) else hook
                for key, hook in hooks
            }
    for name, value in held.items():
        if not any(name in found[registry] for registry in _REGISTRIES):
            if isinstance(value, ScriptObject):
                raise Error(f"A TorchScript module holds {name}, an object in C++.", _REMEDY)
            found[name] = value
    return {
        name: value
        for name, value in found.items()
        if name not in torchscript.WRAPPERS_OWN and not isinstance(value, ScriptMethod)
    }


def _members(module: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    # A subclass of `ScriptModule` may also have methods in Python.
    for kind in reversed(type(module).__mro__):
        if not kind.__module__.startswith("torch."):
            functions = vars(kind).items()
            members |= {k: v for k, v in functions if isinstance(v, FunctionType | property)}
    members |= {name: attributes[name].__func__ for name in _OF_CONTAINERS if name in attributes}
    return members | _methods(module) | {"__module__": "torchscript"}


def _methods(module: Any) -> dict[str, Any]:
    compiled, known = torchscript.compiled_of(module), _METHODS.setdefault(module, {})
    for name, method in torchscript.methods_of(compiled).items():
        if name not in known:
            title = f"{torchscript.class_name(compiled)}.{name}"
            known[name] = translated(method, title, _runner_of(name))
    return known


def _runner_of(name: str) -> Callable[..., Any]:
    def run(module: nn.Module, *args: Any) -> Any:
        """The compiled modules hold the Python attributes for the length of the call."""
        parts = [_LENT[id(each)] for each in module.modules()]
        places = [(part, key) for part in parts for key in part.names]
        with contextlib.ExitStack() as stack:
            for part, key in places:
                stack.callback(part.compiled.setattr, key, part.compiled.getattr(key))
                part.compiled.setattr(key, getattr(part.module, key))
            # A fused kernel would hide its operators from the modes that a check runs in.
            with torch.jit.optimized_execution(False):
                result = torchscript.methods_of(parts[0].compiled)[name](*args)
            for part, key in places:
                _take_back(part.module, key, part.compiled.getattr(key))
        return result

    return run


def _take_back(module: nn.Module, name: str, value: Any) -> None:
    holder = next((vars(module)[r] for r in _REGISTRIES if name in vars(module)[r]), vars(module))
    if isinstance(value, list) and isinstance(holder[name], list):
        holder[name][:] = value
    elif isinstance(value, dict) and isinstance(holder[name], dict):
        holder[name].clear()
        holder[name].update(value)
    else:
        holder[name] = value
