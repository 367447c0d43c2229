"""Everything that a method can reach and assign, by dotted name, and how to put it back."""

import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from attrs import frozen
from torch import nn

from multientry.lowering.declarations import Declarations, MethodDeclaration
from multientry.state.errors import Error

ABSENT = object()
_REGISTRIES = ("_parameters", "_buffers", "_modules")
# Recurrent layers keep a private list of their own parameters, and refresh it as they run.
_CACHES = ("_flat_weights", "_flat_weight_refs")


@frozen(eq=False)
class _Holder:
    """A container, and what it held when it was found. `keys` limits which entries count."""

    prefix: str
    container: Any
    before: dict[Any, Any]
    keys: tuple[str, ...] | None = None

    def name(self, key: Any) -> str:
        return self.prefix[:-1] if _is_single(self.container) else f"{self.prefix}{key}"

    def changed(self) -> dict[Any, Any]:
        now = _entries(self.container, self.keys)
        return {
            key: now.get(key, ABSENT)
            for key in self.before | now
            if not _same(self.before.get(key, ABSENT), now.get(key, ABSENT))
        }


class Attributes:
    """The model's attributes at one moment, and the variables that its methods close over."""

    def __init__(self, model: nn.Module, functions: Iterable[Any] = ()) -> None:
        self.model, self._functions = model, tuple(functions)
        self.tensors: dict[str, torch.Tensor] = {}
        self._places: dict[str, tuple[Any, Any]] = {}
        self._holders: list[_Holder] = []
        self._seen: set[int] = set()
        self._walk("", model)
        for function in self._functions:
            self._walk_function(function)

    def matching(self, pattern: str) -> list[str]:
        """The tensors that a dotted name or a glob selects. A module's name selects all of its."""
        names = select(pattern, self.tensors)
        if not names:
            known = ", ".join(list(self.tensors)[:12]) or "none"
            raise Error(
                f"The pattern {pattern!r} matches no tensor. "
                f"Use a dotted name or a glob over the model's tensors, which include: {known}."
            )
        return names

    def current(self, name: str) -> Any:
        container, key = self._places[name]
        return _entries(container, (key,)).get(key, ABSENT)

    def assign(self, name: str, tensor: torch.Tensor) -> None:
        container, key = self._places[name]
        if isinstance(container, types.CellType):
            container.cell_contents = tensor
        else:
            container[key] = tensor

    def with_copies_of(self, names: Iterable[str]) -> "Attributes":
        """The attributes after each of these tensors is replaced by a copy of its own."""
        for name in names:
            self.assign(name, self.tensors[name].detach().clone())
        return Attributes(self.model, self._functions)

    def changes(self) -> dict[str, Any]:
        """What each name that was assigned, added or deleted holds now."""
        return {
            holder.name(key): value
            for holder in self._holders
            for key, value in holder.changed().items()
            if key not in _CACHES
        }

    def restore(self) -> None:
        for holder in self._holders:
            if holder.changed():
                _refill(holder)

    def _walk(self, prefix: str, root: Any) -> None:
        queue = deque([(prefix, root)])
        while queue:
            prefix, item = queue.popleft()
            if id(item) in self._seen:
                continue
            self._seen.add(id(item))
            for container in _containers(item):
                queue.extend(self._hold(prefix, container))

    def _hold(
        self, prefix: str, container: Any, keys: tuple[str, ...] | None = None
    ) -> Iterator[tuple[str, Any]]:
        holder = _Holder(prefix, container, _entries(container, keys), keys)
        self._holders.append(holder)
        for key, value in holder.before.items():
            name = holder.name(key)
            if isinstance(value, torch.Tensor):
                if name not in self.tensors:
                    self.tensors[name] = value
                    self._places[name] = (container, key)
            elif key not in _REGISTRIES + _CACHES:
                yield f"{name}.", value

    def _walk_function(self, function: Any) -> None:
        self._walk("self.", getattr(function, "__self__", None))
        code = getattr(function, "__code__", None)
        if code is None:
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._walk(f"{name}.", cell)
        for prefix, value in list(self._hold("", function.__globals__, code.co_names)):
            self._walk(prefix, value)


def select(pattern: str, names: Iterable[str]) -> list[str]:
    return [
        name
        for name in names
        if name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    ]


@contextmanager
def borrowed(declarations: Declarations) -> Iterator[Attributes]:
    """The user's model with the declared buffers on it. Every assignment is undone at the end."""
    model = declarations.model
    entries = declarations.entry_points
    functions = [entry.function for entry in entries if isinstance(entry, MethodDeclaration)]
    untouched = Attributes(model, functions)
    try:
        for buffer in declarations.buffers:
            # A name that nn.Module uses, such as `type` or `training`, cannot be registered.
            vars(model)[buffer.name] = buffer.initial.clone()
        yield Attributes(model, functions)
    finally:
        untouched.restore()


def _containers(item: Any) -> list[Any]:
    if isinstance(item, nn.Module):
        return [*(vars(item)[registry] for registry in _REGISTRIES), vars(item)]
    if isinstance(item, dict | list | tuple | deque | set | types.CellType | np.ndarray):
        return [item]
    library = type(item).__module__.partition(".")[0]
    foreign = library in sys.stdlib_module_names or library in ("torch", "multientry")
    if isinstance(item, types.SimpleNamespace) or not (foreign or isinstance(item, type)):
        return [vars(item)] if hasattr(item, "__dict__") else []
    return []


def _is_single(container: Any) -> bool:
    return isinstance(container, types.CellType | np.ndarray | set)


def _entries(container: Any, keys: tuple[Any, ...] | None) -> dict[Any, Any]:
    if isinstance(container, dict):
        return (
            dict(container) if keys is None else {k: container[k] for k in keys if k in container}
        )
    if isinstance(container, types.CellType):
        return {} if container == types.CellType() else {0: container.cell_contents}
    if isinstance(container, np.ndarray):
        return {0: container.tobytes()}
    if isinstance(container, set):
        return {0: frozenset(container)}
    return dict(enumerate(container))


def _same(before: Any, now: Any) -> bool:
    plain = isinstance(before, int | float | str | bytes | frozenset | torch.Size)
    return before is now or (plain and type(before) is type(now) and before == now)


def _refill(holder: _Holder) -> None:
    container, before = holder.container, holder.before
    if isinstance(container, dict):
        for key in holder.changed().keys() - before.keys():
            del container[key]
        container.update(before)
    elif isinstance(container, types.CellType):
        container.cell_contents = before.get(0)
    elif isinstance(container, np.ndarray):
        container[...] = np.frombuffer(before[0], container.dtype).reshape(container.shape)
    elif isinstance(container, set):
        container.clear()
        container.update(before[0])
    else:
        container.clear()
        container.extend(before.values())
