"""What the way that an index or a bound is made proves about its value."""

from typing import Any

import sympy
import torch

from multientry.lowering.capture.tensors.recorder import Recorder
from multientry.lowering.ir.graph import Op, Value
from multientry.lowering.ir.sizes import Number, Ranges, plain
from multientry.lowering.ir.writer import Writer
from multientry.lowering.upstream.symbolic import Max, Min
from multientry.lowering.upstream.tracing import untraced

aten = torch.ops.aten
_MOVERS = (Op.VIEW, Op.TAKE, aten.index_select.default, aten.gather.default)
# Each gives positions as its last result. The number is that of its argument `dim`.
_FINDERS = {aten.topk.default: 2, aten.max.dim: 1, aten.min.dim: 1}
_FINDERS |= {aten.argmax.default: 1, aten.argmin.default: 1}
_SIGNS = {aten.add.Tensor: 1, aten.sub.Tensor: -1}


def holds_positions(writer: Writer, index: Value, size: Number) -> bool:
    """Whether every element is certain to be in `range(size)`.

    Such an index needs no check. One that follows from a cache, as a choice of experts does, would
    have to be checked before the write to that cache, at the cost of a copy.
    """
    count = position_count(writer, index)
    return count is not None and writer.ranges.at_most(count, size)


def position_count(writer: Writer, index: Value) -> Number | None:
    """A size that every element is a position in, if the way that they are made shows one."""
    node, at_most = writer.producers.get(index), writer.ranges.at_most
    if node is None or index.dtype != torch.int64:
        return None
    if node.op in _MOVERS:
        return position_count(writer, node.args[0])
    if node.op in _FINDERS and index is node.results[-1]:
        x, dim = node.args[0], node.args[_FINDERS[node.op]]
        return x.numel if dim is None or not x.shape else x.shape[dim]
    if node.op is aten.arange.start_step:
        start, end, step = node.args[:3]
        return end - step + 1 if at_most(0, start) and at_most(1, step) else None
    number = node.args[1] if node.op is aten.full.default else None
    return number + 1 if type(number) is int and number >= 0 else None


def distance(recorder: Recorder, start: Any, end: Any) -> Any:
    """`end - start`, without the tensor that both may come from, as in `x[p : p + 1]`."""
    difference = sympy.sympify(plain(end - start))
    unknowns: dict[Value, sympy.Dummy] = {}

    def number(value: Value) -> Any:
        value = recorder.writer.unviewed(value)
        node = recorder.writer.producers.get(value)
        if value.data is not None and value not in recorder.memories:
            with untraced():
                return value.data.item()
        if node is None or value.dtype not in (torch.int64, torch.int32):
            return unknown(value)
        if node.op is aten.full.default:
            return node.args[1]
        if node.op in _SIGNS and node.args[2:] in ((), (1,)):
            return number(node.args[0]) + _SIGNS[node.op] * number(node.args[1])
        return unknown(value)

    def unknown(value: Value) -> sympy.Dummy:
        return unknowns.setdefault(value, sympy.Dummy())

    items = {s: recorder.writer.producer(s, Op.ITEM) for s in difference.free_symbols}
    if sum(item is not None for item in items.values()) < 2:
        return end - start
    found = sympy.expand(difference.xreplace({s: number(n.args[0]) for s, n in items.items() if n}))
    if not found.is_integer or found.has(sympy.Dummy):
        return end - start
    return recorder.symbols.symint(plain(found))


def span_bounds(ranges: Ranges, start: Number, end: Number) -> tuple[Any, Any]:
    """Those of `end - start`, also where one is clamped, as in `x[max(p - 4, 0) : p]`."""
    if isinstance(start, Max):
        parts = [span_bounds(ranges, each, end) for each in start.args]
    elif isinstance(end, Min):
        parts = [span_bounds(ranges, start, each) for each in end.args]
    else:
        return ranges.bounds(end - start)
    return min(low for low, _ in parts), min(high for _, high in parts)
