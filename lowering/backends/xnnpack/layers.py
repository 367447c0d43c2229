"""XNNPACK's nodes that have weights. Only a constant is ever packed as one, never state."""

import functools
import math
from typing import Any

import torch
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as xnn

from multientry.lowering.backends.xnnpack.fusions import summed_terms
from multientry.lowering.backends.xnnpack.subgraph import (
    NO_VALUE,
    Subgraph,
    need,
    with_channels_last,
)
from multientry.lowering.ir.constants import digest
from multientry.lowering.ir.graph import Node, Value
from multientry.lowering.ir.sizes import Shape
from multientry.lowering.ir.writer import constant

aten = torch.ops.aten
_TRANSPOSED = 1


def matmul(graph: Subgraph, node: Node) -> None:
    left, right, transposed, bias = node.args
    shape = node.result.shape
    packed = None
    if right.data is not None and len(right.shape) == 2:
        packed = bias if bias is not None and bias.data is not None else None
        weight = graph.weight(right, right.shape, "linear", transposed)
        number = _linear(
            graph, graph.read(left), weight, packed, shape, 0 if transposed else _TRANSPOSED
        )
    else:
        batched = _with_rank(shape, 3)
        first, second = (
            graph.reshape(graph.read(x), _with_rank(x.shape, len(batched))) for x in (left, right)
        )
        flags = _TRANSPOSED if transposed else 0
        number = graph.add(
            xnn.XNNBatchMatrixMultiply, batched, None, flags, input1_id=first, input2_id=second
        )
        number = graph.reshape(number, shape)
    if bias is not packed:
        number = graph.add(xnn.XNNAdd, shape, input1_id=number, input2_id=graph.read(bias))
    graph.plain[node.result] = number


def quantized_linear(graph: Subgraph, node: Node) -> None:
    x, stored, scales, bias, bits = node.args
    number, types = graph.read(x), xnn.XNNDatatype
    where = {"scale_buffer_idx": graph.data(scales, "scales"), "num_scales": scales.numel}
    if bits == 8:
        datatype, quantization = types.xnn_datatype_qcint8, xnn.PerChannelQuant([], 0, **where)
    else:
        datatype = types.xnn_datatype_qbint4
        group_size = x.shape[-1] // scales.shape[1]
        quantization = xnn.PerChannelGroupQuant([], 0, group_size, **where)
    rounded = graph.tensor(x.shape, types.xnn_datatype_qdint8, xnn.PerTokenDynamicQuant(1))
    number = graph.add(xnn.XNNConvert, x.shape, rounded, input_id=number)
    shape = (stored.shape[0], x.shape[-1])
    # The cache does not see the bias of a quantised layer, though it is packed with the weights.
    use = (bits, digest(scales), bias and digest(bias))
    weight = graph.weight(stored, shape, *use, datatype=datatype, quantization=quantization)
    graph.plain[node.result] = _linear(graph, number, weight, bias, node.result.shape)


def last_dimension_sum(graph: Subgraph, node: Node) -> None:
    """A sum or a mean as a linear layer, since the delegate offers no reduction."""
    count = summed_terms(node)
    need(count)
    number = _sum(graph, node.args[0], count, None)
    if node.op is aten.mean.dim:
        shape = graph.shape(number)
        number = graph.add(xnn.XNNDiv, shape, input1_id=number, input2_id=scalar(graph, count))
    graph.plain[node.result] = graph.reshape(number, node.result.shape)


def inverse_norm(graph: Subgraph, node: Node) -> None:
    squares, count, divisor, epsilon = node.args
    total = _sum(graph, squares, count, _filled((1,), epsilon * divisor))
    shape = graph.shape(total)
    ratio = graph.add(xnn.XNNDiv, shape, input1_id=scalar(graph, divisor), input2_id=total)
    root = graph.add(xnn.XNNSquareRoot, shape, input_id=ratio)
    graph.plain[node.result] = graph.reshape(root, node.result.shape)


def _sum(graph: Subgraph, x: Value, count: int, start: Value | None) -> int:
    """The sum of each run of `count` elements, which make up the last dimensions of `x`."""
    kept = next(x.shape[:d] for d in range(len(x.shape))[::-1] if math.prod(x.shape[d:]) == count)
    ones = graph.weight(_filled((1, count), 1), (1, count), "linear", True)
    return _linear(graph, graph.reshape(graph.read(x), (*kept, count)), ones, start, (*kept, 1))


def scalar(graph: Subgraph, number: float) -> int:
    return graph.read(_filled((), number))


def convolution(graph: Subgraph, node: Node) -> None:
    x, weight, bias, stride, padding, dilation, transposed, extra, groups = node.args
    rank = len(x.shape)
    need(rank in (3, 4) and weight.data is not None and (bias is None or bias.data is not None))
    need(graph.ranges.at_most(1, x.numel) and not (transposed and any(extra)))
    stride, dilation, kernel = (
        (1, *option)[-2:] for option in (stride, dilation, weight.shape[2:])
    )
    top, left = (0, *padding)[-2:]
    inputs, outputs = x.shape[1] // groups, node.result.shape[1] // groups
    shape = (groups * outputs, *kernel, inputs)
    use = ("convolution", groups, transposed, stride, dilation, padding)
    graph.channels_last[node.result] = graph.add(
        xnn.XNNConvTranspose2d if transposed else xnn.XNNConv2d,
        with_channels_last(node.result.shape),
        **{"padding_top": top, "padding_bottom": top, "padding_left": left, "padding_right": left},
        **pair("kernel", kernel) | pair("subsampling", stride) | pair("dilation", dilation),
        **pair("adjustment", (0, 0)),
        group_input_channels=inputs,
        group_output_channels=outputs,
        groups=groups,
        input1_id=graph.read_channels_last(x, rank),
        filter_id=graph.weight(_filter(weight, groups, transposed), shape, *use),
        bias_id=_bias(graph, bias),
    )


def _linear(
    graph: Subgraph, x: int, weight: int, bias: Value | None, shape: Shape, flags: int = 0
) -> int:
    fields = {"input1_id": x, "filter_id": weight, "bias_id": _bias(graph, bias)}
    return graph.add(xnn.XNNFullyConnected, shape, None, flags, **fields)


def _bias(graph: Subgraph, bias: Value | None) -> int:
    return NO_VALUE if bias is None else graph.weight(bias, bias.shape, "bias")


def _filter(weight: Value, groups: int, transposed: bool) -> Value:
    """A convolution's weights with the input channels last."""
    assert weight.data is not None
    data = weight.data.unflatten(0, (groups, -1))
    return constant(data.movedim(1 if transposed else 2, -1).contiguous(), weight.names)


@functools.lru_cache(maxsize=16)
def _filled(shape: Shape, number: float) -> Value:
    return constant(torch.full(shape, number, dtype=torch.float32))


def pair(name: str, sizes: Any) -> dict[str, int]:
    return {f"{name}_height": sizes[0], f"{name}_width": sizes[1]}


def _with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape
