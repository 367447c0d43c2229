"""Checking that a function is well formed. The tests do this after every stage of every export.

Two sizes count as different only if they can never be equal, because a check earlier in the graph
may have shown that two symbols are the same.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch

from multientry.lowering.ir.graph import Body, Function, Node, Op, Value, operands, values
from multientry.lowering.ir.printer import Printer
from multientry.lowering.ir.sizes import Number, Shape, broadcast
from multientry.lowering.ir.strides import extent
from multientry.lowering.upstream.operators import schema_of
from multientry.state.errors import Error


class InvalidGraph(Error):
    pass


class _Violation(Exception):
    """`rule` may have a {} for the `operand` that breaks it."""

    def __init__(self, rule: str, operand: Any = None) -> None:
        self.rule, self.operand = rule, operand
        self.node: Node | None = None


def verify_graph(stage: str, function: Function) -> None:
    """Raises `InvalidGraph` at the first node that breaks a rule. This is an observer."""
    try:
        _check_block(function.body, set())
        _check_stores(function.body)
    except _Violation as violation:
        printer, node = Printer(function), violation.node
        # Printing it all gives each value the number that it has in a dump.
        list(printer.function())
        rule = violation.rule.format(printer.argument(violation.operand))
        raise InvalidGraph(
            f"The graph is invalid after the stage {stage!r}: {rule}."
            + (f"\n  {printer.node(node)}" if node else ""),
            "This is a bug in multientry. Set MULTIENTRY_DUMP to a folder to see each graph.",
            method=function.name,
            line=node.line if node else "",
        ) from None


def _require(holds: Any, rule: str, operand: Any = None) -> None:
    if not holds:
        raise _Violation(rule, operand)


def _check_block(block: Body, visible: set[Any]) -> None:
    """What a block defines ends with it, so a later block or node may define the same again."""
    _define(block.parameters, visible)
    for node in block.nodes:
        try:
            _check_node(node, visible)
        except _Violation as violation:
            violation.node = violation.node or node
            raise
    _use(operands(block.results), visible)
    visible.difference_update(block.parameters, *(node.results for node in block.nodes))


def _check_node(node: Node, visible: set[Any]) -> None:
    blocks = {Op.COND: 2, Op.LOOP: 1}.get(node.op, 0)
    _require(len(node.blocks) == blocks, "the node must have {} blocks", blocks)
    for block in node.blocks:
        _require(all(n.op is not Op.STORE for n in block.nodes), "a store is inside a block")
        _check_block(block, visible)
    _use(node.reads(), visible)
    _define(node.results, visible)
    try:
        _RULES.get(node.op, _call)(node, *node.args)
        for place, index in enumerate(node.overwrites):
            _same_type(node.results[place], node.args[index])
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise _Violation("its arguments or results are not those of its operator") from error


def _define(results: Iterable[Any], visible: set[Any]) -> None:
    for result in results:
        _require(isinstance(result, Value | sympy.Symbol), "{} is no value or symbol", result)
        _require(result not in visible, "{} is defined twice", result)
        _require(getattr(result, "data", None) is None, "{} is a constant and a result", result)
        visible.add(result)


def _use(used: Iterable[Any], visible: set[Any]) -> None:
    for operand in used:
        if operand in visible:
            continue
        if isinstance(operand, Value) and (data := operand.data) is not None:
            is_true = (data.dtype, data.shape) == (operand.dtype, operand.shape)
            _require(is_true, "the data of {} has another dtype or shape", operand)
        else:
            _require(_is_state(operand), "{} is used where it is not defined", operand)


def _is_state(operand: Any) -> bool:
    return isinstance(operand, Value) and operand.data is None and bool(operand.names)


def _check_stores(body: Body) -> None:
    stored = set()
    for target in (node.args[0] for node in body.nodes if node.op is Op.STORE):
        is_writable = _is_state(target) or target in body.parameters
        _require(is_writable, "{} is stored to, but it is neither state nor an argument", target)
        _require(target not in stored, "{} is stored to twice", target)
        stored.add(target)


def _differ(left: Number, right: Number) -> bool:
    return left != right and (isinstance(gap := left - right, int) or bool(gap.is_number and gap))


def _has_type(value: Value, dtype: torch.dtype, shape: Shape) -> None:
    _require(value.dtype == dtype, f"{{}} must have dtype {dtype}", value)
    is_other = len(value.shape) != len(shape) or any(map(_differ, value.shape, shape))
    _require(not is_other, "the shape must be {}", tuple(shape))


def _same_type(value: Value, like: Value) -> None:
    _has_type(value, like.dtype, like.shape)


def _broadcasts(value: Value, shape: Shape) -> None:
    pairs = zip(reversed(value.shape), reversed(shape), strict=False)
    fits = len(value.shape) <= len(shape) and not any(n != 1 and _differ(n, to) for n, to in pairs)
    _require(fits, "{} does not broadcast to the result", value)


def _is_condition(arg: Any) -> None:
    if isinstance(arg, Value):
        _require(arg.dtype == torch.bool and not _differ(arg.numel, 1), "{} is not one bool", arg)
    else:
        _require(isinstance(arg, bool | sympy.logic.boolalg.Boolean), "{} is no condition", arg)


def _view(node: Node, x: Value, shape: Shape) -> None:
    _has_type(node.result, x.dtype, shape)
    _require(not _differ(x.numel, math.prod(shape)), "the view changes the number of elements")


def _take(node: Node, x: Value, sizes: Shape, strides: Shape, offset: Number) -> None:
    _has_type(node.result, x.dtype, sizes)
    axes = list(zip(sizes, strides, strict=True))
    if all(isinstance(n, int) for n in (x.numel, offset, *sizes, *strides)) and 0 not in sizes:
        _require(0 <= offset < x.numel - extent(axes), "the node reads outside {}", x)


def _matmul(node: Node, left: Value, right: Value, transposed: bool, bias: Value | None) -> None:
    inner, columns = reversed(right.shape[-2:]) if transposed else right.shape[-2:]
    _require(not _differ(left.shape[-1], inner), "the inner sizes of the product differ")
    batch = broadcast(left.shape[:-2], right.shape[:-2])
    _broadcasts(right, (*batch, *right.shape[-2:]))
    for operand in values((left, right, bias)):
        _has_type(node.result, operand.dtype, (*batch, left.shape[-2], columns))
    if bias is not None:
        _broadcasts(bias, node.result.shape)


def _attention(node: Node, query: Value, key: Value, value: Value, mask: Any, _scale: Any) -> None:
    _has_type(key, query.dtype, (*query.shape[:-2], value.shape[-2], query.shape[-1]))
    _has_type(node.result, value.dtype, (*query.shape[:-1], value.shape[-1]))
    if mask is not None:
        _broadcasts(mask, (*query.shape[:-1], key.shape[-2]))


def _defines_a_symbol(node: Node, *_args: Any) -> None:
    (result,) = node.results
    _require(isinstance(result, sympy.Symbol), "{} must be a symbol", result)


def _size(node: Node, x: Value, dim: int) -> None:
    _defines_a_symbol(node)
    _require(0 <= dim < len(x.shape), "{} has no such dimension", x)


def _item(node: Node, x: Value) -> None:
    _defines_a_symbol(node)
    _require(not _differ(x.numel, 1), "{} must have one element", x)


def _assert(node: Node, condition: Any) -> None:
    _is_condition(condition)
    _require(node.check is not None, "the assertion has no message")


def _passes(given: Sequence[Any], received: Sequence[Value]) -> None:
    _require(len(given) == len(received), "{} values must be passed on", len(received))
    for value, receiver in zip(given, received, strict=True):
        # A size that a branch or a loop decides is a symbol of its own.
        sizes = zip(value.shape, receiver.shape, strict=False)
        shape = [own if isinstance(size, sympy.Symbol) else size for own, size in sizes]
        _has_type(value, receiver.dtype, (*shape, *receiver.shape[len(shape) :]))


def _cond(node: Node, condition: Any) -> None:
    _is_condition(condition)
    for branch in node.blocks:
        _require(not branch.parameters, "a branch has parameters")
        _passes(branch.results, node.results)


def _loop(node: Node, condition: Any, *initial: Value) -> None:
    (body,) = node.blocks
    _is_condition(condition)
    _is_condition(body.results[0])
    for carried in (initial, body.results[1:], node.results):
        _passes(carried, body.parameters)


def _delegate(node: Node, delegate: Any, _inputs: tuple[Value, ...]) -> None:
    _require(len(delegate.shareable) == len(node.results), "the delegate has other outputs")


def _store(node: Node, target: Value, final: Value) -> None:
    _require(target.dtype == final.dtype, f"{{}} must have dtype {target.dtype}", final)
    _require(not _differ(target.numel, final.numel), "{} does not fill its target", final)


def _call(node: Node, *args: Any) -> None:
    _require(not isinstance(node.op, Op), "only memory planning may write this operator")
    _require(len(args) <= len(schema_of(node.op).arguments), "the node has too many arguments")
    _require(all(isinstance(r, Value) for r in node.results), "an operator defines a symbol")
    # A list would hide its values from every pass, and a tensor would not be stored in the file.
    _require(not any(isinstance(a, list | torch.Tensor) for a in args), "an argument is not IR")


_RULES: dict[Any, Callable[..., None]] = {
    Op.VIEW: _view,
    Op.TAKE: _take,
    Op.MATMUL: _matmul,
    Op.ATTENTION: _attention,
    Op.SIZE: _size,
    Op.ITEM: _item,
    Op.LET: _defines_a_symbol,
    Op.SCALAR: _defines_a_symbol,
    Op.ASSERT: _assert,
    Op.COND: _cond,
    Op.LOOP: _loop,
    Op.DELEGATE: _delegate,
    Op.STORE: _store,
}
