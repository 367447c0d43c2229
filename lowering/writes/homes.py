"""Which tensor holds each value now, and moving values out of memory that is to be written."""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from multientry.lowering.graph import Body, Node, Op, Value
from multientry.lowering.writes.liveness import Liveness
from multientry.lowering.writes.memory import Memory
from multientry.lowering.writes.wishes import Wishes
from multientry.state.reports import Copy

READ_LATER = "its old value is still needed after the write"
CHECK_FOLLOWS = "a check needs the new value, and a refused call must leave state unchanged"
READ_MEANWHILE = "the operator that makes the new value reads the old one in another order"


class Homes:
    """A fill has no home until something reads it, so it can go straight into many buffers."""

    def __init__(self, memory: Memory, wishes: Wishes, liveness: Liveness) -> None:
        self.memory, self.root, self.liveness = memory, wishes.root, liveness
        self.fills: dict[Value, Any] = {}
        self.copies: list[Copy] = []
        self.line = ""
        self._homes: ChainMap[Value, Value] = ChainMap()
        self._tenants: dict[Value, list[Value]] = defaultdict(list)

    @contextmanager
    def block(self, blocks: list[Body]) -> Iterator[None]:
        """Moves inside a branch do not hold after it."""
        self._homes = self._homes.new_child()
        with self.memory.block(blocks):
            yield
        self._homes = self._homes.parents

    def settle(self, value: Value, tensor: Value) -> None:
        self._homes[value] = tensor
        self._tenants[self.memory.owner(tensor)].append(value)

    def home(self, value: Value) -> Value | None:
        return self._homes.get(self.root(value))

    def owner(self, value: Value) -> Value | None:
        """The memory that a value takes all of."""
        home = self.home(value)
        return None if home is None or self.memory.is_part(home) else self.memory.owner(home)

    def tensor(self, value: Value) -> Value:
        root = self.root(value)
        if root in self.fills and root not in self._homes:
            self.settle(root, Value(root.dtype, root.shape))
            self.memory.fill(self._homes[root], root.shape, self.fills[root])
        home = root if root.data is not None else self._homes[root]
        return self.memory.view(home, value.shape)

    def tenants(self, owner: Value, also: Collection[Value] = ()) -> list[Value]:
        """The values in this memory that are live, or among `also`."""
        return [
            value
            for value in dict.fromkeys(self._tenants[owner])
            if value in self._homes
            and self.memory.owner(self._homes[value]) is owner
            and (value in also or self.liveness.is_live(value))
        ]

    def vacate(self, owner: Value, also: Collection[Value] = ()) -> bool:
        """Copies the tenants elsewhere, unless another path would look for one of them here."""
        tenants = self.tenants(owner, also)
        if any(map(self.liveness.outlives_block, tenants)):
            return False
        for value in tenants:
            spare = Value(value.dtype, value.shape)
            if not self.memory.is_part(self._homes[value]):
                self.report(owner, value, READ_LATER)
            self.copy(value, spare)
            self.settle(value, spare)
        return True

    def copy(self, value: Value, tensor: Value) -> None:
        if self.root(value) in self.fills:
            self.memory.fill(tensor, value.shape, self.fills[self.root(value)])
        else:
            self.memory.nodes.append(Node(Op.COPY, (self.tensor(value),), (tensor,), self.line))

    def move(self, sources: Sequence[Value], tensors: Sequence[Value]) -> None:
        """Puts each value into its tensor, as if all at once."""
        roots = list(map(self.root, sources))
        for at, (value, tensor) in enumerate(zip(sources, tensors, strict=True)):
            owner = self.memory.owner(tensor)
            if self.owner(value) is not owner:
                is_free = self.vacate(owner, set(roots[at:]))
                assert is_free, "a destination is vacated before its block is entered"
                self.copy(value, tensor)

    def report(self, destination: Value | None, value: Value, reason: str) -> None:
        if destination is not None and destination in self.memory.state:
            nbytes = self.memory.ranges.nbytes(value)
            self.copies.append(Copy(destination.names[0], nbytes, reason, self.line))
