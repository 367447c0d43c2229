"""The buffers that hold the Python state, and the forms that the file has to tell apart.

A slot that no method reads, such as a note that each call sets before it uses it, gets no buffer.
Forms in which every method does the same, such as those before and after a memo is filled, are one.
"""

import enum
import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from multientry.lowering.capture.exploration import Explored
from multientry.lowering.capture.method import CapturedMethod
from multientry.lowering.capture.python.forms import Form, Slot, State, Unknown
from multientry.lowering.capture.python.paths import Fork, Path
from multientry.lowering.capture.subject import Model
from multientry.lowering.capture.trace import Ending, Trace
from multientry.lowering.capture.trees import check_tensor
from multientry.lowering.ir.graph import Body, Node, Op, Value, pruned
from multientry.lowering.ir.writer import constant
from multientry.state import forms, limits
from multientry.state.errors import Error
from multientry.state.manifest import Check

FORM = Slot(forms.FORM, torch.int64, 0)


class Storage:
    """`buffers` hold the initial values. `numbers` gives each form the one that the file knows."""

    def __init__(self, model: Model, explored: Explored) -> None:
        self._model, self._explored = model, explored
        self._live: set[Slot] | None = None
        self._live = set(self._read_slots()) if model.variables.places else set()
        self._prints: dict[CapturedMethod, int] = {}
        self.numbers = self._merge_forms()
        self.buffers: dict[Slot, Value] = {}
        for slot, shape in self._shapes().items():
            names = [
                *model.sources.tensors.keys() - model.variables.covered_tensors(),
                *(v.names[0] for v in self.buffers.values()),
            ]
            name = slot.name + "'" * sum(each.rstrip("'") == slot.name for each in names)
            self.buffers[slot] = constant(self._initial(slot, shape), (name,))

    def form_of(self, state: State) -> Form:
        return self._explored.forms[state.skeleton]

    def stores(self, trace: Trace, ending: Ending) -> dict[Slot, Any]:
        """The new value, or the new number, of each slot that a path changes."""
        state, loaded = ending.state, trace.loaded
        before: dict[Slot, Any] = loaded.tensors | {u.slot: x for u, x in loaded.symbols.items()}
        after = dict(zip(state.slots, ending.tensors, strict=True))
        after |= {u.slot: state.numbers[u.position] for u in self.form_of(state).unknowns}
        return {
            slot: value
            for slot, value in after.items()
            if not (slot in before and before[slot] == value)
            and (self._live is None or slot in self._live)
        }

    def behaviour(self, form: Form, method: CapturedMethod) -> Any:
        """Equal for two forms in which one piece of code serves as this method."""
        numbers = (self.numbers[self.form_of(ending.state)] for ending in method.endings)
        return self._print(method), tuple(None if n == self.numbers[form] else n for n in numbers)

    def described(self) -> forms.PythonState:
        items: dict[int, list[forms.Item]] = {}
        for form, number in self.numbers.items():
            own = list(self._items(form))
            items[number] = [item for item in items.get(number, own) if item in own]
        return forms.PythonState(
            tuple(
                forms.Form(number, tuple(each)) for number, each in items.items() if self.buffers
            ),
            tuple(buffer.names[0] for buffer in self.buffers.values()),
            tuple(self._model.variables.places.values()),
        )

    def _read_slots(self) -> Iterator[Slot]:
        """All slots of each variable of which some method reads a part."""
        names: set[str] = set()
        for trace in (trace for method in self._explored.captured for _, trace in method.pieces):
            read = pruned(self._body(trace, trace.nodes, trace.tree)).captures()
            names.update(f"{trace.loaded.slots[x].name}." for x in read if x in trace.loaded.slots)
        variables = [f"{name}." for name in self._model.variables.places.values()]
        live = tuple(v for v in variables if any(name.startswith(v) for name in names))
        for form in self._explored.methods:
            slots = (*form.example.slots, *(unknown.slot for unknown in form.unknowns))
            yield from (slot for slot in slots if f"{slot.name}.".startswith(live))

    def _body(self, trace: Trace, nodes: list[Node], tree: Path | Fork) -> Body:
        """A trace as one block, in which each ending is a check that reads all that it hands on."""
        if isinstance(tree, Fork):
            sides = tuple(self._body(trace, *side) for side in tree.sides)
            return Body((*nodes, Node(Op.COND, (tree.condition,), blocks=sides)))
        if not isinstance(ending := tree.outcome, Ending):
            return Body((Node(Op.ASSERT, (False,), check=ending.check),))
        writes = tuple((target, final) for target, (final, _) in ending.writes.items())
        handed = (
            ending.spec,
            tuple(ending.results),
            writes,
            tuple(self.stores(trace, ending).items()),
        )
        return Body((*nodes, Node(Op.ASSERT, handed, check=Check("", ""))))

    def _print(self, method: CapturedMethod) -> Any:
        def of(trace: Trace) -> int:
            form, loaded = trace.loaded.form, trace.loaded
            inputs: dict[Value, Any] = {value: ("input", at) for at, value in trace.inputs.items()}
            inputs |= {
                value: (slot, self._layout(form).get(slot)) for value, slot in loaded.slots.items()
            }
            return self._model.fingerprints.of(self._body(trace, trace.nodes, trace.tree), inputs)

        if method not in self._prints:
            pieces = tuple((tuple(box.items()), of(trace)) for box, trace in method.pieces)
            self._prints[method] = pieces or method.failure.check if method.failure else pieces
        return self._prints[method]

    def _layout(self, form: Form) -> dict[Slot, Any]:
        """The slots of a form that are read, each with what the form knows of its value."""
        layout: dict[Slot, Any] = {slot: tuple(form.shape(slot)) for slot in form.example.slots}
        layout |= {unknown.slot: unknown for unknown in form.unknowns}
        return {slot: known for slot, known in layout.items() if slot in (self._live or ())}

    def _merge_forms(self) -> dict[Form, int]:
        """Splits classes of forms until every method takes those of one class to one class."""
        methods = self._explored.methods

        def classes(key: Callable[[Form], Any]) -> dict[Form, int]:
            numbers: dict[Any, int] = {}
            return {form: numbers.setdefault(key(form), len(numbers)) for form in methods}

        def key(form: Form) -> Any:
            if sizes[found[form]] == 1:
                return found[form]
            endings = (ending for method in methods[form] for ending in method.endings)
            targets = tuple(found[self.form_of(ending.state)] for ending in endings)
            return found[form], tuple(map(self._print, methods[form])), targets

        def refined(start: dict[Form, int]) -> None:
            found.update(start)
            while True:
                sizes.clear()
                sizes.update(found.values())
                if len(set((split := classes(key)).values())) == len(sizes):
                    return
                found.update(split)

        found: dict[Form, int] = {}
        sizes: Counter[int] = Counter()
        refined(classes(lambda form: frozenset(self._layout(form).items())))
        # A value that tells some forms apart is state, so a session shows it in all of them.
        literals = {form: set(_literals(form)) for form in methods}
        common = [set.intersection(*(literals[f] for f in found if found[f] == n)) for n in sizes]
        shown = {item.name for items in common for item in items}
        refined(classes(lambda f: (found[f], frozenset(x for x in literals[f] if x.name in shown))))
        names: dict[int, str] = {}
        for form, number in found.items():
            name = _description(form)
            names[number] = min(names.get(number, name), name)
        return {
            form: _number(name, list(names.values())[:n].count(name))
            for form, n in found.items()
            for name in [names[n]]
        }

    def _shapes(self) -> dict[Slot, list[int]]:
        shapes: dict[Slot, list[int]] = {FORM: []} if len(set(self.numbers.values())) > 1 else {}
        for form in self.numbers:
            for slot, known in self._layout(form).items():
                sizes = [] if isinstance(known, Unknown) else [*map(self.capacity, known)]
                shapes[slot] = [*map(max, sizes, shapes.get(slot, sizes))]
        total = sum(math.prod(shape) * slot.dtype.itemsize for slot, shape in shapes.items())
        if total > limits.STATE_BYTES or any(
            math.prod(s) > limits.TENSOR_ELEMENTS for s in shapes.values()
        ):
            raise Error(
                f"The state would take {total:,} bytes. The limits are {limits.STATE_BYTES:,} "
                f"bytes, and {limits.TENSOR_ELEMENTS:,} elements in one tensor.",
                "Pass a smaller max_length.",
            )
        return shapes

    def capacity(self, size: Any) -> int:
        return size if isinstance(size, int) else self._model.capacities[size.position.name]

    def _initial(self, slot: Slot, shape: list[int]) -> torch.Tensor:
        state, data = self._explored.initial, torch.zeros(shape, dtype=slot.dtype)
        form = self.form_of(state)
        if slot == FORM:
            data.fill_(self.numbers[form])
        for unknown in (unknown for unknown in form.unknowns if unknown.slot == slot):
            data.fill_(state.numbers[unknown.position])
        if slot in state.slots:
            _, tensor = state.pieces.tensors[state.slots.index(slot)]
            if any(size > room for size, room in zip(tensor.shape, shape, strict=True)):
                raise Error(f"{slot.name} starts longer than its max_length.", "Pass a larger one.")
            data[tuple(map(slice, tensor.shape))] = tensor.detach()
        check_tensor(data, f"The buffer {slot.name}")
        return data

    def _items(self, form: Form) -> Iterator[forms.Item]:
        pieces, names = (
            form.example.pieces,
            {s: buffer.names[0] for s, buffer in self.buffers.items()},
        )
        for slot in filter(names.__contains__, form.example.slots):
            shape = tuple(
                x if isinstance(x, int) else names.get(x.slot, "") for x in form.shape(slot)
            )
            others = [name for name, first in pieces.repeats.items() if first == slot.name]
            yield from (
                forms.Item(name, "tensor", names[slot], shape) for name in (slot.name, *others)
            )
        for position, number in form.numbers.items():
            if not position.tensor and isinstance(number, Unknown) and number.slot in names:
                yield forms.Item(position.name, position.kind, names[number.slot])
        yield from _literals(form)


def _literals(form: Form) -> Iterator[forms.Item]:
    """What follows from the form alone, as far as JSON can hold it."""
    numbers = [(at.name, number) for at, number in form.numbers.items() if not at.tensor]
    for name, value in (*numbers, *form.example.pieces.kept):
        value = value.name if isinstance(value, enum.Enum) else value
        is_finite = not isinstance(value, float) or math.isfinite(value)
        if value is None or (isinstance(value, int | float | str) and is_finite):
            yield forms.Item(name, "literal", value=value)


def _description(form: Form) -> str:
    """The same in every export of a model, so that a snapshot's form means the same in each."""
    pieces = form.example.pieces
    return repr(
        (
            sorted(map(repr, [*form.example.slots, *form.numbers.items(), *_literals(form)])),
            sorted(pieces.lengths.items()),
        )
    )


def _number(description: str, twin: int) -> int:
    digest = hashlib.sha256(f"{description}{twin}".encode()).digest()
    return int.from_bytes(digest[:6], "little")
