"""Each operator that XNNPACK runs, as its nodes. A rule raises `Unsupported` for other cases."""

import math
from collections.abc import Callable
from typing import Any

import torch
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as xnn

from multientry.lowering.backends.xnnpack import layers, pooling, quantized
from multientry.lowering.backends.xnnpack.static import CLAMPS, clamp_limits
from multientry.lowering.backends.xnnpack.subgraph import (
    NO_VALUE,
    Fused,
    Subgraph,
    Unsupported,
    need,
    with_channels_last,
)
from multientry.lowering.ir.graph import Node, Op, Value, values
from multientry.lowering.ir.precision import LONGEST_FLOAT_PRODUCT
from multientry.lowering.ir.quantized import FAKE_QUANTIZE, LINEAR
from multientry.lowering.ir.strides import as_slice
from multientry.lowering.upstream.kernels import by_name

aten = torch.ops.aten
# XNNPACK's sqrt, rsqrt, log and exp are left out, as they are wrong at and near infinity.
_UNARY = {
    aten.abs.default: xnn.XNNAbs,
    aten.ceil.default: xnn.XNNCeiling,
    aten.floor.default: xnn.XNNFloor,
    aten.gelu.default: xnn.XNNGelu,
    Fused.HARDSWISH: xnn.XNNHardswish,
    aten.neg.default: xnn.XNNNegate,
    aten.tanh.default: xnn.XNNTanh,
}
_BINARY = {
    aten.add.Tensor: xnn.XNNAdd,
    aten.div.Tensor: xnn.XNNDiv,
    aten.mul.Tensor: xnn.XNNMultiply,
    aten.sub.Tensor: xnn.XNNSubtract,
}
_TAKES_A_CLAMP = (*_BINARY.values(), xnn.XNNFullyConnected, xnn.XNNConv2d, xnn.XNNConvTranspose2d)
_SATURATED = 128
_CONCATENATIONS = (
    xnn.XNNConcatenate2,
    xnn.XNNConcatenate3,
    xnn.XNNConcatenate4,
    xnn.XNNConcatenate5,
)


def write(graph: Subgraph, node: Node) -> None:
    need(node.op in _RULES and node.result.dtype == torch.float32 and node.result.shape)
    _RULES[node.op](graph, node)
    held = graph.channels_last if node.result in graph.channels_last else graph.plain
    if node.result in held:
        graph.made_for.setdefault(held[node.result], node.result)


def _elementwise(graph: Subgraph, node: Node, make: Callable[..., int]) -> None:
    """Stays with channels last if an operand is held that way alone."""
    operands, shape = values(node.args), node.result.shape
    held = [x for x in operands if graph.has_channels_last(x)]
    if any(len(x.shape) == len(shape) for x in held) and all(
        x in held or x.is_static for x in operands
    ):
        numbers = [graph.read_channels_last(x, len(shape)) for x in operands]
        graph.channels_last[node.result] = make(with_channels_last(shape), *numbers)
    else:
        graph.plain[node.result] = make(shape, *map(graph.read, operands))


def _unary(graph: Subgraph, node: Node) -> None:
    need(node.args[1:] in ((), ("none",)))
    _elementwise(graph, node, lambda shape, x: graph.add(_UNARY[node.op], shape, input_id=x))


def _leaky_relu(graph: Subgraph, node: Node) -> None:
    slope = by_name(node.op, node.args)["negative_slope"]
    need(isinstance(slope, int | float) and math.isfinite(slope))
    fields: dict[str, Any] = {"negative_slope": float(slope)}
    _elementwise(
        graph, node, lambda shape, x: graph.add(xnn.XNNLeakyReLU, shape, input_id=x, **fields)
    )


def _binary(graph: Subgraph, node: Node) -> None:
    need(len(values(node.args)) == 2 and node.args[2:] in ((), (1,)))
    kind = _BINARY[node.op]
    _elementwise(graph, node, lambda shape, x, y: graph.add(kind, shape, input1_id=x, input2_id=y))


def _clamp(graph: Subgraph, node: Node) -> None:
    x, limits = node.args[0], clamp_limits(node)
    if limits is None:
        raise Unsupported
    _elementwise(graph, node, lambda shape, number: _clamped(graph, x, shape, number, *limits))


def _clamped(graph: Subgraph, x: Value, shape: Any, number: int, *limits: float) -> int:
    maker = graph.makers.get(number)
    is_open = maker and isinstance(maker.xnode_union, _TAKES_A_CLAMP) and not maker.output_min_max
    if not (is_open and x in graph.read_once and graph.made_for.get(number) is x):
        number = graph.add(xnn.XNNClamp, shape, input_id=number)
    graph.limit(number, *limits)
    return number


