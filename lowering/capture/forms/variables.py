"""The places of the model whose value changes by more than a tensor's contents."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from multientry.lowering.capture.forms.assignments import BadAssignment
from multientry.lowering.capture.model import containers
from multientry.lowering.capture.model.attributes import Attributes, Change, Holder, Place
from multientry.lowering.capture.model.containers import ABSENT
from multientry.lowering.capture.model.declarations import select
from multientry.lowering.capture.model.learning import Learning
from multientry.lowering.capture.model.structure import (
    ConstantLeaf,
    Pieces,
    constant_leaf,
    kind_of,
    put_together,
    take_apart,
)
from multientry.lowering.ir.sizes import shape_of

# The key of a place that is all the items of a list, a deque or a dict.
_ITEMS = object()


class Restart(BaseException):
    """The traces so far took something for fixed that is not."""


class Variables:
    """What is known of the Python state. It only grows, as traces show more.

    A tensor is fixed while every form has the same constant under its name, and else `varying`.
    A `pinned` number, and at first each bool, has a form for each of its values.
    """

    def __init__(self, attributes: Attributes) -> None:
        self.attributes, self.learning = attributes, Learning()
        self.places: dict[Place, str] = {}
        self.varying: set[str] = set()
        self.pinned: set[str] = set()
        self.are_bools_pinned = True
        # Until a trace has ended, nothing depends on which places are variables.
        self.is_fresh = True
        self._fixed: dict[str, ConstantLeaf] = {}
        self._owned: dict[Holder, int] = {}

    def restart(self) -> None:
        self._fixed.clear()

    def covers(self, place: Place) -> bool:
        return place in self.places or (place[0], _ITEMS) in self.places or place[0] in self._owned

    def covered_tensors(self) -> set[str]:
        places = ((h, key) for h in self.attributes.holders for key in h.before)
        names = (self.attributes.name(place) for place in places if self.covers(place))
        return self.attributes.tensors.keys() & names

    def plain_changes(self) -> dict[str, Tensor]:
        """Each tensor that was replaced by one like it. Any other change makes a variable."""
        while found := list(
            self._new_places(changes := list(self.attributes.compare(self.covers)))
        ):
            self.add(found)
            if not self.is_fresh or self.covered_tensors():
                raise Restart
        lost = next((h for h in self._owned if h.changed(h.container)), None)
        if lost and not self.is_fresh:
            raise BadAssignment(
                lost.prefix[:-1],
                f"changes {lost.prefix[:-1]} through a name that export cannot see.",
                "Reach it through the model's attributes.",
            )
        self.is_fresh = False
        return {self.attributes.name(c.place): c.value for c in changes if c.is_leaf}

    def _new_places(self, changes: list[Change]) -> Iterator[Place]:
        """A new container is only new items for the old one if no variable has a part in it."""
        parents = {parent for holder, _ in self.places for parent in _ancestors(holder)}
        held = take_apart((("", value) for value in self.values()), self._if_old).containers
        for change in changes:
            is_plain = change.place not in parents and id(change.value) not in held
            if not (_is_like(change.place, change.value) if change.is_leaf else is_plain):
                yield change.root

    def values(self) -> list[Any]:
        return [
            copy.copy(holder.container)
            if key is _ITEMS
            else containers.entries(holder.container).get(key, ABSENT)
            for holder, key in self.places
        ]

    def initial(self, places: Iterable[Place]) -> list[Any]:
        values = []
        for holder, key in places:
            values.append(
                copy.copy(holder.container) if key is _ITEMS else holder.before.get(key, ABSENT)
            )
            if key is _ITEMS:
                containers.refill(values[-1], holder.before)
        return values

    def copies(self, values: list[Any], copy_tensor: Callable[[Tensor], Tensor]) -> list[Any]:
        """Values that share nothing that can change with these."""
        pieces = take_apart((("", value) for value in values), self._if_old, {})
        tensors = [copy_tensor(tensor) for _, tensor in pieces.tensors]
        return put_together(pieces.skeleton, (n for _, n in pieces.numbers), tensors, lambda x: x)

    def assign(self, places: Iterable[Place], values: Iterable[Any]) -> None:
        for (holder, key), value in zip(places, values, strict=True):
            if key is _ITEMS:
                containers.refill(holder.container, containers.entries(value))
            else:
                containers.update(holder.container, {key: value})

    def selected(self, patterns: Iterable[str]) -> list[Place]:
        names = {name for pattern in patterns for name in select(pattern, self.places.values())}
        return [place for place, name in self.places.items() if name in names]

    def pieces(self, as_constant: Callable[[Tensor], ConstantLeaf | None]) -> Pieces:
        """The variables as they are now. `as_constant` gives a tensor that no call can change."""

        def keep(name: str, value: Any) -> ConstantLeaf | None:
            if isinstance(value, Tensor):
                return None if name in self.varying else self._if_fixed(name, as_constant(value))
            if kind := kind_of(value):
                return self._if_pinned(name, value, kind)
            return self._if_old(name, value)

        roots = zip(self.places.values(), self.values(), strict=True)
        fixed = self._fixed.keys() - self.varying
        pieces = take_apart(roots, keep, self.attributes.labels)
        if not fixed.isdisjoint(self.varying):
            raise Restart
        return pieces

    def _if_old(self, name: str, value: Any) -> ConstantLeaf | None:
        """An object that export found, and that is no variable's own, stands for itself."""
        is_old = id(value) in self.attributes.met and id(value) not in self._owned.values()
        return constant_leaf(value) if is_old and not isinstance(value, tuple) else None

    def _if_fixed(self, name: str, constant: ConstantLeaf | None) -> ConstantLeaf | None:
        if constant is not None and self._fixed.setdefault(name, constant) == constant:
            return constant
        self.varying.add(name)
        return None

    def _if_pinned(self, name: str, number: Any, kind: str) -> ConstantLeaf | None:
        if name in self.pinned:
            return constant_leaf({"bool": bool, "int": int, "float": float}[kind](number))
        if isinstance(number, torch.SymBool) and self.are_bools_pinned:
            self.are_bools_pinned = False
            raise Restart
        return constant_leaf(number) if kind == "bool" and self.are_bools_pinned else None

    def add(self, places: Iterable[Place]) -> None:
        for holder, key in places:
            name = self.attributes.name((holder, key))
            if containers.is_opaque(holder.container):
                raise BadAssignment(
                    name,
                    f"changes {name}, which is no tensor, so the file cannot keep it.",
                    "Make it a tensor, or pass its values in.",
                )
            if holder.is_collection and isinstance(holder.container, list | deque | dict):
                key, name = _ITEMS, holder.prefix[:-1]
            self.places[holder, key] = name
        # A container that only a variable holds is a part of its value.
        for holder in self.attributes.holders:
            if holder.place and self.covers(holder.place):
                item = holder.place[0].before[holder.place[1]]
                is_alone = self.attributes.met[id(item)] == 1 or isinstance(item, tuple)
                if (
                    is_alone
                    and not isinstance(item, nn.Module)
                    and not containers.is_opaque(holder.container)
                ):
                    self._owned[holder] = id(item)
        self.places = {
            (holder, key): name
            for (holder, key), name in self.places.items()
            if holder not in self._owned and (key is _ITEMS or (holder, _ITEMS) not in self.places)
        }


def _ancestors(holder: Holder) -> Iterable[Place]:
    while holder.place:
        yield holder.place
        holder = holder.place[0]


def _is_like(place: Place, new: Any) -> bool:
    if isinstance(place[0].container, containers.Gradient):
        return False  # As a variable, a gradient that no later call reads takes no memory.
    old = place[0].before.get(place[1])
    are_tensors = isinstance(old, Tensor) and isinstance(new, Tensor)
    return are_tensors and (new.dtype, shape_of(new.shape)) == (old.dtype, old.shape)  # type: ignore[union-attr]
