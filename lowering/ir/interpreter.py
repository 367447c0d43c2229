"""Running a function on eager tensors. It takes the graph of any stage before partitioning."""

import operator
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from multientry.lowering.ir.arithmetic import OPERATIONS
from multientry.lowering.ir.evaluate import evaluate
from multientry.lowering.ir.graph import Body, Function, Node, Op, Value, operands
from multientry.lowering.ir.sizes import plain
from multientry.state.errors import Refusal

# The tensor of each value and the number of each symbol. Each run of a block has its own scope.
Scope = ChainMap[Any, Any]
Watcher = Callable[[Node, Scope], None]

_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def interpret(
    function: Function,
    arguments: Sequence[Tensor],
    state: Mapping[str, Tensor],
    watch: Watcher = lambda node, scope: None,
) -> list[Any]:
    """Returns the function's results, and writes what it stores to `state` and `arguments`.

    `state` holds each block by name. A failed check raises `Refusal`, with nothing written.
    `watch` is called after each node.
    """
    body = function.body
    stores = [node.args for node in body.nodes if node.op is Op.STORE]
    given = dict(zip(body.parameters, arguments, strict=True))
    for value in (*body.captures(), *(target for target, _ in stores)):
        if value not in given and value.data is None:
            given[value] = state[value.names[0]]
    # A result may be a view of an input, so the graph works on copies that no store changes.
    scope = ChainMap({v: x.clone(memory_format=torch.contiguous_format) for v, x in given.items()})
    try:
        results = _run_block(body, scope, watch)
    except Refusal as refusal:
        raise refusal.located(function.name, "") from None
    for target, final in stores:
        given[target].copy_(resolved(final, scope).reshape(given[target].shape))
    return results


def resolved(arg: Any, scope: Scope) -> Any:
    """An argument of a node, with tensors in place of values and numbers in place of symbols."""
    if isinstance(arg, Value):
        return scope[arg] if arg.data is None else arg.data
    if isinstance(arg, tuple):
        return tuple(resolved(item, scope) for item in arg)
    if not isinstance(arg, sympy.Basic):
        return arg
    if arg.is_Symbol:
        return scope[arg]
    # sympy refuses to compare NaN, so conditions are worked out in Python.
    if arg.is_Relational:
        return _COMPARISONS[arg.rel_op](*resolved(arg.args, scope))
    if isinstance(arg, sympy.logic.boolalg.BooleanFunction):
        return bool(arg.func(*map(bool, resolved(arg.args, scope))))
    return plain(arg.xreplace({s: sympy.sympify(scope[s]) for s in arg.free_symbols}))


def _run_block(block: Body, scope: Scope, watch: Watcher) -> list[Any]:
    for node in block.nodes:
        if node.op is not Op.STORE:
            scope.update(zip(node.results, _run_node(node, scope, watch), strict=True))
        watch(node, scope)
    return list(resolved(block.results, scope))


def _run_node(node: Node, scope: Scope, watch: Watcher) -> Sequence[Any]:
    args = resolved(node.args, scope)
    match node.op:
        case Op.SIZE:
            return [args[0].shape[args[1]]]
        case Op.ITEM:
            return [args[0].item()]
        case Op.LET:
            return args
        case Op.SCALAR:
            return [OPERATIONS[args[0]](*args[1:])]
        case Op.ASSERT:
            if not args[0]:
                raise _refusal(node)
            return []
        case Op.COND:
            return _run_block(node.blocks[0 if args[0] else 1], scope.new_child(), watch)
        case Op.LOOP:
            (body,), (again, *carried) = node.blocks, args
            while again:
                turn = scope.new_child(dict(zip(body.parameters, carried, strict=True)))
                again, *carried = _run_block(body, turn, watch)
            return carried
    try:
        results = evaluate(node, args)
    except (IndexError, RuntimeError):
        if node.check is None:
            raise
        raise _refusal(node) from None
    return [_as_declared(*pair, scope) for pair in zip(results, node.results, strict=True)]


def _as_declared(tensor: Tensor, value: Value, scope: Scope) -> Tensor:
    """A kernel writes into a tensor of the declared dtype and shape, whatever eager would give."""
    is_known = all(symbol in scope for symbol in operands(value.shape))
    return tensor.to(value.dtype).reshape(
        resolved(value.shape, scope) if is_known else tensor.shape
    )


def _refusal(node: Node) -> Refusal:
    assert node.check is not None
    return Refusal(f"refused the call: {node.check.message}", line=node.check.line)
