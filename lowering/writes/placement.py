"""Turning a pure graph into calls that write tensors, in place wherever that is safe.

A node writes state or an argument only on the way to its final value, and only after the last
check. It writes over a value only if nothing reads that value later.
"""

from collections.abc import Collection, Sequence

import torch
from attrs import evolve, frozen

from multientry.lowering.graph import (
    Body,
    Function,
    Node,
    Op,
    Value,
    is_pointwise,
    map_values,
    values,
)
from multientry.lowering.sizes import Ranges
from multientry.lowering.strides import is_contiguous
from multientry.lowering.writes.homes import CHECK_FOLLOWS, READ_LATER, READ_MEANWHILE, Homes
from multientry.lowering.writes.liveness import Liveness
from multientry.lowering.writes.memory import Alias, Memory
from multientry.lowering.writes.wishes import Wishes, fits, same_size
from multientry.state.reports import Copy

aten = torch.ops.aten


@frozen(eq=False)
class Placed:
    """A method over real tensors. `lent` are the inputs whose memory is the caller's."""

    name: str
    body: Body
    ranges: Ranges
    aliases: dict[Value, Alias]
    lent: Collection[Value]
    stored: list[Value]
    copies: tuple[Copy, ...]

    def owner(self, tensor: Value) -> Value:
        return self.aliases[tensor].owner if tensor in self.aliases else tensor


def place(function: Function, state: Collection[Value], is_shared: bool) -> Placed:
    body = function.body
    stored = [node.args[0] for node in body.nodes if node.op is Op.STORE]
    lent = {*stored} & {*body.parameters} | ({*state} if not is_shared else set())
    placer = _Placer(Memory(function.ranges, state, lent), Wishes(body))
    for value in (*body.parameters, *values(tuple(body.captures())), *stored):
        if value.data is None:
            placer.homes.settle(value, value)
    with placer.liveness.inside(body) as nodes:
        for node in nodes:
            placer.visit(node)
        results = map_values(placer.output, body.results)
    placed = Body(tuple(placer.memory.nodes), results, body.parameters)
    aliases, copies = placer.memory.aliases, tuple(placer.homes.copies)
    return Placed(function.name, placed, function.ranges, aliases, lent, stored, copies)


