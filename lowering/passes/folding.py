"""Constant folding: computing at export what follows from constants alone."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from attrs import evolve

from multientry.lowering.ir import tuning
from multientry.lowering.ir.evaluate import can_evaluate, evaluate
from multientry.lowering.ir.graph import Function, Node, Op, Value, map_values, operands, pruned
from multientry.lowering.ir.writer import Writer, constant, hashable, rewrite

aten = torch.ops.aten


def fold(function: Function, folded: dict[Any, list[Value] | None]) -> Function:
    """`folded` holds the results for all methods, so that each is computed once."""

    def rule(writer: Writer, node: Node) -> Sequence[Value] | None:
        if not can_evaluate(node) or not all(result.is_static for result in node.results):
            return None
        inputs = {operand: _constant(writer, operand) for operand in operands(node.args)}
        if None in inputs.values() or not _is_worth_storing(writer, node, list(inputs)):
            return None
        key = hashable((node.op, node.args, node.result.dtype))
        if key not in folded:
            folded[key] = _results(node, inputs)
        return folded[key]

    function = evolve(function, body=pruned(function.body))
    return evolve(function, body=pruned(rewrite(function, rule).body))


def _constant(writer: Writer, operand: Any) -> Value | None:
    if isinstance(operand, sympy.Basic):
        return None
    fill = writer.producer(writer.unviewed(operand), aten.full.default)
    if fill is None or any(operands(fill.args)) or not operand.is_static:
        return operand if operand.data is not None else None
    if writer.ranges.nbytes(operand) > tuning.LARGEST_FOLDED_BYTES:
        return None
    return constant(torch.full(operand.shape, fill.args[1], dtype=operand.dtype))


def _is_worth_storing(writer: Writer, node: Node, inputs: list[Value]) -> bool:
    made = sum(result.numel for result in node.results)
    stored = sum(value.numel for value in inputs if value.data is not None)
    # A fill or a broadcast costs as little to run as to copy, and takes no room.
    if node.op in (aten.full.default, Op.VIEW, Op.TAKE):
        return bool(0 < made <= max(stored, 1))
    return (
        bool(made <= stored)
        or sum(map(writer.ranges.nbytes, node.results)) <= tuning.LARGEST_FOLDED_BYTES
    )


def _results(node: Node, inputs: dict[Value, Any]) -> list[Value] | None:
    try:
        results = evaluate(node, map_values(lambda value: inputs[value].data, node.args))
    except (IndexError, RuntimeError):  # It fails in the file too, if a call ever reaches it.
        return None
    names = tuple(dict.fromkeys(name for value in inputs for name in value.names))
    return [
        constant(data.to(result.dtype).reshape(result.shape), names)
        for data, result in zip(results, node.results, strict=True)
    ]
