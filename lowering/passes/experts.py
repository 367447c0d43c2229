"""Mixtures of experts that cost their active experts.

`x @ weights[chosen]` copies a matrix for each token. Here each expert that was chosen multiplies
all of its tokens at once, by weights that stay where they are and that a delegate can pack.
"""

import math
from collections.abc import Callable, Sequence

import torch
from attrs import evolve, frozen

from multientry.lowering.ir import tuning
from multientry.lowering.ir.evaluate import constant_cone
from multientry.lowering.ir.graph import Body, Function, Node, Op, Value, pruned
from multientry.lowering.ir.sizes import Number, equal, plain, quotient
from multientry.lowering.ir.writer import Writer, rewrite

aten = torch.ops.aten


@frozen(eq=False)
class _Chosen:
    """The matrices `table[index]`, where `table` has a flat row for each expert."""

    table: Value
    index: Value


def group_by_expert(function: Function) -> Function:
    return evolve(function, body=pruned(rewrite(function, _rule).body))


def _rule(writer: Writer, node: Node) -> Sequence[Value] | None:
    if node.op is not Op.MATMUL:
        return None
    left, right, transposed, bias = node.args
    if chosen := _chosen(writer, right):
        product = _product(writer, left, right, transposed, chosen, node.result.shape[:-2])
    elif chosen := _chosen(writer, left):
        x = right if transposed else writer.transpose(right)
        product = _product(writer, x, left, True, chosen, node.result.shape[:-2])
        product = product and writer.transpose(product)
    else:
        return None
    if product is None:
        return None
    return [product if bias is None else writer.pointwise(aten.add.Tensor, product, bias)]


def _chosen(writer: Writer, operand: Value) -> _Chosen | None:
    node = writer.producer(_before_widening(writer, operand), aten.index_select.default)
    if node is None or not all(isinstance(size, int) for size in operand.shape[-2:]):
        return None
    table, dim, index = node.args
    is_half = table.dtype in (torch.float16, torch.bfloat16)
    is_exact = operand.dtype == (torch.float32 if is_half else table.dtype)
    if not (is_exact and table.is_static and math.prod(table.shape[:dim]) == 1):
        return None
    count, size = table.shape[dim], math.prod(table.shape[dim + 1 :])
    is_worthwhile = 1 < count <= tuning.MOST_EXPERTS and size >= tuning.SMALLEST_EXPERT
    if not is_worthwhile or constant_cone(writer.producers, table) is None:
        return None
    return _Chosen(writer.view(table, (count, size)), index)


def _before_widening(writer: Writer, value: Value) -> Value:
    """Skips one cast. A second may have rounded the weights on their way."""
    cast = writer.producer(writer.unviewed(value), aten._to_copy.default)
    return writer.unviewed(cast.args[0] if cast else value)


def _product(
    writer: Writer,
    x: Value,
    weights: Value,
    transposed: bool,
    chosen: _Chosen,
    batch: Sequence[int],
) -> Value | None:
    """`x @ weights`, where a matrix of `weights` may stack the rows of several experts."""
    (slots,), size = chosen.index.shape, chosen.table.shape[1]
    stacked, height = quotient(math.prod(weights.shape[-2:]), size), x.shape[-2]
    inputs, matrices = x.shape[-1], math.prod(batch)
    if not stacked or (stacked > 1 and not transposed) or not equal(matrices * stacked, slots):
        return None
    if not isinstance(inputs, int) or size % inputs or 0 in (*x.shape, slots):
        return None
    outputs = size // inputs
    x = writer.view(writer.expand(x, (*batch, height, inputs)), (matrices, 1, height, inputs))
    x = writer.view(writer.expand(x, (matrices, stacked, height, inputs)), (slots, height, inputs))

    def multiply(rows: Value, expert: int) -> Value:
        shape = (outputs, inputs) if transposed else (inputs, outputs)
        matrix = writer.view(writer.narrow(chosen.table, 0, expert, 1), shape)
        return writer.matmul(rows, writer.cast(matrix, rows.dtype), transposed)

    result = _for_each_expert(writer, x, outputs, chosen, multiply)
    result = writer.permute(writer.view(result, (matrices, stacked, height, outputs)), [0, 2, 1, 3])
    return writer.view(result, (*batch, height, stacked * outputs))


def _for_each_expert(
    writer: Writer, x: Value, outputs: int, chosen: _Chosen, multiply: Callable[[Value, int], Value]
) -> Value:
    """A loop whose every turn serves the lowest expert that still has slots waiting."""
    slots, experts = x.shape[0], chosen.table.shape[0]
    waiting, made = Value(torch.int64, (slots,)), Value(x.dtype, (*x.shape[:2], outputs))
    done = writer.scalar(experts, torch.int64)

    def lowest(index: Value) -> Value:
        return writer.call(aten.min.default, index, dtype=torch.int64, shape=())

    with writer.block() as nodes:
        is_served = writer.pointwise(aten.eq.Tensor, waiting, lowest(waiting), dtype=torch.bool)
        count = writer.ranges.new_symbol(1, max(writer.ranges.upper(slots), 1))
        places = writer.call(aten.nonzero.default, is_served, dtype=torch.int64, shape=(count, 1))
        writer.node(Op.SIZE, [places, 0], [count])
        places, shape = writer.view(places, (count,)), (count, *x.shape[1:])
        rows = writer.call(aten.index_select.default, x, 0, places, dtype=x.dtype, shape=shape)
        expert = writer.item(lowest(waiting), 0, experts - 1)
        part = _switch(writer, expert, range(experts), lambda number: multiply(rows, number))
        put = (aten.index_put_.default, made, (places,), part, False)
        filled = writer.call(*put, dtype=made.dtype, shape=made.shape, overwrites=(0,))
        rest = writer.pointwise(aten.where.self, is_served, done, waiting)
        again = writer.pointwise(aten.lt.Tensor, lowest(rest), done, dtype=torch.bool)
    body = Body(tuple(nodes), (again, rest, filled), (waiting, made))
    has_slots = writer.full((), plain(slots > 0), torch.bool)
    start = [has_slots, writer.cast(chosen.index, torch.int64), writer.full(made.shape, 0, x.dtype)]
    turns = min(experts, writer.ranges.upper(slots))
    finals = [evolve(waiting), evolve(made)]
    return writer.node(Op.LOOP, start, finals, blocks=(body,), turns=turns).results[1]


def _switch(writer: Writer, number: Number, cases: range, make: Callable[[int], Value]) -> Value:
    if len(cases) == 1:
        return make(cases[0])
    lower, upper = cases[: len(cases) // 2], cases[len(cases) // 2 :]
    return writer.choose(
        number < upper[0],
        lambda: _switch(writer, number, lower, make),
        lambda: _switch(writer, number, upper, make),
    )