def _sigmoid(graph: Subgraph, node: Node) -> None:
    """XNNPACK's gives NaN for a huge number."""

    def make(shape: Any, number: int) -> int:
        number = _clamped(graph, node.args[0], shape, number, -_SATURATED, _SATURATED)
        return graph.add(xnn.XNNSigmoid, shape, input_id=number)

    _elementwise(graph, node, make)


def _softmax(graph: Subgraph, node: Node) -> None:
    x, dim, _ = node.args
    need(dim in (-1, len(x.shape) - 1) and graph.ranges.at_most(1, x.shape[-1]))
    need(graph.ranges.at_most(x.shape[-1], LONGEST_FLOAT_PRODUCT))
    graph.plain[node.result] = graph.add(xnn.XNNSoftmax, x.shape, input_id=graph.read(x))


def _widen(graph: Subgraph, node: Node) -> None:
    x = node.args[0]
    graph.plain[node.result] = graph.add(xnn.XNNConvert, x.shape, input_id=graph.read_stored(x))


def _view(graph: Subgraph, node: Node) -> None:
    graph.plain[node.result] = graph.reshape(graph.read(node.args[0]), node.result.shape)


def _take(graph: Subgraph, node: Node) -> None:
    x = node.args[0]
    cut = as_slice(x.numel, *node.args[1:])
    if cut is None:
        raise Unsupported
    number = graph.reshape(graph.read(x), cut.whole)
    if cut.kept != cut.whole:
        number = graph.slice(number, cut.starts, cut.kept)
    graph.plain[node.result] = graph.reshape(graph.transpose(number, cut.order), node.result.shape)


def _cat(graph: Subgraph, node: Node) -> None:
    parts, dim = node.args
    need(all(graph.ranges.at_most(1, part.shape[dim]) for part in parts))
    pieces = [(graph.read(part), part.shape[dim]) for part in parts]

    def join(few: list[tuple[int, Any]]) -> tuple[int, Any]:
        if len(few) == 1:
            return few[0]
        numbers, size = [number for number, _ in few] + [NO_VALUE] * 3, sum(n for _, n in few)
        fields = {f"input{place}_id": number for place, number in enumerate(numbers[:5], 1)}
        shape = (*node.result.shape[:dim], size, *node.result.shape[dim + 1 :])
        return graph.add(_CONCATENATIONS[len(few) - 2], shape, axis=dim, **fields), size

    while len(pieces) > 1:  # A node joins at most five.
        pieces = [join(pieces[at : at + 5]) for at in range(0, len(pieces), 5)]
    graph.plain[node.result] = pieces[0][0]


def _pad(graph: Subgraph, node: Node) -> None:
    x, pads, fill = by_name(node.op, node.args).values()
    need(all(isinstance(pad, int) and pad >= 0 for pad in pads))
    need(isinstance(fill, int | float) and abs(fill) <= torch.finfo(torch.float32).max)
    need(graph.ranges.at_most(1, x.numel))
    pads = [*pads, *[0] * (2 * len(x.shape) - len(pads))]
    graph.plain[node.result] = graph.add(
        xnn.XNNStaticConstantPad,
        node.result.shape,
        input_id=graph.read(x),
        pre_paddings=pads[-2::-2],
        post_paddings=pads[::-2],
        padding_value=float(fill),
    )


_RULES: dict[Any, Callable[[Subgraph, Node], None]] = {
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys(CLAMPS, _clamp),
    aten.leaky_relu.default: _leaky_relu,
    aten.sigmoid.default: _sigmoid,
    aten._softmax.default: _softmax,
    aten._to_copy.default: _widen,
    aten.cat.default: _cat,
    aten.constant_pad_nd.default: _pad,
    aten.convolution.default: layers.convolution,
    aten.avg_pool2d.default: pooling.average_pool,
    aten.max_pool2d_with_indices.default: pooling.max_pool,
    aten.mean.dim: layers.last_dimension_sum,
    aten.sum.dim_IntList: layers.last_dimension_sum,
    Fused.INVERSE_NORM: layers.inverse_norm,
    Op.MATMUL: layers.matmul,
    LINEAR: quantized.linear,
    FAKE_QUANTIZE: quantized.fake_quantize,
    Fused.STATIC: quantized.static,
    Op.TAKE: _take,
    Op.VIEW: _view,
}
