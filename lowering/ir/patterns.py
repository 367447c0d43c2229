"""Recognising a few nodes that together compute something known."""

from typing import Any

import torch

from multientry.lowering.ir.evaluate import constant_cone
from multientry.lowering.ir.graph import Op, Value
from multientry.lowering.ir.writer import Writer
from multientry.lowering.upstream.kernels import by_name

aten = torch.ops.aten


def match(writer: Writer, value: Any, pattern: Any) -> dict[str, Any] | None:
    """What each name in the pattern stands for, if the pattern describes how `value` is made.

    A pattern is one of these:
    - `(operator, *patterns)`, for a node and its first arguments. Views of its result are skipped.
    - A list of patterns, of which the first that fits is taken.
    - A name, which fits anything, but the same wherever it recurs.
    - None, or a number, which also fits a constant with that one element.
    """
    return _match(writer, value, pattern, {})


def _match(writer: Writer, value: Any, pattern: Any, found: dict[str, Any]) -> Any:
    if isinstance(pattern, list):
        tries = (_match(writer, value, choice, found) for choice in pattern)
        return next((names for names in tries if names is not None), None)
    if isinstance(pattern, str):
        same = pattern not in found or _unviewed(writer, found[pattern]) is _unviewed(writer, value)
        return {pattern: value} | found if same else None
    if pattern is None:
        return found if value is None else None
    if not isinstance(pattern, tuple):
        return found if number_in(writer, value) == pattern else None
    node = writer.producer(_unviewed(writer, value), pattern[0])
    if node is None:
        return None
    for arg, part in zip(by_name(node.op, node.args).values(), pattern[1:], strict=False):
        if (found := _match(writer, arg, part, found)) is None:
            return None
    return found


def number_in(writer: Writer, operand: Any) -> Any:
    """The number that an operand always is, or None."""
    if not isinstance(operand, Value):
        return operand if isinstance(operand, int | float) else None
    cone = constant_cone(writer.producers, operand) if operand.numel == 1 else None
    return None if cone is None else cone.run().item()


def before_views_and_casts(writer: Writer, value: Value) -> Value:
    while (node := writer.producers.get(value)) and node.op in (Op.VIEW, aten._to_copy.default):
        value = node.args[0]
    return value


def _unviewed(writer: Writer, operand: Any) -> Any:
    return writer.unviewed(operand) if isinstance(operand, Value) else operand
