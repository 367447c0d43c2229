"""ExecuTorch partitioners as a backend: each group goes through stock lowering and comes back."""

import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from attrs import frozen
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir.delegate import executorch_call_delegate
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from multientry.lowering.ir.evaluate import can_evaluate, evaluate
from multientry.lowering.ir.graph import (
    Delegate,
    Function,
    Node,
    Op,
    Value,
    map_values,
    operands,
    values,
)
from multientry.lowering.ir.sizes import Ranges, Shape, plain
from multientry.lowering.ir.strides import as_slice
from multientry.lowering.ir.writer import constant
from multientry.lowering.upstream.kernels import has_kernel, positional
from multientry.state.errors import Error

aten = torch.ops.aten


@frozen(eq=False)
class Partitioners:
    function: Function
    partitioners: list[Any]

    @property
    def ranges(self) -> Ranges:
        return self.function.ranges

    def takes(self, node: Node) -> bool:
        """Floating-point work whose dynamic sizes torch.export can be told about."""
        if not can_evaluate(node) or node.overwrites or not values(node.args):
            return False
        shapes = [value.shape for value in values((node.args, node.results))]
        if node.op is Op.TAKE:
            cut = as_slice(node.args[0].numel, *node.args[1:])
            is_plain = cut is not None and _dynamic_sizes(cut.whole) <= 1
        elif node.op is Op.VIEW:
            is_plain = _dynamic_sizes(node.result.shape) <= 1
        else:
            is_plain = all(isinstance(operand, Value) for operand in operands(node.args))
        sizes = (size for shape in shapes for size in shape)
        is_named = all(isinstance(size, sympy.Symbol | int) and size != 0 for size in sizes)
        return is_plain and is_named and node.result.dtype.is_floating_point

    def compile(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> Sequence[Node]:
        made = {result for node in nodes for result in node.results}
        read = dict.fromkeys(x for node in nodes for x in values(node.args) if x not in made)
        inputs = [value for value in read if value.data is None]
        if not inputs or not self.partitioners:
            return nodes
        group = _Group(nodes, inputs, [value for value in read if value not in inputs], outputs)
        try:
            lowered = self._lowered(group, inputs)
        except Exception as error:
            raise Error(
                f"ExecuTorch cannot lower a part of {self.function.name} with these partitioners: "
                f"{type(error).__name__}: {error}",
                'Configure them to leave that part out, or export with backend="xnnpack".',
                line=nodes[0].line,
            ) from error
        if not any(node.target is executorch_call_delegate for node in lowered.graph.nodes):
            return nodes
        return _read_back(lowered, group, nodes[0].line)

    def _lowered(self, group: nn.Module, inputs: list[Value]) -> ExportedProgram:
        ranges = self.function.ranges
        symbols = dict.fromkeys(operands(tuple(value.shape for value in inputs)))
        dims = {
            symbol: Dim(f"size{number}", max=max(ranges.upper(symbol), 3))
            for number, symbol in enumerate(symbols)
        }
        example = tuple(
            torch.zeros([dims[s].max if s in dims else s for s in value.shape], dtype=value.dtype)
            for value in inputs
        )
        shapes = tuple(
            tuple(dims.get(size, Dim.STATIC) for size in value.shape) for value in inputs
        )
        exported = torch.export.export(group, example, dynamic_shapes={"tensors": shapes})
        config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True)
        edge = to_edge_transform_and_lower(
            exported, partitioner=self.partitioners, compile_config=config
        )
        return edge.exported_program()


class _Group(nn.Module):
    """Nodes as a module. Its parameters are constants, and state is among its inputs."""

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: list[Value],
        constants: list[Value],
        outputs: Sequence[Value],
    ) -> None:
        super().__init__()
        self.nodes, self.inputs, self.constants, self.outputs = nodes, inputs, constants, outputs
        self.weights = nn.ParameterList(nn.Parameter(c.data, False) for c in constants)  # type: ignore[arg-type]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        data = dict(zip([*self.inputs, *self.constants], [*tensors, *self.weights], strict=True))
        for node in self.nodes:
            args = map_values(data.__getitem__, node.args)
            if node.op is Op.VIEW:
                results = [args[0].reshape(_inferred(args[1]))]
            elif node.op is Op.TAKE:
                results = [_sliced(args[0], node)]
            elif _has_scalar_operand(node):
                results = evaluate(node, (args[0], node.args[1].data.item(), *args[2:]))
            else:
                results = evaluate(node, args)
            data.update(zip(node.results, results, strict=True))
        return tuple(data[output] for output in self.outputs)


