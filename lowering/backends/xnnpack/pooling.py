"""XNNPACK's pools. On x86 they give minus infinity for NaN, so each rule brings the NaN back."""

from collections.abc import Callable
from typing import Any

from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as xnn

from multientry.lowering.backends.xnnpack.layers import pair, scalar
from multientry.lowering.backends.xnnpack.subgraph import Subgraph, need, with_channels_last
from multientry.lowering.ir.graph import Node, Value


def max_pool(graph: Subgraph, node: Node) -> None:
    """Capture never reads this node's second result, the indices."""
    x, kernel, stride, padding, dilation, rounds_up = node.args
    need(not rounds_up and set(dilation) == {1})
    pool, number = _pool(graph, node, x, kernel, stride, padding)
    bounded = graph.add(xnn.XNNClamp, with_channels_last(x.shape), input_id=number)
    graph.limit(bounded, 0, 1)
    # The average of bounded numbers is finite unless one is NaN.
    spoilt = _join(
        graph, node, xnn.XNNMultiply, pool(xnn.XNNAvgPooling2d, bounded), scalar(graph, 0)
    )
    largest = pool(xnn.XNNMaxPooling2d, number)
    graph.channels_last[node.result] = _join(graph, node, xnn.XNNAdd, largest, spoilt)


def average_pool(graph: Subgraph, node: Node) -> None:
    x, kernel, stride, padding, rounds_up, counts_padding, divisor = node.args
    need(not rounds_up and divisor is None and not (counts_padding and any(padding)))
    pool, number = _pool(graph, node, x, kernel, stride or kernel, padding)
    negated = graph.add(xnn.XNNNegate, with_channels_last(x.shape), input_id=number)
    # Only for NaN are both averages minus infinity.
    halves = [
        _join(graph, node, xnn.XNNMultiply, pool(xnn.XNNAvgPooling2d, signed), scalar(graph, 0.5))
        for signed in (number, negated)
    ]
    graph.channels_last[node.result] = _join(graph, node, xnn.XNNSubtract, *halves)


def window(graph: Subgraph, x: Value, *options: Any) -> dict[str, int]:
    """The fields of a pool's node, from its kernel, stride and padding."""
    kernel, stride, (top, left) = ((option[0], option[-1]) for option in options)
    need(len(x.shape) == 4 and graph.ranges.at_most(1, x.numel))
    need(all(isinstance(number, int) for number in (x.shape[1], *kernel, *stride, top, left)))
    need(kernel != (1, 1) and stride[0] <= kernel[0] and stride[1] <= kernel[1])
    edges = {"padding_top": top, "padding_bottom": top, "padding_left": left, "padding_right": left}
    return edges | pair("pooling", kernel) | pair("stride", stride) | pair("dilation", (1, 1))


def _pool(
    graph: Subgraph, node: Node, x: Value, *options: Any
) -> tuple[Callable[[Any, int], int], int]:
    """A function that adds a pool of some kind with this window, and the number of the input."""
    fields, shape = window(graph, x, *options), node.result.shape

    def pool(kind: Any, number: int) -> int:
        return graph.add(kind, with_channels_last(shape), input_id=number, **fields)

    return pool, graph.read_channels_last(x, 4)


def _join(graph: Subgraph, node: Node, kind: Any, first: int, second: int) -> int:
    return graph.add(kind, with_channels_last(node.result.shape), input1_id=first, input2_id=second)
