"""Finding the nodes of a statically quantised model that XNNPACK can compute on 8-bit integers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from multientry.lowering.backends.xnnpack.pooling import window
from multientry.lowering.backends.xnnpack.subgraph import Fused, Levels, Subgraph, Unsupported
from multientry.lowering.ir.graph import Node, Op, Value
from multientry.lowering.ir.quantized import CONVOLUTION, FAKE_QUANTIZE, LINEAR, dequantized
from multientry.lowering.ir.writer import Writer, constant
from multientry.lowering.upstream.kernels import by_name

aten = torch.ops.aten


def as_static(writer: Writer, node: Node) -> Sequence[Value] | None:
    """For a rounding of the result of a node whose operands were rounded too."""
    x, levels, limits = node.args[0], Levels(*node.args[1:]), None
    inner = writer.producers.get(writer.unviewed(x))
    if inner is not None and (limits := clamp_limits(inner)):
        inner = writer.producers.get(writer.unviewed(inner.args[0]))
    if inner is None or inner.op not in _CONDITIONS:
        return None
    count = 2 if inner.op in (aten.add.Tensor, aten.mul.Tensor) else 1
    given = tuple(_levels_of(writer, operand) for operand in inner.args[:count])
    # XNNPACK refuses limits that leave fewer than two levels.
    if limits and not limits[0] <= 0 < 2 * levels.scale <= min(limits[1], levels.highest):
        return None
    if None in given or not _CONDITIONS[inner.op](writer, inner, levels, *given):
        return None
    args = (inner.op, inner.args, given, levels, limits)
    result = writer.call(Fused.STATIC, *args, dtype=x.dtype, shape=inner.result.shape)
    return [writer.view(result, node.result.shape)]


def as_float_convolution(writer: Writer, node: Node) -> Sequence[Value] | None:
    """XNNPACK has no kernel for a quantised filter and inputs that are left in float."""
    x, integers, scales, bias, *options = node.args
    weight, (*_, transposed, _, groups) = dequantized(integers.data, scales.data), options
    if transposed:
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).contiguous()
    args = (aten.convolution.default, x, constant(weight, integers.names), bias, *options)
    return [writer.call(*args, dtype=x.dtype, shape=node.result.shape)]


def clamp_limits(node: Node) -> tuple[float, float] | None:
    """The limits of a node that clamps between two fixed numbers."""
    if node.op not in CLAMPS:
        return None
    low, high = list(by_name(node.op, node.args).values())[1:] or (0, None)
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    is_fixed = isinstance(low, int | float) and isinstance(high, int | float)
    return (low, high) if is_fixed and low <= high else None


def _levels_of(writer: Writer, value: Value) -> Levels | None:
    node = writer.producers.get(value)
    if node is None:
        return None
    if node.op in (Op.VIEW, Op.TAKE):
        return _levels_of(writer, node.args[0])
    if node.op is Fused.STATIC:
        return node.args[3]
    return Levels(*node.args[1:]) if node.op is FAKE_QUANTIZE else None


def _fits_layer(_: Writer, node: Node, output: Levels, given: Levels) -> bool:
    scales, bias = node.args[2:4]
    rounds = node.op is LINEAR and node.args[4]
    steps = scales.data.flatten() * given.scale
    if rounds or scales.shape[1] > 1 or not 1e-30 < steps.min() <= steps.max() < 255 * output.scale:
        return False
    return bias is None or bool((bias.data / steps).abs().max() < 2**30)


def _fits_arithmetic(_: Writer, node: Node, output: Levels, left: Levels, right: Levels) -> bool:
    """XNNPACK bounds the ratio of the inputs' scales to the output's."""
    is_sum = node.op is aten.add.Tensor
    scales = (left.scale, right.scale) if is_sum else (left.scale * right.scale,)
    least = 2**-9 if is_sum else 2**-15
    is_plain = node.args[2:] in ((), (1,)) and len(node.args[0].shape) == len(node.args[1].shape)
    return is_plain and all(least < scale / output.scale < 255 for scale in scales)


def _fits_pool(writer: Writer, node: Node, output: Levels, given: Levels) -> bool:
    try:
        window(Subgraph(writer.ranges), *node.args[:4])
    except Unsupported:
        return False
    dilation, rounds_up = node.args[4:]
    return output == given and not rounds_up and set(dilation) == {1}


CLAMPS = (aten.relu.default, aten.clamp.default, aten.hardtanh.default)
_CONDITIONS: dict[Any, Callable[..., bool]] = {
    LINEAR: _fits_layer,
    CONVOLUTION: _fits_layer,
    aten.add.Tensor: _fits_arithmetic,
    aten.mul.Tensor: _fits_arithmetic,
    aten.max_pool2d_with_indices.default: _fits_pool,
}
