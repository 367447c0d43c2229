"""The places where Python keeps values, each read and refilled as a dict is."""

import dis
import enum
import inspect
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
from attrs import define, frozen
from torch import Tensor, nn

from multientry.lowering.upstream.tracing import without_function_modes

ABSENT = object()
REGISTRIES = ("_parameters", "_buffers", "_modules")
_GENERATORS = random.Random | np.random.RandomState | np.random.BitGenerator
# These are behind the functions of `random` and of `numpy.random`.
DEFAULT_GENERATORS = {"random": random._inst, "numpy.random": np.random.mtrand._rand}
_INSTALLED = {"site-packages", "dist-packages"}


@frozen(eq=False)
class Variable:
    """One global of a module."""

    scope: dict[str, Any]
    name: str


class _Training(enum.Enum):
    """A bool would become a number that the file stores, and autograd has to know this one."""

    FROZEN = False
    TRAINED = True


@define(eq=False)
class Gradient:
    """What autograd keeps on a parameter. `tensor` is `original`, or a copy that took its place."""

    original: Tensor
    tensor: Tensor


@frozen(eq=False)
class _Slots:
    owner: object
    members: dict[str, types.MemberDescriptorType]


def containers_of(item: Any) -> list[Any]:
    """Where an object keeps its data. Of PyTorch's objects, only modules and optimisers show it."""
    if isinstance(item, nn.Module):
        return [*(vars(item)[registry] for registry in REGISTRIES), vars(item)]
    if isinstance(item, dict | list | tuple | deque | set | types.CellType | np.ndarray | Variable):
        return [item]
    if isinstance(item, np.random.Generator):
        return [item.bit_generator]
    if isinstance(item, _GENERATORS) and not isinstance(item, random.SystemRandom):
        return [item]
    if isinstance(item, type):
        return [item] if is_users(item) else []
    is_open = isinstance(item, types.SimpleNamespace)
    is_open |= _module_name(type(item)).startswith("torch.optim")
    if _is_foreign(type(item)) and not is_open:
        return []
    members = {
        name: member
        for kind in type(item).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType) and not name.endswith("__")
    }
    slots = [_Slots(item, members)] if members else []
    return [vars(item), *slots] if hasattr(item, "__dict__") else slots


def is_users(code: Any) -> bool:
    """Whether a function, class or module is from no installed library, whose caches may change."""
    path = getattr(sys.modules.get(_module_name(code)), "__file__", None) or ""
    return _INSTALLED.isdisjoint(PurePath(path).parts) and not _is_foreign(code)


def variables_of(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The cells and globals that a function names, also as `module.name`."""
    yield from zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    steps = list(instructions(function.__code__))
    attributes = dict.fromkeys(step.argval for step in steps if step.opcode in dis.hasname)
    for name in dict.fromkeys(step.argval for step in steps if step.opname.endswith("_GLOBAL")):
        yield name, Variable(function.__globals__, name)
        module = function.__globals__.get(name)
        if inspect.ismodule(module) and is_users(module):
            yield from ((f"{name}.{key}", Variable(vars(module), key)) for key in attributes)


def is_opaque(container: Any) -> bool:
    """Whether its contents are bytes to us, which a trace can compare and cannot compute with."""
    return isinstance(container, np.ndarray | _GENERATORS)


def is_single(container: Any) -> bool:
    return isinstance(container, types.CellType | Variable | np.ndarray | set | _GENERATORS)


def entries(container: Any) -> dict[Any, Any]:
    match container:
        case dict():
            return dict(container)
        case Gradient(_, tensor):
            with without_function_modes():
                return {"grad": tensor.grad, "requires_grad": _Training(tensor.requires_grad)}
        case Variable(scope, name):
            return {name: scope[name]} if name in scope else {}
        case _Slots(owner, members):
            return {name: getattr(owner, name) for name in members if hasattr(owner, name)}
        case type():
            # Python adds names of its own to a class as it is used.
            items = vars(container).items()
            return {k: v for k, v in items if k == "__call__" or not k.endswith("__")}
        case types.CellType():
            return {} if container == types.CellType() else {0: container.cell_contents}
        case np.ndarray():
            return {0: container.tobytes()}
        case set():
            return {0: frozenset(container)}
    if isinstance(container, _GENERATORS):
        return {0: pickle.dumps(container.__getstate__())}
    return dict(enumerate(container))


def put(container: Any, key: Any, value: Any) -> None:
    match container:
        case Variable(scope, name):
            scope[name] = value
        case Gradient(_, tensor):
            with without_function_modes():
                setattr(tensor, key, value.value if isinstance(value, _Training) else value)
        case _Slots(owner, members):
            members[key].__set__(owner, value)
        case type():
            setattr(container, key, value)
        case types.CellType():
            container.cell_contents = value
        case np.ndarray():
            container[...] = np.frombuffer(value, container.dtype).reshape(container.shape)
        case set():
            container.clear()
            container.update(value)
        case _ if isinstance(container, _GENERATORS):
            container.__setstate__(pickle.loads(value))  # type: ignore[union-attr]
        case _:
            container[key] = value


def refill(container: Any, before: dict[Any, Any]) -> None:
    if isinstance(container, list | deque):
        container.clear()
        return container.extend(before.values())
    now = entries(container)
    for key in now.keys() - before.keys():
        match container:
            case Variable(scope, name):
                del scope[name]
            case _Slots(owner, members):
                members[key].__delete__(owner)
            case type():
                delattr(container, key)
            case types.CellType():
                del container.cell_contents
            case _:
                del container[key]
    for key, value in before.items():
        if now.get(key, ABSENT) is not value:
            put(container, key, value)
    if isinstance(container, dict) and list(map(id, container)) != list(map(id, before)):
        container.clear()  # The order of a dict's keys is part of what it holds.
        container.update(before)


def update(container: Any, changes: dict[Any, Any]) -> None:
    """A key whose new value is `ABSENT` is deleted."""
    changed = entries(container) | changes
    refill(container, {key: value for key, value in changed.items() if value is not ABSENT})


def _is_foreign(code: Any) -> bool:
    library = _module_name(code).partition(".")[0]
    return library in sys.stdlib_module_names or library in ("torch", "multientry")


def _module_name(code: Any) -> str:
    return str(code.__name__ if inspect.ismodule(code) else code.__module__)


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from instructions(inner)
