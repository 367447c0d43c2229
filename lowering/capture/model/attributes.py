"""Everything that a method can reach and assign, by dotted name, and how to put it back."""

import inspect
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from attrs import frozen
from torch import nn

from multientry.lowering.capture.model import containers
from multientry.lowering.capture.model.caches import CACHED_FUNCTION
from multientry.lowering.capture.model.containers import (
    ABSENT,
    REGISTRIES,
    Gradient,
    Variable,
    containers_of,
    entries,
    is_users,
)
from multientry.lowering.capture.model.declarations import Declarations, MethodDeclaration, select
from multientry.lowering.upstream.tracing import FakeTensor, share_hooks, without_function_modes
from multientry.state.errors import Error

# Recurrent layers keep a private list of their own parameters, and refresh it as they run.
_CACHES = {"_flat_weights", "_flat_weight_refs"}

Place = tuple["Holder", Any]


@frozen(eq=False)
class Holder:
    """A container, and what it held when found. It is `part` of the object that was at `place`."""

    prefix: str
    container: Any
    before: dict[Any, Any]
    place: Place | None
    part: int
    # Whether the container is that object itself, and not its attributes.
    is_collection: bool
    # The names of tensors by id, for a dict that has parameters as its keys.
    labels: Mapping[int, str]

    def name(self, key: Any) -> str:
        if containers.is_single(self.container):
            return self.prefix[:-1]
        return f"{self.prefix}{self.labels.get(id(key), key)}"

    def changed(self, container: Any) -> dict[Any, Any]:
        now = entries(container)
        if len(now) == len(self.before) and all(self.before.get(k, ABSENT) is now[k] for k in now):
            return {}
        return {
            key: now.get(key, ABSENT)
            for key in self.before | now
            if not _same(self.before.get(key, ABSENT), now.get(key, ABSENT)) and key not in _CACHES
        }


@frozen(eq=False)
class Change:
    """`root` is the place that the code assigned, which may hold the `place` of the `value`."""

    place: Place
    value: Any
    root: Place
    is_leaf: bool


