"""Buffer assignment: which tensor holds each value at the current point of a method."""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from multientry.lowering.ir.graph import Body, Node, Op, Value
from multientry.lowering.ir.preferred_buffers import PreferredBuffers
from multientry.lowering.memory.aliases import Memory
from multientry.lowering.memory.liveness import Liveness
from multientry.state.reports import Copy

READ_LATER = "its old value is still needed after the write"
CHECK_FOLLOWS = "a check, a kernel or a loop may yet fail the call, which must change nothing"
READ_MEANWHILE = "the operator that makes the new value reads the old one in another order"


class BufferAssignment:
    """Maps values to tensors, and copies a live value away before its tensor is overwritten.

    The result of `full` is kept in `fills`, and gets a tensor only when a node reads it. Until then
    it can be written straight into any number of buffers, with no copy.
    """

    def __init__(self, memory: Memory, preferred: PreferredBuffers, liveness: Liveness) -> None:
        self.memory, self.root, self.liveness = memory, preferred.root, liveness
        self.fills: dict[Value, Any] = {}
        self.copies: list[Copy] = []
        self.line = ""
        self._buffers: ChainMap[Value, Value] = ChainMap()
        self._occupants: dict[Value, list[Value]] = defaultdict(list)

    @contextmanager
    def block(self, blocks: list[Body]) -> Iterator[None]:
        """Assignments that are made inside a branch or a loop body are forgotten at its end."""
        self._buffers = self._buffers.new_child()
        with self.memory.block(blocks):
            yield
        self._buffers = self._buffers.parents

    def assign(self, value: Value, tensor: Value) -> None:
        self._buffers[value] = tensor
        self._occupants[self.memory.owner(tensor)].append(value)

    def buffer_of(self, value: Value) -> Value | None:
        return self._buffers.get(self.root(value))

    def owner(self, value: Value) -> Value | None:
        """The owner of a value's memory, or None if the value is only a part of that memory."""
        buffer = self.buffer_of(value)
        return None if buffer is None or self.memory.is_part(buffer) else self.memory.owner(buffer)

    def tensor(self, value: Value) -> Value:
        root = self.root(value)
        if root in self.fills and root not in self._buffers:
            self.assign(root, Value(root.dtype, root.shape))
            self.memory.fill(self._buffers[root], root.shape, self.fills[root])
        buffer = root if root.data is not None else self._buffers[root]
        return self.memory.view(buffer, value.shape)

    def occupants(self, owner: Value, also: Collection[Value] = ()) -> list[Value]:
        """The values that are stored in this memory, and are either live or among `also`."""
        # A long chain of writes in place would else be searched again at each of its links.
        self._occupants[owner] = [
            v for v in self._occupants[owner] if not self.liveness.is_finished(v)
        ]
        return [
            value
            for value in dict.fromkeys(self._occupants[owner])
            if value in self._buffers
            and self.memory.owner(self._buffers[value]) is owner
            and (value in also or self.liveness.is_live(value))
        ]

    def evict(self, owner: Value, also: Collection[Value] = ()) -> bool:
        """Copies the occupants to scratch, and returns whether the memory is now free.

        It does nothing if an occupant is live after the current block. The code that follows the
        block also runs after other paths, which would have left that value in its old place.
        """
        occupants = self.occupants(owner, also)
        if any(map(self.liveness.outlives_block, occupants)):
            return False
        for value in occupants:
            spare = Value(value.dtype, value.shape)
            if not self.memory.is_part(self._buffers[value]):
                self.report(owner, value, READ_LATER)
            self.copy(value, spare)
            self.assign(value, spare)
        return True

    def copy(self, value: Value, tensor: Value) -> None:
        if self.root(value) in self.fills:
            self.memory.fill(tensor, value.shape, self.fills[self.root(value)])
        else:
            self.memory.nodes.append(Node(Op.COPY, (self.tensor(value),), (tensor,), self.line))

    def move(self, sources: Sequence[Value], tensors: Sequence[Value]) -> None:
        """A parallel move: no value is overwritten before it has been copied to its tensor."""
        roots = list(map(self.root, sources))
        for at, (value, tensor) in enumerate(zip(sources, tensors, strict=True)):
            owner = self.memory.owner(tensor)
            if self.owner(value) is not owner:
                is_free = self.evict(owner, set(roots[at:]))
                assert is_free, "a destination is vacated before its block is entered"
                self.copy(value, tensor)

    def report(self, destination: Value | None, value: Value, reason: str) -> None:
        if destination is not None and destination in self.memory.state:
            nbytes = self.memory.ranges.nbytes(value)
            self.copies.append(Copy(destination.names[0], nbytes, reason, self.line))
