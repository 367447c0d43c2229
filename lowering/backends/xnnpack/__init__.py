"""XNNPACK as a backend. Its graphs are written here, which is far quicker than stock lowering."""

import functools
import operator
from collections import Counter
from collections.abc import Sequence

import torch
from attrs import frozen

from multientry.lowering.backends.groups import TooLarge, is_large_transpose
from multientry.lowering.backends.xnnpack.blobs import serialize
from multientry.lowering.backends.xnnpack.rules import write
from multientry.lowering.backends.xnnpack.static import CLAMPS
from multientry.lowering.backends.xnnpack.subgraph import Subgraph, Unsupported
from multientry.lowering.ir import tuning
from multientry.lowering.ir.graph import Delegate, Function, Node, Op, Value, is_pointwise, values
from multientry.lowering.ir.sizes import Ranges, equal

aten = torch.ops.aten
_MOVES = (Op.VIEW, Op.TAKE, aten.cat.default, aten.constant_pad_nd.default)
# The delegate refuses to load with more inputs and outputs than this.
_MOST_ARGUMENTS = 4096
_FEWEST_FOR = dict.fromkeys(
    (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor), tuning.FEWEST_ARITHMETIC_TO_DELEGATE
)


def outgrows_cpu_cache(function: Function) -> bool:
    """Whether a method's arguments, weights and state are too large to stay there between calls."""
    read = values((*function.body.parameters, *function.body.captures()))
    return sum(map(function.ranges.nbytes, read)) > tuning.CPU_CACHE_BYTES


@frozen(eq=False)
class Xnnpack:
    ranges: Ranges
    reads_from_memory: bool

    def takes(self, node: Node) -> bool:
        try:
            write(Subgraph(self.ranges), node)
        except Unsupported:
            return False
        return True

    def compile(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> Sequence[Node]:
        work = [
            node for node in nodes if node.op not in _MOVES or is_large_transpose(node, self.ranges)
        ]
        is_slight = len(work) == 1 and is_pointwise(work[0])
        fewest = _FEWEST_FOR.get(work[0].op, tuning.FEWEST_TO_DELEGATE) if is_slight else 0
        if not work or self.ranges.upper(work[0].result.numel) < fewest:
            return nodes
        reads = Counter(value for node in nodes for value in values(node.args))
        read_once = {value for value, count in reads.items() if count == 1} - {*outputs}
        graph = Subgraph(self.ranges, read_once, self.reads_from_memory, is_final=True)
        for node in nodes:
            write(graph, node)
        results, views = _results(graph, outputs)
        blob = serialize(graph, list(results.values()))
        if len(blob.inputs) + len(outputs) > _MOST_ARGUMENTS:
            raise TooLarge
        sources = [graph.viewed.get(value, value) for value in blob.inputs]
        shareable = _shareable(nodes, sources, outputs)
        operators = sum(node.op is not Op.VIEW for node in nodes)
        delegate = Delegate(
            "XnnpackBackend", blob.data, operators, blob.weights, shareable, steps=blob.steps
        )
        call = Node(Op.DELEGATE, (delegate, tuple(blob.inputs)), tuple(results), work[-1].line)
        before = [
            _view(graph.viewed[value], value) for value in blob.inputs if value in graph.viewed
        ]
        return [*before, call, *views]


def _view(source: Value, result: Value) -> Node:
    return Node(Op.VIEW, (source, result.shape), (result,))


def _results(graph: Subgraph, outputs: Sequence[Value]) -> tuple[dict[Value, int], list[Node]]:
    """The delegate's results with their tensors, and the views that stand in for last reshapes."""
    results, views = {}, []
    for output in outputs:
        number = graph.read(output) if output.dtype == torch.float32 else graph.plain[output]
        source = graph.before_reshape(number)
        if source != number and source in graph.makers and output.is_static:
            made = Value(output.dtype, graph.shape(source))
            views.append(_view(made, output))
            output, number = made, source
        results[output] = number
    return results, views


def _shareable(
    nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]
) -> tuple[frozenset[int], ...]:
    """For each output, the inputs that are sure to have been read by the time it is written.

    XNNPACK may skip a move, so that a later node reads the input itself, and may fuse a move or a
    clamp into the node before it, which then writes the output itself.
    """
    producers = {node.result: node for node in nodes}
    shows: dict[Value, set[Value]] = {value: {value} for value in inputs}
    readers: dict[Value, set[Node]] = {value: set() for value in inputs}
    # A set of nodes is the bits of an integer, since a group may have thousands.
    bits = {node: 1 << place for place, node in enumerate(nodes)}
    ancestors: dict[Node, int] = {}
    for node in nodes:
        before = [producers[value] for value in values(node.args) if value in producers]
        ancestors[node] = functools.reduce(
            operator.or_, (bits[n] | ancestors[n] for n in before), 0
        )
        seen = {source for value in values(node.args) for source in shows.get(value, ())}
        for source in seen:
            readers[source].add(node)
        if node.op in _MOVES:
            shows[node.result] = seen

    def writers(value: Value) -> list[Node]:
        node = producers[value]
        is_fusable = node.op in _MOVES or node.op in CLAMPS
        earlier = [x for x in values(node.args) if x in producers] if is_fusable else []
        return [node, *(writer for x in earlier for writer in writers(x))]

    def is_safe(source: Value, reader: Node, writer: Node) -> bool:
        if reader is not writer:
            return bool(bits[reader] & ancestors[writer])
        operands = [value for value in values(reader.args) if source in shows.get(value, ())]
        is_direct = operands == [source] * len(operands) and equal(
            source.numel, reader.result.numel
        )
        return is_direct and is_pointwise(reader)

    def safe_inputs(output: Value) -> frozenset[int]:
        found = writers(output)
        is_moved = any(writer.op in _MOVES[1:] for writer in found)
        return frozenset(
            index
            for index, source in enumerate(inputs)
            if all(
                is_safe(source, r, w) and not (is_moved and r is w)
                for r in readers[source]
                for w in found
            )
        )

    return tuple(map(safe_inputs, outputs))
