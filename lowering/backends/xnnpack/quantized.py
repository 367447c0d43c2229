"""XNNPACK's nodes for quantised weights, and for tensors that stay in 8 bits between nodes."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as xnn

from multientry.lowering.backends.xnnpack import layers, pooling
from multientry.lowering.backends.xnnpack.subgraph import (
    NO_VALUE,
    Levels,
    Subgraph,
    with_channels_last,
)
from multientry.lowering.ir.constants import digest
from multientry.lowering.ir.graph import Node, Value
from multientry.lowering.ir.quantized import CONVOLUTION, LINEAR, fits_four_bits
from multientry.lowering.ir.writer import constant

aten = torch.ops.aten
_TYPES = xnn.XNNDatatype
# For 4-bit weights: two to a byte, and the scales of groups in bfloat16.
_PACKED: WeakKeyDictionary[Value, tuple[Value, Value]] = WeakKeyDictionary()


def linear(graph: Subgraph, node: Node) -> None:
    x, integers, scales, bias, rounds = node.args
    number = _rounded(graph, graph.read(x)) if rounds else graph.read(x)
    # The kernel for float inputs would multiply the bias by the weights' scales.
    packed, shape = bias if rounds else None, node.result.shape
    is_narrow = rounds and fits_four_bits(integers)
    weight = _weight(
        graph, integers, scales, rounds, packed and digest(packed), is_narrow=is_narrow
    )
    number = layers.linear(graph, number, weight, packed, shape)
    if rounds:
        spoilt = _nan_unless_finite(graph, graph.read(x))
        number = graph.add(xnn.XNNAdd, shape, input1_id=number, input2_id=spoilt)
    if bias is not packed:
        number = graph.add(xnn.XNNAdd, shape, input1_id=number, input2_id=graph.read(bias))
    graph.plain[node.result] = number


def _nan_unless_finite(graph: Subgraph, number: int) -> int:
    """0 for each row, or NaN if it holds NaN or infinity, which rounding to 8 bits would lose."""
    return graph.once(
        (_nan_unless_finite, number), lambda: layers.weighted_rows(graph, number, 0, None)
    )


def fake_quantize(graph: Subgraph, node: Node) -> None:
    x, levels = node.args[0], Levels(*node.args[1:])
    is_last = graph.has_channels_last(x)
    graph.narrow[node.result] = graph.read_narrow(x, levels, is_last), is_last


def static(graph: Subgraph, node: Node) -> None:
    """A node whose operands and result all have fixed levels, computed on the integers."""
    op, args, given, levels, limits = node.args
    operands = args[: len(given)]
    is_last = op in (CONVOLUTION, aten.max_pool2d_with_indices.default) or (
        op is not LINEAR and any(map(graph.has_channels_last, operands))
    )
    numbers = [graph.read_narrow(*pair, is_last) for pair in zip(operands, given, strict=True)]
    shape = with_channels_last(node.result.shape) if is_last else node.result.shape
    output = graph.narrow_tensor(shape, levels)
    if op is LINEAR:
        weight, bias = _static_weights(graph, *args[1:4], given[0], levels)
        fields = {"input1_id": numbers[0], "filter_id": weight, "bias_id": bias}
        graph.add(xnn.XNNFullyConnected, shape, output, **fields)
    elif op is CONVOLUTION:
        weights = _static_weights(graph, _filter(args[1]), *args[2:4], given[0], levels, args[4:])
        layers.convolve(graph, numbers[0], *weights, output, args[4:])
    elif op is aten.max_pool2d_with_indices.default:
        fields = pooling.window(graph, *args[:4])
        graph.add(xnn.XNNMaxPooling2d, shape, output, input_id=numbers[0], **fields)
    else:
        kind = xnn.XNNAdd if op is aten.add.Tensor else xnn.XNNMultiply
        graph.add(kind, shape, output, input1_id=numbers[0], input2_id=numbers[1])
    if limits:
        graph.limit(output, *limits)
    graph.narrow[node.result] = output, is_last


def _static_weights(
    graph: Subgraph, integers: Value, scales: Value, bias: Value | None, *use: Any
) -> tuple[int, int]:
    """`use` starts with the input's levels. Those and the output's are packed with the weights."""
    weight = _weight(graph, integers, scales, *use, bias and digest(bias))
    if bias is None:
        return weight, NO_VALUE
    assert bias.data is not None and scales.data is not None
    steps = scales.data.flatten() * use[0].scale
    whole = constant((bias.data.double() / steps).round().int(), bias.names)
    quantization = xnn.PerChannelQuant([], 0, graph.data(constant(steps), "scales"), len(steps))
    kind = {"datatype": _TYPES.xnn_datatype_qcint32, "quantization": quantization}
    return weight, graph.weight(whole, whole.shape, "bias", **kind)


def _rounded(graph: Subgraph, number: int) -> int:
    shape = graph.shape(number)
    rounded = graph.tensor(shape, _TYPES.xnn_datatype_qdint8, xnn.PerTokenDynamicQuant(1))
    return graph.add(xnn.XNNConvert, shape, rounded, input_id=number)


def _weight(
    graph: Subgraph, integers: Value, scales: Value, *use: Any, is_narrow: bool = False
) -> int:
    """The cache sees neither the scales nor the bias, though they are packed with the weights."""
    shape, groups = integers.shape, scales.shape[1]
    if is_narrow:
        integers, scales = _packed(integers, scales)
    where = {"scale_buffer_idx": graph.data(scales, "scales"), "num_scales": scales.numel}
    if groups > 1:
        datatype = _TYPES.xnn_datatype_qbint4
        quantization = xnn.PerChannelGroupQuant([], 0, shape[1] // groups, **where)
    else:
        datatype = _TYPES.xnn_datatype_qcint4 if is_narrow else _TYPES.xnn_datatype_qcint8
        quantization = xnn.PerChannelQuant([], 0, **where)
    use = (digest(scales), *use)
    return graph.weight(integers, shape, *use, datatype=datatype, quantization=quantization)


def _packed(integers: Value, scales: Value) -> tuple[Value, Value]:
    if integers not in _PACKED:
        assert integers.data is not None and scales.data is not None
        nibbles = (integers.data + 8).to(torch.uint8)
        pairs = constant(nibbles[:, 1::2] << 4 | nibbles[:, ::2], integers.names)
        is_grouped = scales.shape[1] > 1
        stored = constant(scales.data.bfloat16(), scales.names) if is_grouped else scales
        _PACKED[integers] = pairs, stored
    return _PACKED[integers]


def _filter(integers: Value) -> Value:
    assert integers.data is not None
    moved = integers.data.movedim(1, -1).reshape(with_channels_last(integers.shape))
    return constant(moved.contiguous(), integers.names)
