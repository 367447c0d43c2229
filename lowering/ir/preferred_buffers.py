"""The buffer that each value is best computed in, which is the one that it must end up in."""

from collections.abc import Callable
from typing import Any

from multientry.lowering.ir.graph import Body, Node, Op, Value, is_pointwise, values, view_roots
from multientry.lowering.ir.sizes import equal


class PreferredBuffers:
    """Maps a value to a destination: state, an argument, or the result of a branch or loop.

    The preference passes back to each operand that a node can turn into the value in place.
    """

    def __init__(self, body: Body) -> None:
        self.root: Callable[[Any], Any] = view_roots(body)
        stores = [node.args for node in body.nodes if node.op is Op.STORE]
        self._stored = {target for target, _ in stores}
        self._preferred: dict[Value, Value] = {}
        self._read_later: set[Value] = set()
        for target, final in stores:
            self._prefer(final, target)
        self._visit(body)

    def of(self, value: Value) -> Value | None:
        return self._preferred.get(self.root(value))

    def overwritten_by(self, node: Node) -> set[Value]:
        """The values that a node would like to write over."""
        if node.op is Op.STORE:
            return {node.args[0]}
        overwritten = {self.root(node.args[index]) for index in node.overwrites}
        if node.op is not Op.VIEW:
            targets = {
                self._preferred[result] for result in node.results if result in self._preferred
            }
            reads = map(self.root, node.reads()) if targets else ()
            overwritten |= targets | {
                value for value in reads if self._preferred.get(value) in targets
            }
        return overwritten

    def _prefer(self, value: Value, destination: Value | None) -> None:
        earlier = self.of(value)
        is_better = earlier is None or (destination in self._stored and earlier not in self._stored)
        if destination is not None and is_better:
            self._preferred[self.root(value)] = destination

    def _visit(self, block: Body) -> None:
        self._read_later.update(map(self.root, values(block.results)))
        for node in reversed(block.nodes):
            if node.blocks:
                self._visit_control(node)
            for index, version in zip(node.overwrites, node.results, strict=False):
                self._prefer(node.args[index], self.of(version))
            if is_pointwise(node) and (destination := self.of(node.result)):
                for operand in values(node.args):
                    if (
                        same_size(operand, node.result)
                        and self.root(operand) not in self._read_later
                    ):
                        self._prefer(operand, destination)
            if node.op is not Op.VIEW:
                self._read_later.update(map(self.root, values(node.args)))

    def _visit_control(self, node: Node) -> None:
        for result in node.results:
            if not fits(result, self.of(result) or result):
                del self._preferred[result]
            self._prefer(result, result)
        sources = [block.results for block in node.blocks]
        if node.op is Op.LOOP:
            sources = [node.args[1:], sources[0][1:]]
        for source in sources:
            for value, result in zip(source, node.results, strict=True):
                self._prefer(value, self.of(result))
        for block in node.blocks:
            self._visit(block)


def same_size(one: Value, other: Value) -> bool:
    return one.dtype == other.dtype and equal(one.numel, other.numel)


def fits(value: Value, destination: Value) -> bool:
    """Whether a value can be made there. A dynamic tensor has no size to view until it is made."""
    both_static = value.is_static and destination.is_static
    return same_size(value, destination) and (both_static or value.shape == destination.shape)
