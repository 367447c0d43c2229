"""Memory planning: an offset for each scratch tensor, reusing the bytes of those that are dead."""

import bisect
from collections.abc import Collection

from multientry.lowering.ir.graph import Body, Op, Value, values, walk
from multientry.lowering.ir.placed import Placed, Plan
from multientry.lowering.memory.size_checks import check_scratch
from multientry.state.layout import ALIGNMENT, OVERREAD, aligned


def plan(placed: Placed, state: Collection[Value]) -> Plan:
    """Places the tensors in the order of their first use, each in the smallest gap that fits.

    If the method has checks, the arena's first bytes are kept for the number of the one that fails.
    """
    live_ranges = {
        owner: span
        for owner, span in _live_ranges(placed).items()
        if owner.data is None and owner not in state and owner not in placed.lent
    }
    sizes = {owner: placed.ranges.nbytes(owner) for owner in live_ranges}
    for output in values(placed.body.results):
        # A view that is an output is planned too, and its bounds may be looser than its owner's.
        if (owner := placed.owner(output)) in sizes:
            sizes[owner] = max(sizes[owner], placed.ranges.nbytes(output))
    floor = ALIGNMENT if any(node.check for node in walk(placed.body)) else 0
    offsets, end = dict.fromkeys(live_ranges, 0), floor
    # The start, the end and the last use of each tensor that may be live, sorted by address.
    occupied: list[tuple[int, int, int]] = []
    for owner, (first, last) in live_ranges.items():
        if size := aligned(sizes[owner]):
            occupied = [entry for entry in occupied if entry[2] >= first]
            offset = offsets[owner] = _best_fit(occupied, size, floor)
            bisect.insort(occupied, (offset, offset + size, last))
            end = max(end, offset + size)
    scratch = Plan(offsets, end + OVERREAD if live_ranges or floor else 0)
    check_scratch(placed, scratch)
    return scratch


def _best_fit(occupied: list[tuple[int, int, int]], size: int, floor: int) -> int:
    ends = [floor, *(end for _, end, _ in occupied)]
    gaps = [(start - end, end) for (start, _, _), end in zip(occupied, ends, strict=False)]
    return min((gap for gap in gaps if gap[0] >= size), default=(0, ends[-1]))[1]


def _live_ranges(placed: Placed) -> dict[Value, tuple[int, int]]:
    """The live range of each owner, as its first and last use. They are in order of first use."""
    live_ranges: dict[Value, tuple[int, int]] = {}
    clock = 0

    def use(tensors: list[Value]) -> None:
        nonlocal clock
        clock += 1
        for owner in map(placed.owner, tensors):
            live_ranges[owner] = (live_ranges.get(owner, (clock,))[0], clock)

    def visit(block: Body) -> None:
        for node in block.nodes:
            use(values((node.args, node.results)))
            start = clock
            for inner in node.blocks:
                visit(inner)
            if node.op is Op.LOOP:
                # The next turn needs whatever the loop uses from before it.
                use(
                    [
                        owner
                        for owner, (first, last) in live_ranges.items()
                        if first <= start <= last
                    ]
                )

    use(list(placed.body.parameters))
    visit(placed.body)
    use(values(placed.body.results))
    return live_ranges
