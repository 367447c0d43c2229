"""One placed method as ExecuTorch instructions."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch
from attrs import frozen
from executorch.exir import schema
from executorch.exir.passes import dim_order_ops_registry  # noqa: F401  (defines the operators)
from executorch.exir.tensor import scalar_type_enum

from multientry.lowering.emit.code import Code
from multientry.lowering.emit.expressions import Expressions
from multientry.lowering.emit.guards import Marker, guard, size_conditions
from multientry.lowering.emit.segments import Segments
from multientry.lowering.emit.tensors import Tensors, failed_check
from multientry.lowering.ir.graph import Body, Delegate, Node, Op, Value, values, walk
from multientry.lowering.ir.placed import Placed, Plan
from multientry.lowering.upstream.kernels import by_name, out_variant, takes
from multientry.lowering.upstream.operators import schema_of
from multientry.state import layout
from multientry.state.errors import Refusal
from multientry.state.lines import MethodLines
from multientry.state.manifest import Check
from multientry.state.signature import Signature

aten = torch.ops.aten
_KERNELS = {
    Op.TAKE: aten.as_strided_copy.default,
    Op.COPY: aten.alias_copy.default,
    Op.RESIZE: aten.empty.memory_format,
}


@frozen(eq=False)
class MethodSource:
    """All that a method's instructions follow from.

    `blocks` are those that it touches. It guards itself with `marker`, if it has one.
    """

    placed: Placed
    signature: Signature
    blocks: Mapping[Value, layout.Block]
    marker: Value | None
    needs_reset: bool


def emit_method(
    source: MethodSource, plan: Plan, state_bytes: int, segments: Segments
) -> tuple[schema.ExecutionPlan, tuple[Check, ...], MethodLines]:
    """The blocks that the caller lends follow the method's own inputs."""
    placed, code = source.placed, Code()
    emitter = Emitter(code, source, plan, segments)
    inputs = [*placed.body.parameters, *(block for block in source.blocks if block in placed.lent)]
    indices = [emitter.tensors.index(tensor) for tensor in (*inputs, *source.blocks)]
    outputs = emitter.run()
    method = code.finish(placed.name, indices[: len(inputs)], outputs, arenas(plan, state_bytes))
    lines = MethodLines(tuple(code.lines), code.steps, tuple(code.fallbacks))
    return method, tuple(emitter.checks), lines


def arenas(plan: Plan, state_bytes: int) -> list[int]:
    # A loader takes no memory for an arena of no bytes, and then fails on the next.
    return [max(plan.nbytes, layout.ALIGNMENT), *([state_bytes] if state_bytes else [])]


