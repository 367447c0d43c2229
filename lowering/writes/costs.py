"""What a placed method reads, writes and copies."""

from collections.abc import Collection

import torch

from multientry.lowering.graph import Node, Op, Value, values, walk
from multientry.lowering.writes.placement import Placed
from multientry.state.reports import Cost

aten = torch.ops.aten
_PARTIAL_WRITES = (aten.index_put_.default, aten.index_put.default)
_FREE = (Op.VIEW, Op.RESIZE, Op.SIZE, Op.ITEM, Op.LET, Op.ASSERT, Op.COND, Op.LOOP)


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
    """Both sides of a branch count, and one turn of a loop."""
    nbytes = placed.ranges.nbytes
    work = [node for node in walk(placed.body) if node.op not in _FREE and node.check is None]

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
        written=sum(map(written, work)),
        copied=sum(nbytes(node.result) for node in work if is_copy(node)),
        scratch=scratch,
        delegated_operators=sum(node.args[0].operators for node in work if node.op is Op.DELEGATE),
        kernel_operators=sum(node.op is not Op.DELEGATE for node in work),
        copies=placed.copies,
    )