def _has_scalar_operand(node: Node) -> bool:
    """Backends' patterns expect a Python number where a model has one, as for a norm's eps."""
    if node.op not in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor):
        return False
    left, right = node.args[:2]
    is_scalar = isinstance(right, Value) and right.data is not None and not right.shape
    return is_scalar and left.dtype == right.dtype == torch.float32


def _sliced(x: Tensor, take: Node) -> Tensor:
    """Backends know slices and transposes, and not strides."""
    cut = as_slice(take.args[0].numel, *take.args[1:])
    assert cut is not None
    x = x.reshape(_inferred(cut.whole))
    for dim, (start, size) in enumerate(zip(cut.starts, cut.kept, strict=True)):
        x = x if size == cut.whole[dim] else aten.slice_copy.Tensor(x, dim, start, start + size)
    x = x if cut.order == sorted(cut.order) else aten.permute_copy.default(x, cut.order)
    return x.reshape(_inferred(take.result.shape))


def _read_back(program: ExportedProgram, group: _Group, line: str) -> list[Node]:
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    known: dict[fx.Node, Any] = {}
    symbols: dict[Any, Any] = {}
    nodes: list[Node] = []

    def translated(example: Any) -> Any:
        if isinstance(example, Tensor):
            return Value(example.dtype, tuple(map(translated, example.shape)))
        if isinstance(example, tuple | list):
            return tuple(map(translated, example))
        return plain(sympy.sympify(plain(example)).xreplace(symbols))

    def argument(arg: Any) -> Any:
        if isinstance(arg, tuple | list):
            return tuple(map(argument, arg))
        return known[arg] if isinstance(arg, fx.Node) else arg

    given = iter(group.inputs)
    names = {f"weights.{number}": c.names for number, c in enumerate(group.constants)}
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        if spec.target is None:
            known[node] = next(given)
            sizes = zip(map(plain, node.meta["val"].shape), known[node].shape, strict=True)
            symbols.update((theirs, ours) for theirs, ours in sizes if not isinstance(theirs, int))
        else:
            data = stored[spec.target].detach().contiguous()
            known[node] = constant(data, names.get(spec.target, ()))
    for node in (node for node in program.graph.nodes if node.op == "call_function"):
        if node.target is operator.getitem:
            known[node] = known[node.args[0]][node.args[1]]
            continue
        known[node] = translated(node.meta["val"])
        results = tuple(values(known[node]))
        if node.target is executorch_call_delegate:
            module = getattr(program.graph_module, node.args[0].target)
            args = (_delegate(module, len(results)), argument(node.args[1:]))
            nodes.append(Node(Op.DELEGATE, args, results, line))
        elif results:
            op = getattr(node.target, "_op", node.target)
            if not has_kernel(op):
                raise Error(
                    f"A partitioner left {op}, for which ExecuTorch has no kernel.",
                    'Export with backend="xnnpack".',
                )
            nodes.append(Node(op, argument(positional(op, node.args, node.kwargs)), results, line))
    returned = argument(program.graph.output_node().args[0])
    pairs = zip(returned, group.outputs, strict=True)
    return nodes + [Node(Op.VIEW, (ours, output.shape), (output,), line) for ours, output in pairs]


def _delegate(module: Any, outputs: int) -> Delegate:
    if getattr(module, "scratch_specs", None):
        raise Error(
            f"{module.backend_id} asks for planned scratch of its own, which multientry cannot "
            "give.",
            "Export with another backend.",
        )
    store, weights = module.named_data_store_output, {}
    for key, entry in store.pte_data.items() if store else ():
        data = bytearray(bytes(store.buffers[entry.buffer_index]))
        weights[key] = constant(torch.frombuffer(data, dtype=torch.uint8))
    count = sum(node.op == "call_function" for node in module.original_module.graph.nodes)
    unshared = (frozenset[int](),) * outputs
    options = tuple(module.compile_specs)
    return Delegate(
        module.backend_id, bytes(module.processed_bytes), count, weights, unshared, options
    )


def _dynamic_sizes(shape: Shape) -> int:
    return sum(not isinstance(size, int) for size in shape)


def _inferred(shape: Shape) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in shape]
