"""Giving each scratch tensor an offset. Tensors that are never live together share bytes."""

import bisect
from collections.abc import Collection

from multientry.lowering.ir.graph import Body, Op, Value, values, walk
from multientry.lowering.ir.placed import Placed, Plan
from multientry.state.layout import ALIGNMENT, OVERREAD, aligned


def plan(placed: Placed, state: Collection[Value]) -> Plan:
    """A method with checks keeps the first bytes for the number of the one that fails."""
    lives = {
        owner: life
        for owner, life in _lives(placed).items()
        if owner.data is None and owner not in state and owner not in placed.lent
    }
    sizes = {owner: placed.ranges.nbytes(owner) for owner in lives}
    for output in values(placed.body.results):
        # A view that is an output is planned too, and its bounds may be looser than its owner's.
        if (owner := placed.owner(output)) in sizes:
            sizes[owner] = max(sizes[owner], placed.ranges.nbytes(output))
    floor = ALIGNMENT if any(node.check for node in walk(placed.body)) else 0
    offsets, end = dict.fromkeys(lives, 0), floor
    # The start, the end and the last moment of each tensor that may still be live, by address.
    occupied: list[tuple[int, int, int]] = []
    for owner, (first, last) in lives.items():
        if size := aligned(sizes[owner]):
            occupied = [entry for entry in occupied if entry[2] >= first]
            offset = offsets[owner] = _tightest_gap(occupied, size, floor)
            bisect.insort(occupied, (offset, offset + size, last))
            end = max(end, offset + size)
    return Plan(offsets, end + OVERREAD if lives or floor else 0)


def _tightest_gap(occupied: list[tuple[int, int, int]], size: int, floor: int) -> int:
    ends = [floor, *(end for _, end, _ in occupied)]
    gaps = [(start - end, end) for (start, _, _), end in zip(occupied, ends, strict=False)]
    return min((gap for gap in gaps if gap[0] >= size), default=(0, ends[-1]))[1]


def _lives(placed: Placed) -> dict[Value, tuple[int, int]]:
    """The first and the last moment at which each memory is used, in the order of the first."""
    lives: dict[Value, tuple[int, int]] = {}
    clock = 0

    def use(tensors: list[Value]) -> None:
        nonlocal clock
        clock += 1
        for owner in map(placed.owner, tensors):
            lives[owner] = (lives.get(owner, (clock,))[0], clock)

    def visit(block: Body) -> None:
        for node in block.nodes:
            use(values((node.args, node.results)))
            start = clock
            for inner in node.blocks:
                visit(inner)
            if node.op is Op.LOOP:
                use([owner for owner, (first, last) in lives.items() if first <= start <= last])

    use(list(placed.body.parameters))
    visit(placed.body)
    use(values(placed.body.results))
    return lives