class Attributes:
    """The model's attributes at one moment, and the variables that its code can reach.

    `own` names the model's tensors, as against those of globals, closures and classes, and
    those of optimisers. `gradients` has a container for each tensor that can be trained, by its id.
    """

    def __init__(self, model: nn.Module, functions: Iterable[Any] = ()) -> None:
        self.model, self.functions = model, tuple(functions)
        self.caches: list[Any] = []
        self.tensors: dict[str, torch.Tensor] = {}
        self._names: dict[Place, str] = {}
        self.holders: list[Holder] = []
        self._parents: set[Place | None] = set()
        self.met: Counter[Any] = Counter()
        self._code: dict[Any, None] = {}
        self.labels: dict[int, str] = {}
        self.gradients: dict[int, Gradient] = {}
        # Optimisers are walked last, so that the parameters in them keep the model's names.
        self._optimisers: list[tuple[str, Any, Place | None]] | None = []
        self._groups: set[int] = set()
        self._states: list[dict[Any, Any]] = []
        self._walk("", model)
        self.own = tuple(self.tensors)
        for function in self.functions:
            self._walk("self.", getattr(function, "__self__", None))
            self._walk_code(getattr(function, "__func__", function))
        for name, generator in containers.DEFAULT_GENERATORS.items():
            self._walk(f"the state of {name}.", generator)
        done: set[Any] = set()
        while pending := [code for code in self._code if code not in done]:
            done.update(pending)
            for code in filter(is_users, pending):
                self._walk_code(code)
        optimisers, self._optimisers = self._optimisers, None
        for prefix, optimiser, place in optimisers:
            self._groups.update(map(id, optimiser.param_groups))
            self._states.append(optimiser.state)
            self._walk(prefix, optimiser, place)
        self._hold_notes()
        self._hold_gradients()

    def matching(self, pattern: str) -> list[str]:
        """The tensors that a dotted name or a glob selects. A module's name selects all of its."""
        names = select(pattern, self.own) or select(pattern, self.tensors)
        if not names and not select(pattern, (h.name(k) for h in self.holders for k in h.before)):
            known = ", ".join(self.own[:12]) or "none"
            raise Error(
                f"The pattern {pattern!r} matches no tensor.",
                f"Use a dotted name or a glob over the model's tensors, which include: {known}.",
            )
        return names

    def assign(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """For attributes that are as they were found."""
        new: dict[Holder, dict[Any, Any]] = defaultdict(dict)
        self._train_copies(tensors)
        for name, twin in tensors.items():
            if _is_plain(twin) and _is_plain(self.tensors.get(name)):
                twin.__dict__ = vars(self.tensors[name])
        for (holder, key), name in self._names.items():
            if name in tensors:
                new[holder][key] = tensors[name]
        for holder in filter(new.__contains__, reversed(self.holders)):
            if not isinstance(holder.container, tuple):
                for key, value in new[holder].items():
                    containers.put(holder.container, key, value)
            elif holder.place:
                (parent, key), kind = holder.place, type(holder.container)
                items = (holder.before | new[holder]).values()
                new[parent][key] = getattr(kind, "_make", kind)(items)

    def _train_copies(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """A parameter's copy is trained in its place, and takes over its optimiser's state."""
        with self.keyed_by_originals():
            for identity, gradient in self.gradients.items():
                if (new := tensors.get(self.labels[identity])) is not None:
                    old = gradient.original
                    gradient.tensor = new.requires_grad_(old.requires_grad)
                    new.grad = None if old.grad is None else old.grad.to(new.dtype, copy=True)
                    share_hooks(old, new)

    @contextmanager
    def keyed_by_originals(self) -> Iterator[None]:
        """Inside, optimisers know each parameter as it was found, and not by its copy."""
        self._rename_keys({id(g.tensor): g.original for g in self.gradients.values()})
        yield
        self._rename_keys({id(g.original): g.tensor for g in self.gradients.values()})

    def _rename_keys(self, keys: Mapping[int, torch.Tensor]) -> None:
        for state in self._states:
            containers.refill(state, {keys.get(id(key), key): x for key, x in state.items()})

    def with_copies_of(self, names: Iterable[str]) -> "Attributes":
        """The attributes after each of these tensors is replaced by a copy of its own."""
        self.assign({name: self.tensors[name].detach().clone() for name in names})
        return Attributes(self.model, self.functions)

    def changes(self) -> dict[str, Any]:
        """What each name that was assigned, added or deleted holds now."""
        with self.keyed_by_originals():
            return {self.name(c.place): c.value for c in self.compare() if c.is_leaf}

    def compare(self, ignored: Callable[[Place], bool] = lambda place: False) -> Iterator[Change]:
        """A new tuple, list or object in the place of one like it is a change to its items."""
        replaced: dict[Place | None, Change] = {}
        for holder in self.holders:
            outer = replaced.get(holder.place)
            container = containers_of(outer.value)[holder.part] if outer else holder.container
            for key, value in holder.changed(container).items():
                if not ignored(place := (holder, key)):
                    is_leaf = not self._stands_in(
                        place, value, [c.value for c in replaced.values()]
                    )
                    change = Change(place, value, outer.root if outer else place, is_leaf)
                    replaced.update({} if is_leaf else {place: change})
                    yield change

    def edits(self) -> dict[Place, Any]:
        """The new value of each key of the containers that were found."""
        return {(h, k): v for h in self.holders for k, v in h.changed(h.container).items()}

    def name(self, place: Place) -> str:
        return self._names.get(place) or place[0].name(place[1])

    def restore(self) -> None:
        for gradient in self.gradients.values():
            gradient.tensor = gradient.original
        for holder in self.holders:
            if holder.changed(holder.container):
                containers.refill(holder.container, holder.before)

    def _stands_in(self, place: Place, new: Any, others: Iterable[Any]) -> bool:
        """A write to an item must reach just one name, so neither object may have a second."""
        old = place[0].before.get(place[1])
        if place not in self._parents or type(new) is not type(old) or isinstance(new, nn.Module):
            return False
        is_alone = self.met[id(old)] == 1 and id(new) not in self.met
        return isinstance(new, tuple) or (is_alone and all(new is not other for other in others))

    def _walk(self, prefix: str, root: Any, at: Place | None = None) -> None:
        queue: deque[tuple[str, Any, Place | None]] = deque([(prefix, root, at)])
        while queue:
            prefix, item, place = queue.popleft()
            if isinstance(item, torch.optim.Optimizer) and self._optimisers is not None:
                self._optimisers.append((prefix, item, place))
                continue
            if isinstance(item, staticmethod | classmethod) or inspect.ismethod(item):
                item = item.__func__
            if type(item) is CACHED_FUNCTION:
                self.caches.append(item)
                item = item.__wrapped__
            if inspect.isfunction(item) or (isinstance(item, type) and place):
                self._code[item] = None
                continue
            identity = (id(item.scope), item.name) if isinstance(item, Variable) else id(item)
            self.met[identity] += 1
            # A tuple cannot change, so each of its names stands alone.
            if self.met[identity] > 1 and not isinstance(item, tuple):
                continue
            for part, container in enumerate(containers_of(item)):
                self._code |= dict.fromkeys(type(item).__mro__)
                self._parents.add(place)
                # A parameter group is like an object: its `lr` changes apart from its `params`.
                is_collection = container is item and id(item) not in self._groups
                before = entries(container)
                holder = Holder(prefix, container, before, place, part, is_collection, self.labels)
                queue.extend(self._hold(holder))

    def _hold(self, holder: Holder) -> Iterator[tuple[str, Any, Place]]:
        self.holders.append(holder)
        for key, value in holder.before.items():
            name = holder.name(key)
            if self._optimisers is None and id(value) in self.labels and _is_trainable(value):
                self._names[holder, key] = self.labels[id(value)]
            elif isinstance(value, torch.Tensor):
                while name in self.tensors:  # Such as a global that is named like a buffer.
                    name += "_"
                self.tensors[name], self._names[holder, key] = value, name
                self.labels.setdefault(id(value), name)
            elif key not in _CACHES and not (isinstance(key, str) and key in REGISTRIES):
                yield f"{name}.", value, (holder, key)

    def _hold_notes(self) -> None:
        """Code may keep attributes of its own on a tensor, as in `weight.steps += 1`."""
        for name in list(self.labels.values()):
            if _is_plain(tensor := self.tensors[name]):
                notes = Holder(f"{name}.", vars(tensor), dict(vars(tensor)), None, 0, False, {})
                for inner in list(self._hold(notes)):
                    self._walk(*inner)

    def _hold_gradients(self) -> None:
        for name, tensor in list(self.tensors.items()):
            if id(tensor) not in self.gradients and _is_trainable(tensor):
                own = self.gradients[id(tensor)] = Gradient(tensor, tensor)
                list(self._hold(Holder(f"{name}.", own, entries(own), None, 0, False, {})))

    def _walk_code(self, code: Any) -> None:
        if isinstance(code, type):
            self._walk(f"{code.__name__}.", code)
        elif inspect.isfunction(code):
            for name, variable in containers.variables_of(code):
                self._walk(f"{name}.", variable)


@contextmanager
def borrowed(declarations: Declarations) -> Iterator[Attributes]:
    """The user's model with the declared buffers on it. Every assignment is undone at the end."""
    model = declarations.model
    entries = declarations.entry_points
    functions = [entry.function for entry in entries if isinstance(entry, MethodDeclaration)]
    untouched = Attributes(model, functions)
    try:
        for buffer in declarations.buffers:
            # A name that nn.Module uses, such as `type`, cannot be registered.
            vars(model)[buffer.name] = buffer.initial.clone()
        yield Attributes(model, functions)
    finally:
        untouched.restore()


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter)


def _is_trainable(tensor: torch.Tensor) -> bool:
    with without_function_modes():
        is_leaf = tensor.is_leaf and not isinstance(tensor, FakeTensor)
        return is_leaf and (tensor.requires_grad or isinstance(tensor, nn.Parameter))


def _same(before: Any, now: Any) -> bool:
    if before is now or type(before) is not type(now):
        return before is now
    if isinstance(before, torch.Size):
        return len(before) == len(now) and all(map(_same, before, now))
    return type(before) in (int, float, str, bytes, frozenset) and bool(before == now)
