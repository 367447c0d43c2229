"""What a placed method reads, writes and copies."""

from collections.abc import Collection, Iterator

import torch

from multientry.lowering.ir.graph import Body, Node, Op, Value, values, walk
from multientry.lowering.ir.placed import Placed
from multientry.state.reports import Cost

aten = torch.ops.aten
_PARTIAL_WRITES = (aten.index_put_.default, aten.index_put.default)
_FREE = (Op.VIEW, Op.RESIZE, Op.SIZE, Op.ITEM, Op.LET, Op.SCALAR, Op.ASSERT, Op.COND, Op.LOOP)


def touched(placed: Placed) -> set[Value]:
    """The owners of all memory that a method uses."""
    used = [x for node in walk(placed.body) for x in values((node.args, node.results))]
    return {*map(placed.owner, used + values(placed.body.results)), *placed.stored}


def read(placed: Placed) -> set[Value]:
    """The owners of the memory whose contents a method depends on."""
    used = values(placed.body.results)
    for node in walk(placed.body):
        if node.op is not Op.VIEW:
            used += values(node.args[1:] if node.op is aten.index_put_.default else node.args)
    return set(map(placed.owner, used))


def cost(placed: Placed, state: Collection[Value], scratch: int) -> Cost:
    """Both sides of a branch count. A loop's body counts once if its turns have no bound."""
    nbytes = placed.ranges.nbytes
    work = dict(_work(placed.body, 1))

    def written(node: Node) -> int:
        in_state = [result for result in node.results if placed.owner(result) in state]
        return (
            nbytes(node.args[2])
            if in_state and node.op in _PARTIAL_WRITES
            else sum(map(nbytes, in_state))
        )

    def is_copy(node: Node) -> bool:
        is_read = node.op in (Op.TAKE, aten.index_select.default)
        return node.op is Op.COPY or (is_read and placed.owner(node.args[0]) in state)

    return Cost(
        written=sum(written(node) * times for node, times in work.items()),
        copied=sum(nbytes(node.result) * times for node, times in work.items() if is_copy(node)),
        scratch=scratch,
        delegated_operators=sum(node.args[0].operators for node in work if node.op is Op.DELEGATE),
        kernel_operators=sum(node.op is not Op.DELEGATE for node in work),
        copies=placed.copies,
    )


def _work(block: Body, times: int) -> Iterator[tuple[Node, int]]:
    for node in block.nodes:
        if node.op not in _FREE and node.check is None:
            yield node, times
        for inner in node.blocks:
            yield from _work(inner, times * node.turns)
