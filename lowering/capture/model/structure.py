"""Python values taken apart into a skeleton, its numbers and its tensors, and put together again.

Two values with one skeleton differ only in what a file can hold at run time.
"""

import copy
import enum
import inspect
import types
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NoReturn

import torch
from attrs import Factory, field, frozen
from torch import Tensor, nn

from multientry.lowering.capture.model import containers
from multientry.lowering.capture.model.containers import ABSENT
from multientry.state import limits
from multientry.state.errors import Refusal

Kind = Literal["bool", "int", "float"]
_KINDS: dict[Kind, Any] = {
    "bool": bool | torch.SymBool,
    "int": int | torch.SymInt,
    "float": float | torch.SymFloat,
}
DTYPES = {"bool": torch.bool, "int": torch.int64, "float": torch.float64}
_PLAIN = (str, bytes, frozenset, range, torch.dtype, torch.device)
_NAMED = (enum.Enum, type)


class Wrapper(types.SimpleNamespace):
    """An object of ours around one `value`, which goes by the object's name."""

    value: Any


class UnstorableObject:
    """Takes the place of an object that a file cannot keep. That matters only if it is used."""

    def __init__(self, name: str, kind: type) -> None:
        self._cause = f"reads {name}, a {kind.__name__} that an earlier call made."

    def refuse(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise Refusal(self._cause, "Keep tensors, numbers and strings, in any container.")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()

    __bool__ = __call__ = __eq__ = __getitem__ = __iter__ = __len__ = __str__ = refuse
    __hash__ = object.__hash__


@frozen
class ConstantLeaf:
    """An object that stands for itself."""

    key: Any
    value: Any = field(eq=False)


@frozen
class NumberLeaf:
    kind: Kind


@frozen
class TensorLeaf:
    dtype: torch.dtype
    rank: int


@frozen
class Repeat:
    """A second name for the tensor or container that was met in this place of the order."""

    number: int


@frozen
class Group:
    """A container or an object, with the keys and the items of each of its `containers_of`."""

    kind: type
    maxlen: int | None
    parts: tuple[tuple[tuple[ConstantLeaf, Any], ...], ...]
    example: Any = field(eq=False)


@frozen(eq=False)
class Pieces:
    """The skeleton of each of several values, and their leaves by dotted name.

    `repeats` gives the first name of each tensor that has another. `lengths` are those of the
    containers that set themselves no limit, and `containers` has the id of each that can change.
    """

    skeleton: list[Any] = Factory(list)
    numbers: list[tuple[str, Any]] = Factory(list)
    tensors: list[tuple[str, Tensor]] = Factory(list)
    kept: list[tuple[str, Any]] = Factory(list)
    repeats: dict[str, str] = Factory(dict)
    lengths: dict[str, int] = Factory(dict)
    containers: set[int] = Factory(set)


def kind_of(value: Any) -> Kind | None:
    kinds = (kind for kind, classes in _KINDS.items() if isinstance(value, classes))
    return None if isinstance(value, enum.Enum) else next(kinds, None)


def constant_leaf(value: Any) -> ConstantLeaf:
    """Equal for equal immutable values, and else only for one object."""
    if isinstance(value, tuple):
        return ConstantLeaf(tuple(map(constant_leaf, value)), value)
    if isinstance(value, float):
        return ConstantLeaf((float, value.hex()), value)
    is_equatable = isinstance(value, (int, *_PLAIN)) or inspect.ismethod(value)
    return ConstantLeaf((type(value), value if is_equatable else id(value)), value)


def take_apart(
    roots: Iterable[tuple[str, Any]],
    keep: Callable[[str, Any], ConstantLeaf | None],
    tensor_names: Mapping[int, str] | None = None,
) -> Pieces:
    """`keep` says which values stand for themselves.

    With `tensor_names`, which name the tensors that are keys, the skeleton also shows which of its
    tensors are one object.
    """
    pieces = Pieces()
    met: dict[int, tuple[int, str]] = {}

    def visit(name: str, value: Any, depth: int) -> Any:
        is_tensor = isinstance(value, Tensor)
        if id(value) in met:
            pieces.repeats.update({name: met[id(value)][1]} if is_tensor else {})
            return Repeat(met[id(value)][0])
        if is_tensor and tensor_names is not None:
            met[id(value)] = (len(met), name)
        if found := keep(name, value) or (_is_constant(value) and constant_leaf(value)):
            pieces.kept.append((name, found.value))
            return found
        if kind := kind_of(value):
            pieces.numbers.append((name, value))
            return NumberLeaf(kind)
        if is_tensor:
            pieces.tensors.append((name, value))
            return TensorLeaf(value.dtype, value.dim())
        parts = [] if isinstance(value, nn.Module) else containers.containers_of(value)
        if not parts or depth > limits.NESTING or any(map(containers.is_opaque, parts)):
            lost = (
                value
                if isinstance(value, UnstorableObject)
                else UnstorableObject(name, type(value))
            )
            return ConstantLeaf(UnstorableObject, lost)
        if not isinstance(value, tuple):
            met[id(value)] = (len(met), name)
            pieces.containers.add(id(value))
        maxlen = value.maxlen if isinstance(value, deque) else None
        if isinstance(value, tuple | list | deque | dict | set) and maxlen is None:
            pieces.lengths[name] = len(value)
        return Group(type(value), maxlen, tuple(items(name, value, p, depth) for p in parts), value)

    def items(name: str, value: Any, part: Any, depth: int) -> tuple[tuple[ConstantLeaf, Any], ...]:
        entries = containers.entries(part)
        # The order in which an object got its attributes means nothing.
        keys = entries if part is value else sorted(entries)
        names = {key: f"{name}.{(tensor_names or {}).get(id(key), key)}" for key in keys}
        names = dict.fromkeys(keys, name) if isinstance(value, Wrapper) else names
        return tuple((constant_leaf(k), visit(names[k], entries[k], depth + 1)) for k in keys)

    pieces.skeleton.extend(visit(name, value, 0) for name, value in roots)
    return pieces


def put_together(
    skeleton: Iterable[Any],
    numbers: Iterable[Any],
    tensors: Iterable[Tensor],
    revive: Callable[[Any], Any] | None = None,
) -> list[Any]:
    """New values with these leaves. Pass `revive`, which gives what each kept value stands for, if
    `take_apart` had `tensor_names`."""
    numbers, tensors = iter(numbers), iter(tensors)
    met: list[Any] = []

    def build(node: Any) -> Any:
        match node:
            case Repeat(number):
                return met[number]
            case NumberLeaf():
                return next(numbers)
            case TensorLeaf() | ConstantLeaf():
                value = node.value if isinstance(node, ConstantLeaf) else next(tensors)
                value = revive(value) if revive else value
                met.extend([value] if revive and isinstance(value, Tensor) else [])
                return value
        if issubclass(node.kind, tuple):
            return getattr(node.kind, "_make", node.kind)([build(x) for _, x in node.parts[0]])
        met.append(new := copy.copy(node.example))
        for container, part in zip(containers.containers_of(new), node.parts, strict=True):
            containers.refill(container, {key.value: build(item) for key, item in part})
        return new

    return list(map(build, skeleton))


def _is_constant(value: Any) -> bool:
    if value is None or value is ABSENT or type(value) in _PLAIN or isinstance(value, _NAMED):
        return True
    return inspect.isroutine(value) and not getattr(value, "__closure__", None)
