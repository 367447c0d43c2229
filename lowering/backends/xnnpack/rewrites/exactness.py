"""The values that must round as in eager, because a step follows that could tip over.

`(x.log2()).floor()` needs the logarithm of 8 to be 3, and not the float below it.
"""

import torch

from multientry.lowering.ir.graph import Body, Node, Op, Value, is_pointwise, values

aten = torch.ops.aten
_STEPS = (aten.floor, aten.ceil, aten.round, aten.trunc, aten.fmod)
_MOVES = (Op.VIEW, Op.TAKE, aten.cat.default, aten.index_select.default)


def exact_values(block: Body, found: set[Value]) -> set[Value]:
    """Adds to `found` all that leads to a step, element by element."""
    for node in reversed(block.nodes):
        for inner in node.blocks:
            if node.op is Op.COND and not found.isdisjoint(node.results):
                found.update(values(inner.results))
            exact_values(inner, found)
        passes_on = is_pointwise(node) or node.op in _MOVES
        if _is_step(node) or (passes_on and node.result in found):
            found.update(x for x in values(node.args) if x.dtype.is_floating_point)
    return found


def _is_step(node: Node) -> bool:
    if node.op is Op.ITEM or getattr(node.op, "overloadpacket", None) in _STEPS:
        return True
    if not is_pointwise(node) or node.result.dtype.is_floating_point:
        return False
    # Rounding changes neither a sign nor whether a number is finite.
    return node.op not in (aten.isnan.default, aten.isinf.default) and not (
        len(node.args) == 2 and isinstance(node.args[1], int | float) and node.args[1] in _SAFE
    )


_SAFE = (0, torch.inf, -torch.inf)
