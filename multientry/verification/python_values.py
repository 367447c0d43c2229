"""The state that the eager model keeps in Python: reading it, and copying it."""

import enum
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

from torch import Tensor

from multientry.lowering.capture.model.attributes import Attributes, Place
from multientry.lowering.capture.model.declarations import Declarations, select
from multientry.lowering.capture.model.structure import (
    ConstantLeaf,
    UnstorableObject,
    constant_leaf,
    put_together,
    take_apart,
)
from multientry.state.manifest import Manifest

Copier = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
# The plain buffers, and what the places of the Python state hold where that has changed.
Checkpoint = tuple[dict[str, Tensor], dict[Place, Any] | None]


class PythonValues:
    def __init__(
        self, declarations: Declarations, attributes: Attributes, manifest: Manifest
    ) -> None:
        self._declarations, self._attributes = declarations, attributes
        self._variables = manifest.python.variables
        self._items = [item for form in manifest.python.forms for item in form.items]
        self._shapes = {buffer.name: buffer.shape for buffer in manifest.buffers}

    def holds(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{variable}.") for variable in self._variables)

    def values(self) -> dict[str, Any]:
        """Those that the file has in any of its forms."""
        now, names = self._now(), {item.name for item in self._items}
        plain = {n: x.name if isinstance(x, enum.Enum) else x for n, x in now.items() if n in names}
        return {n: x for n, x in plain.items() if isinstance(x, Tensor | int | float | str | None)}

    def copied(
        self, buffers: dict[str, Tensor], weights: Iterable[Tensor], copier: Copier
    ) -> Checkpoint:
        if not self._variables:
            return copier(buffers), None
        attributes, fixed = self._attributes, set(map(id, weights))
        with attributes.keyed_by_originals():
            edits = {p: x for p, x in attributes.edits().items() if self.holds(attributes.name(p))}

        def keep(name: str, value: Any) -> ConstantLeaf | None:
            is_old = id(value) in attributes.met and not isinstance(value, tuple)
            return constant_leaf(value) if is_old or id(value) in fixed else None

        pieces = take_apart((("", value) for value in edits.values()), keep, {})
        tensors = {f".{number}": x for number, (_, x) in enumerate(pieces.tensors)}
        copies = copier(buffers | tensors)
        numbers = (number for _, number in pieces.numbers)
        values = put_together(
            pieces.skeleton, numbers, map(copies.__getitem__, tensors), lambda x: x
        )
        return {name: copies[name] for name in buffers}, dict(zip(edits, values, strict=True))

    def without(self, patterns: Iterable[str], edits: dict[Place, Any]) -> dict[Place, Any]:
        reset = [f"{name}." for pattern in patterns for name in select(pattern, self._variables)]
        names = {place: f"{self._attributes.name(place)}." for place in edits}
        return {place: edits[place] for place in edits if not names[place].startswith(tuple(reset))}

    def is_past_max_length(self) -> bool:
        """Eager has no such limit, so it goes on where the file rightly refuses."""
        now = self._now()
        for item in self._items:
            if isinstance(value := now.get(item.name), Tensor) and item.kind == "tensor":
                sizes = zip(value.shape, self._shapes[item.buffer], strict=False)
                if self._declarations.bound(item.name) and any(own > most for own, most in sizes):
                    return True
        lengths = (
            (n, len(x))
            for n, x in now.items()
            if isinstance(x, Sized) and not isinstance(x, Tensor | UnstorableObject)
        )
        return any(length > (self._declarations.bound(name) or length) for name, length in lengths)

    def _now(self) -> dict[str, Any]:
        if not self._variables:
            return {}
        now = Attributes(self._attributes.model, self._attributes.functions)
        values = {now.name((h, key)): value for h in now.holders for key, value in h.before.items()}
        return {name: value for name, value in values.items() if self.holds(name)}
