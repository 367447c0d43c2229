"""Copying a trace into a function, with the Python state read from its buffers and written back.

A tensor that changes its size lies at the start of each dimension of a buffer of its greatest size.
So `torch.cat([self.keys, new])` writes just the new part, and cutting off an end writes nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from attrs import evolve

from multientry.lowering.capture.assembly.storage import FORM, Storage
from multientry.lowering.capture.forms.forms import Form, Slot
from multientry.lowering.capture.tensors.strided import write_strided
from multientry.lowering.capture.tracing.trace import Ending, Trace
from multientry.lowering.ir.graph import Body, Node, Op, Value, map_values
from multientry.lowering.ir.sizes import Number, dense_strides, plain
from multientry.lowering.ir.strides import merged
from multientry.lowering.ir.writer import Writer

aten = torch.ops.aten


class Inliner:
    def __init__(
        self, writer: Writer, storage: Storage, form: Form, trace: Trace, inputs: dict[int, Value]
    ) -> None:
        self._writer, self._storage, self._form, self._trace = writer, storage, form, trace
        self._targets = {own: inputs[position] for position, own in trace.inputs.items()}
        self._renamed = {own: writer.view(x, own.shape) for own, x in self._targets.items()}
        # Each value that is the start of a buffer, with its slot and that version of the buffer.
        self._starts: dict[Value, tuple[Slot, Value]] = {
            value: (slot, storage.buffers[slot])
            for value, slot in trace.loaded.slots.items()
            if slot in storage.buffers
        }

    def target(self, written: Value) -> Value:
        return self._targets.get(written, written)

    def renamed(self, arg: Any) -> Any:
        def rename(value: Value) -> Value:
            if value not in self._starts:
                return self._renamed.get(value, value)
            _, buffer = self._starts[value]
            return self._writer.take(buffer, value.shape, dense_strides(buffer.shape))

        return map_values(rename, arg)

    def add(self, nodes: Sequence[Node], endings: Sequence[Ending] = ()) -> None:
        """Copies nodes that lead to these endings."""
        writer = self._writer
        stores = [self._storage.stores(self._trace, ending) for ending in endings]
        for node in nodes:
            writer.line = node.line
            if self._append(node, stores):
                continue
            if node.op in (Op.TAKE, Op.VIEW) and self._is_moved(node.args[0]):
                # Written anew, a view of the buffer's start becomes one view of the buffer.
                again: Any = writer.take if node.op is Op.TAKE else writer.view
                self._renamed[node.result] = again(*self.renamed(node.args))
            else:
                args = self.renamed(node.args)
                writer.add(evolve(node, args=args, blocks=tuple(map(self._block, node.blocks))))
                self._check_sign(node)

    def stored(self, ending: Ending) -> dict[Value, Value]:
        """The last version of each buffer that a path changes."""
        storage, writer = self._storage, self._writer
        form, stores = storage.form_of(ending.state), storage.stores(self._trace, ending)
        if storage.numbers[form] != storage.numbers[self._form]:
            stores[FORM] = storage.numbers[form]
        for size in (u for u in form.unknowns if u.position.tensor and u.slot in stores):
            self._check_room(size.position.tensor, stores[size.slot], storage.capacity(size))
        finals = {
            storage.buffers[slot]: self._version(slot, x)
            if isinstance(x, Value)
            else writer.full((), x, slot.dtype)
            for slot, x in stores.items()
        }
        return {buffer: final for buffer, final in finals.items() if final is not buffer}

    def _is_moved(self, value: Value) -> bool:
        return value in self._starts or (value in self._renamed and value not in self._targets)

    def _block(self, block: Body) -> Body:
        with self._writer.block() as nodes:
            self.add(block.nodes)
            results = self.renamed(block.results)
        return evolve(block, nodes=tuple(nodes), results=results)

    def _check_sign(self, node: Node) -> None:
        """The trace relies on a counter that never gets negative, but an app may set it."""
        if node.op is Op.ITEM and node.args[0] in self._starts:
            slot, _ = self._starts[node.args[0]]
            unknown = next((u for u in self._trace.loaded.symbols if u.slot == slot), None)
            if unknown and unknown.low == 0 and not unknown.position.tensor:
                self._writer.require(node.result >= 0, f"{slot.name} was set to a negative number")

    def _check_room(self, name: str, size: Number, capacity: int) -> None:
        if not self._writer.ranges.at_most(size, capacity):
            self._writer.require(size <= capacity, f"{name} would grow past max_length={capacity}")

    def _append(self, node: Node, stores: list[dict[Slot, Any]]) -> bool:
        if node.op is not aten.cat.default or node.args[0][0] not in self._starts:
            return False
        (first, *parts), dim = node.args
        slot, buffer = self._starts[first]
        if not stores or any(each.get(slot) is not node.result for each in stores):
            return False
        self._check_room(slot.name, node.result.shape[dim], buffer.shape[dim])
        start = first.shape[dim]
        for part in parts:
            buffer = self._write(
                buffer, self.renamed(part), start * dense_strides(buffer.shape)[dim]
            )
            start += part.shape[dim]
        self._starts[node.result] = slot, buffer
        return True

    def _version(self, slot: Slot, value: Value) -> Value:
        whole = self._cropped(value) or value
        if whole in self._starts and self._starts[whole][0] == slot:
            return self._starts[whole][1]
        return self._write(self._storage.buffers[slot], self.renamed(value), 0)

    def _cropped(self, value: Value) -> Value | None:
        """The tensor that this one is the start of, along one dimension."""
        writer = self._trace.solver.writer
        take = writer.producer(writer.unviewed(value), Op.TAKE)
        if take is None or len(take.args[0].shape) != len(value.shape):
            return None
        whole, sizes, strides, offset = take.args
        axes = merged(zip(value.shape, dense_strides(whole.shape), strict=True))
        cuts = sum(own != size for own, size in zip(value.shape, whole.shape, strict=True))
        return (
            whole
            if (offset, cuts, axes) == (0, 1, list(zip(sizes, strides, strict=True)))
            else None
        )

    def _write(self, buffer: Value, part: Value, offset: Number) -> Value:
        if part.shape == buffer.shape and offset == 0:
            return part
        axes = list(zip(part.shape, dense_strides(buffer.shape), strict=True))
        return write_strided(self._writer, buffer, axes, plain(offset), part)
