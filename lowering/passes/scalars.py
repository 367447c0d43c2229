"""Arithmetic on Python numbers that ExecuTorch's scalar operators cannot do, done on tensors."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from attrs import evolve

from multientry.lowering.ir.graph import Function, Node, Op
from multientry.lowering.ir.powers import integer_power
from multientry.lowering.ir.sizes import plain
from multientry.lowering.ir.writer import Writer, rewrite
from multientry.lowering.upstream.symbolic import functions

aten = torch.ops.aten
_ON_TENSORS = {
    **{f"OpaqueUnaryFn_{n}": getattr(aten, n).default for n in ("sqrt", "exp", "log", "log2")},
    **{
        f"BitwiseFn_bitwise_{n}": getattr(aten, f"bitwise_{n}").Tensor for n in ("and", "or", "xor")
    },
    "FloatPow": aten.pow.Tensor_Tensor,
    "PowByNatural": aten.pow.Tensor_Tensor,
}
_DIVISIONS = (
    functions.FloorDiv,
    functions.PythonMod,
    functions.Mod,
    functions.IntTrueDiv,
    functions.FloatTrueDiv,
)


def lower_numbers(function: Function) -> Function:
    """Also checks each divisor: Python raises on zero, and the runtime would end the process."""
    body = function.body
    named = {r: sympy.Dummy() for r in body.results if isinstance(r, sympy.Basic) and r.args}
    lets = tuple(Node(Op.LET, (result,), (symbol,)) for result, symbol in named.items())
    results = tuple(named.get(r, r) if isinstance(r, sympy.Basic) else r for r in body.results)
    return rewrite(
        evolve(function, body=evolve(body, nodes=body.nodes + lets, results=results)), _rule
    )


def _rule(writer: Writer, node: Node) -> Sequence[Any]:
    args = _lowered(writer, node.args)
    if node.op is Op.ASSERT and isinstance(args[0], sympy.Basic):
        return writer.once(args, lambda: writer.add(evolve(node, args=args))).results
    return writer.add(evolve(node, args=args)).results


def _lowered(writer: Writer, arg: Any) -> Any:
    if isinstance(arg, tuple):
        return tuple(_lowered(writer, item) for item in arg)
    if not isinstance(arg, sympy.Basic) or not arg.args:
        return arg
    parts = [_lowered(writer, part) for part in arg.args]
    if isinstance(arg, _DIVISIONS) and not arg.args[1].is_positive:
        writer.require(sympy.Ne(parts[1], 0), "a number is divided by zero")
    op = _ON_TENSORS.get(type(arg).__name__)
    if op is None:
        return arg if tuple(parts) == arg.args else arg.func(*parts)
    is_integer = arg.is_integer or type(arg).__name__.startswith("Bitwise")
    dtype = torch.int64 if is_integer else torch.float64
    tensors = [writer.full((), plain(part), dtype) for part in parts]
    is_whole_power = op is aten.pow.Tensor_Tensor and is_integer
    result = integer_power(writer, *tensors) if is_whole_power else writer.pointwise(op, *tensors)
    symbol = sympy.Dummy(integer=True) if is_integer else sympy.Dummy()
    return writer.once((arg,), lambda: writer.node(Op.ITEM, [result], [symbol]).result)