class Emitter:
    def __init__(self, code: Code, source: MethodSource, plan: Plan, segments: Segments) -> None:
        self.source, self.segments, self.code = source, segments, code
        self.name = source.placed.name
        self.tensors = Tensors(code, source.placed, plan, source.blocks, segments)
        self.numbers = Expressions(code)
        self.checks: dict[Check, int] = {}
        self._marker: Marker | None = None

    def run(self, conditions: Iterable[int] = ()) -> list[int]:
        """Emits the guards, which start with `conditions`, and the body. Returns the results."""
        source, body = self.source, self.source.placed.body
        if any(node.check for node in walk(body)):
            self.mark(0)
        inputs = [self.tensors.index(tensor) for tensor in body.parameters]
        sizes = size_conditions(self.code, inputs, [spec for _, spec in source.signature.inputs()])
        if source.marker is not None:
            self._marker = Marker(self.code, self.tensors.index(source.marker))
        state = self._marker.conditions(source.needs_reset) if self._marker else ()
        guard(self.code, itertools.chain(conditions, sizes), state)
        for node in body.nodes:
            self.node(node)
        results = [self.operand(result) for result in body.results]
        if self._marker:
            self._marker.finish()
        return results

    def node(self, node: Node) -> None:
        self.code.line = node.line or self.code.line
        try:
            self._node(node)
        except Refusal as refusal:
            raise refusal.located(self.name, node.line) from None

    def operand(self, arg: Any) -> int:
        if isinstance(arg, Value):
            return self.tensors.index(arg)
        if isinstance(arg, str):
            return self.code.literal(schema.String(arg))
        return self.code.literal(schema.Null()) if arg is None else self.numbers.index(arg)

    def mark(self, number: int) -> None:
        tensor = self.code.literal(failed_check())
        self.code.call("aten::full.out", self._ints(()), self.operand(number), tensor, tensor)

    def _node(self, node: Node) -> None:
        code, numbers, op = self.code, self.numbers, node.op
        if self._marker and self._writes_state(node):
            self._marker.before_write()
        if op is Op.VIEW:
            base, view = self.operand(node.args[0]), self.operand(node.result)
            code.call("executorch_prim::et_view.default", base, self._ints(node.args[1]), view)
        elif op in (Op.SIZE, Op.ITEM):
            name = "aten::sym_size.int" if op is Op.SIZE else "aten::_local_scalar_dense"
            code.call(name, *map(self.operand, node.args), numbers.define(node.result))
        elif op is Op.LET:
            numbers.define(node.result, self.operand(node.args[0]))
        elif op is Op.SCALAR:
            numbers.compute(node.result, *node.args)
        elif op is Op.ASSERT:
            code.branch(self.operand(node.args[0]), lambda: None, lambda: self._fail(node))
        elif op is Op.COND:
            first, second = node.blocks
            flag = self.operand(node.args[0])
            start = len(code.instructions) + 1
            code.branch(flag, lambda: self._block(first), lambda: self._block(second))
            if node.is_fallback:
                end = code.instructions[start - 1].instr_args.destination_instruction
                code.fallbacks.append((start, end))
        elif op is Op.LOOP:
            with code.loop(self.operand(node.args[0])):
                self._block(node.blocks[0])
        elif op is Op.DELEGATE:
            self._delegate(node.args[0], [*node.args[1], *node.results])
        elif node.check is not None:
            self.mark(self._number(node))
            self._kernel(op, node.args, node.results, node.overwrites)
            self.mark(0)
        elif op is aten.full.default and repr(node.args[1]) in ("0", "0.0", "False", "0j"):
            # This kernel takes every dtype, and is a memset.
            self._kernel(aten.zeros.default, node.args[:1], node.results, ())
        else:
            self._kernel(_KERNELS.get(op, op), node.args, node.results, node.overwrites)

    def _writes_state(self, node: Node) -> bool:
        written = () if node.op in (Op.VIEW, Op.RESIZE) else values(node.results)
        return any(self.source.placed.owner(tensor) in self.source.blocks for tensor in written)

    def _block(self, block: Body) -> None:
        was_lowered = bool(self._marker and self._marker.is_lowered)
        with self.numbers.block():
            for node in block.nodes:
                self.node(node)
        if self._marker:
            self._marker.is_lowered = was_lowered

    def _number(self, node: Node) -> int:
        assert node.check is not None
        return self.checks.setdefault(node.check, len(self.checks) + 1)

    def _fail(self, node: Node) -> None:
        """ExecuTorch has no assert, so this asks for a size that a fixed tensor cannot take."""
        self.mark(self._number(node))
        self.code.resize(self.code.literal(failed_check()), [self.operand(0)])

    def _delegate(self, delegate: Delegate, tensors: list[Value]) -> None:
        for key, weight in delegate.weights.items():
            self.segments.weight(key, weight, self.name, delegate.backend)
        segment = self.segments.blob(delegate.blob)
        blob = schema.BackendDelegateDataReference(schema.DataLocation.SEGMENT, segment)
        self.code.delegates.append(
            schema.BackendDelegate(delegate.backend, blob, list(delegate.options))
        )
        args = list(map(self.operand, tensors))
        self.code.steps[len(self.code.instructions)] = delegate.steps
        self.code.instruct(schema.DelegateCall(len(self.code.delegates) - 1, args))

    def _kernel(
        self,
        op: Any,
        args: tuple[Any, ...],
        results: tuple[Value, ...],
        overwrites: tuple[int, ...],
    ) -> None:
        """A kernel takes its arguments, then the tensors for its results, then its return value."""
        variant = op if op is aten.index_put_.default else out_variant(op) or op
        given = by_name(op, args)
        for tensor in values((args, results)):
            if not takes(op, tensor.dtype, results[0].dtype):
                raise Refusal(
                    f"needs {op} on {tensor.dtype}, for which ExecuTorch has no kernel.",
                    "Use another dtype.",
                )
        if op is aten._to_copy.default and results[0].dtype.is_complex:
            variant = torch.ops.dim_order_ops._to_dim_order_copy.out
        made = list(map(self.operand, results[len(overwrites) :] or results))
        outs = [argument for argument in schema_of(variant).arguments if argument.is_out]
        returned = made[0] if len(made) == 1 else self.code.add(schema.TensorList(made))
        indices = [
            self._argument(a, given.get(a.name))
            for a in schema_of(variant).arguments
            if not a.is_out
        ]
        if outs and isinstance(outs[0].type, torch.ListType):
            made = [self.code.add(schema.TensorList(made))]
        self.code.call(variant.name(), *indices, *(made if outs else ()), returned)

    def _argument(self, argument: torch.Argument, arg: Any) -> int:
        kind = str(argument.type).removeprefix("Optional[")
        if isinstance(arg, torch.dtype):
            return self.operand(int(scalar_type_enum(arg)))
        if arg is None or isinstance(arg, torch.memory_format | torch.layout | torch.device):
            return self.operand(None)
        if not kind.startswith("List["):
            if kind.startswith("float") and isinstance(arg, sympy.Basic):
                return self.numbers.apply("sym_float", self.operand(arg))
            return self.operand(float(arg) if kind.startswith("float") else arg)
        count = argument.N or 1  # type: ignore[attr-defined]
        items = list(arg) if isinstance(arg, tuple | list) else [arg] * count
        if kind.startswith("List[Optional"):
            found = [-1 if item is None else self.operand(item) for item in items]
            return self.code.add(schema.OptionalTensorList(found))
        if kind.startswith("List[Tensor"):
            return self.code.add(schema.TensorList(list(map(self.operand, items))))
        if kind.startswith("List[float"):
            return self.code.literal(schema.DoubleList(list(map(float, items))))
        if kind.startswith("List[bool"):
            return self.code.literal(schema.BoolList(items))
        return self._ints(items)

    def _ints(self, items: Any) -> int:
        return self.code.literal(schema.IntList(list(map(self.operand, items))))
