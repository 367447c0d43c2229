"""A finished XNNPACK graph as the bytes that the delegate loads."""

import functools
import hashlib
from collections.abc import Sequence

from attrs import field, frozen
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as xnn
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import (
    serialize_xnnpack_binary,
)

from multientry.lowering.backends.xnnpack.subgraph import Subgraph
from multientry.lowering.ir.constants import digest
from multientry.lowering.ir.graph import Value

_IS_INPUT, _IS_OUTPUT = 1, 2


def serialize(graph: Subgraph, outputs: Sequence[Value]) -> tuple[bytes, dict[str, Value]]:
    """The delegate's blob, and the weights that it looks up."""
    results = [graph.read(output) for output in outputs]
    given = [graph.plain[value] for value in graph.inputs]
    for place, number in enumerate(results):
        if number in given + results[:place]:
            results[place] = graph.add(xnn.XNNCopy, graph.shape(number), input_id=number)
    for place, number in enumerate(given + results):
        graph.tensors[number].external_id = place
        graph.tensors[number].flags = _IS_INPUT if place < len(given) else _IS_OUTPUT
    tensors = [
        xnn.XNNQuantizedTensorValue(tensor, graph.quantization[number])
        if number in graph.quantization
        else tensor
        for number, tensor in enumerate(graph.tensors)
    ]
    named = [
        xnn.ConstantDataOffset(2**64 - 1, graph.ranges.nbytes(weight), _stand_in(place))
        for place, (weight, _) in enumerate(graph.weights)
    ]
    whole = xnn.XNNGraph(
        version="0",
        xnodes=_needed_for(graph, results),
        xvalues=list(map(xnn.XValue, tensors)),
        num_externs=len(given + results),
        input_ids=given,
        output_ids=results,
        constant_data=[xnn.ConstantDataOffset(0, 0), *named],
    )
    blob, weights = _compiled(_ByText(repr(whole), whole)), {}
    for place, (weight, use) in enumerate(graph.weights):
        key = hashlib.sha256(repr((digest(weight), weight.dtype, use)).encode()).hexdigest()
        blob, weights[key] = blob.replace(_stand_in(place).encode(), key.encode()), weight
    return blob, weights


@frozen
class _ByText:
    text: str
    graph: xnn.XNNGraph = field(eq=False)


@functools.lru_cache(maxsize=32)
def _compiled(key: _ByText) -> bytes:
    """This starts a process, so layers that differ only in their weights' keys share the result."""
    return serialize_xnnpack_binary(key.graph, bytearray())


def _stand_in(place: int) -> str:
    """As long as a key."""
    return f"weight {place}".ljust(64, ".")


def _needed_for(graph: Subgraph, results: list[int]) -> list[xnn.XNode]:
    """Merged reshapes leave nodes behind that nothing reads."""
    needed, kept = set(results), []
    for number, node in reversed(graph.makers.items()):
        if number in needed:
            kept.append(node)
            fields = vars(node.xnode_union).items()
            needed.update(read for name, read in fields if name.startswith("input"))
    return kept[::-1]