class _Placer:
    def __init__(self, memory: Memory, wishes: Wishes) -> None:
        self.memory, self.wishes, self.root = memory, wishes, wishes.root
        self.liveness = Liveness(wishes.root)
        self.homes = Homes(memory, wishes, self.liveness)
        # Why a value was not made where it wished to be.
        self.reasons: dict[Value, str] = {}

    def visit(self, node: Node) -> None:
        self.homes.line = node.line
        if node.op is aten.full.default:
            self.homes.fills[node.result] = node.args[1]
        elif node.op is Op.STORE:
            target, final = node.args
            if self.root(final) in self.reasons and self.homes.owner(final) is not target:
                self.homes.report(target, final, self.reasons[self.root(final)])
            self.homes.move([final], [target])
        elif node.op is Op.COND:
            self._cond(node)
        elif node.op is Op.LOOP:
            self._loop(node)
        elif node.op is not Op.VIEW and not self._window(node):
            self._call(node)

    def output(self, value: Value) -> Value:
        """Runtimes point an output with no planned memory at memory of their own."""
        tensor = self.homes.tensor(value)
        owner = self.memory.owner(tensor)
        is_plain_view = self.memory.is_scratch(tensor) or (owner.data is None and tensor.is_static)
        if owner not in self.memory.lent and (tensor is owner or is_plain_view):
            return tensor
        spare = Value(value.dtype, value.shape)
        self.homes.copy(value, spare)
        return spare

    def _window(self, node: Node) -> bool:
        if node.op is not Op.TAKE or not is_contiguous(zip(*node.args[1:3], strict=True)):
            return False
        home = self.homes.home(node.args[0])
        window = home and self.memory.window(home, node.result.shape, node.args[3])
        if window:
            self.homes.settle(node.result, window)
        return window is not None

    def _call(self, node: Node) -> None:
        tensors: list[Value] = []
        for index, version in zip(node.overwrites, node.results, strict=False):
            tensors.append(self._overwritable(node, index, version, tensors))
        kept = dict(zip(node.overwrites, tensors, strict=True))
        args = [kept.get(i) or map_values(self.homes.tensor, a) for i, a in enumerate(node.args)]
        for position, result in list(enumerate(node.results))[len(tensors) :]:
            is_tensor = isinstance(result, Value)
            tensors.append(self._destination(node, position, tensors) if is_tensor else result)
        for result, tensor in zip(node.results, tensors, strict=True):
            if isinstance(result, Value):
                self.homes.settle(result, tensor)
        self.memory.nodes.append(evolve(node, args=tuple(args), results=tuple(tensors)))

    def _overwritable(self, node: Node, index: int, version: Value, taken: list[Value]) -> Value:
        """A tensor that holds the operand, and that the node may change."""
        operand = node.args[index]
        others = set(map(self.root, values(node.args[:index] + node.args[index + 1 :])))
        owner = self.homes.owner(operand)
        if owner is not None:
            tensor = self.homes.tensor(operand)
            if self.memory.is_scratch(owner):
                if not self.homes.tenants(owner, others):
                    self.reasons[version] = self.reasons.get(self.root(operand), READ_LATER)
                    return tensor
            elif self._may_write(version) is owner and self.homes.vacate(owner, others):
                return tensor
        reads = others | {self.root(operand)}
        tensor = self._wished(version, reads, taken) or Value(version.dtype, version.shape)
        if owner is not None and self.memory.owner(tensor) is not self.wishes.of(version):
            self.homes.report(owner, operand, self.reasons.get(version, READ_LATER))
        self.homes.copy(operand, tensor)
        return tensor

    def _destination(self, node: Node, position: int, taken: list[Value]) -> Value:
        result, reads = node.results[position], values(node.args)
        shareable = [value for value in reads if is_pointwise(node) and same_size(value, result)]
        if node.op is Op.DELEGATE:
            shareable = [reads[index] for index in node.args[0].shareable[position]]
        unshareable = {self.root(value) for value in reads if value not in shareable}
        if tensor := self._wished(result, unshareable, taken):
            return tensor
        for value in shareable if is_pointwise(node) else ():
            owner = self.homes.owner(value)
            is_reusable = owner and value.shape == result.shape and self.memory.is_scratch(owner)
            if owner and is_reusable and not self.homes.tenants(owner, unshareable):
                return self.homes.tensor(value)
        return Value(result.dtype, result.shape)

    def _may_write(self, value: Value) -> Value | None:
        """The destination that a value wishes for, unless it is too early to write there."""
        wish = self.wishes.of(value)
        if wish is not None and self.liveness.check_follows() and not self.memory.is_scratch(wish):
            self.reasons[value] = CHECK_FOLLOWS
            return None
        return wish

    def _wished(self, value: Value, reads: set[Value], taken: Sequence[Value]) -> Value | None:
        """The destination that a value wishes for, if nothing there is in use."""
        wish = self._may_write(value)
        if wish is None or not fits(value, wish) or wish in map(self.memory.owner, taken):
            return None
        if tenants := self.homes.tenants(wish, reads):
            is_live = any(map(self.liveness.is_live, tenants))
            self.reasons[value] = READ_LATER if is_live else READ_MEANWHILE
            return None
        return self.memory.view(wish, value.shape)

    def _claim(self, node: Node, kept: Collection[Value], may_write: bool) -> list[Value]:
        """A tensor for each result of a branch or a loop, with no live value in it."""
        tensors, taken = [], set()
        for result in node.results:
            wish = self._may_write(result)
            if wish is not None and not may_write and not self.memory.is_scratch(wish):
                wish, self.reasons[result] = None, CHECK_FOLLOWS
            if (
                wish is None
                or wish in taken
                or not fits(result, wish)
                or not self.homes.vacate(wish, kept)
            ):
                self.reasons.setdefault(result, READ_LATER)
                wish = Value(result.dtype, result.shape)
            taken.add(wish)
            tensors.append(self.memory.view(wish, result.shape))
        return tensors

    def _cond(self, node: Node) -> None:
        tensors = self._claim(node, (), True)
        args = map_values(self.homes.tensor, node.args)
        branches: list[Body] = []
        for branch in node.blocks:
            with self.homes.block(branches):
                self._run(branch, tensors)
        self._finish(node, args, branches, tensors)

    def _loop(self, node: Node) -> None:
        (body,) = node.blocks
        captures = set(map(self.root, values(tuple(body.captures()))))
        tensors = self._claim(node, captures, not node.has_check())
        flag = Value(torch.bool, ())
        self.homes.move(node.args, [flag, *tensors])
        bodies: list[Body] = []
        with self.liveness.repeating(captures, node.has_check()), self.homes.block(bodies):
            for parameter, tensor in zip(body.parameters, tensors, strict=True):
                self.homes.settle(parameter, tensor)
            self._run(body, [flag, *tensors])
        self._finish(node, (flag,), bodies, tensors)

    def _run(self, block: Body, tensors: list[Value]) -> None:
        with self.liveness.inside(block) as nodes:
            for node in nodes:
                self.visit(node)
            for value, tensor in zip(block.results, tensors, strict=True):
                owner, reason = self.memory.owner(tensor), self.reasons.get(self.root(value))
                if reason and self.homes.owner(value) is not owner:
                    self.homes.report(owner, value, reason)
            self.homes.move(block.results, tensors)

    def _finish(
        self, node: Node, args: tuple[Value, ...], blocks: list[Body], tensors: list[Value]
    ) -> None:
        self.memory.nodes.append(evolve(node, args=args, results=(), blocks=tuple(blocks)))
        for result, tensor in zip(node.results, tensors, strict=True):
            self.homes.settle(result, tensor)
