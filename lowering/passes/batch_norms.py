"""Folding a fixed scale and shift for each channel, as in a batch norm, into a convolution."""

from collections import Counter
from collections.abc import Sequence

import torch
from attrs import evolve

from multientry.lowering.ir.evaluate import constant_cone
from multientry.lowering.ir.graph import Function, Node, Value, operands, pruned, walk
from multientry.lowering.ir.writer import Writer, rewrite

aten = torch.ops.aten


def fold_batch_norms(function: Function) -> Function:
    nodes = list(walk(function.body))
    if not any(node.op is aten.convolution.default for node in nodes):
        return function
    blocks = [function.body, *(block for node in nodes for block in node.blocks)]
    reads = Counter(operands((*(node.args for node in nodes), *(b.results for b in blocks))))

    def rule(writer: Writer, node: Node) -> Sequence[Value] | None:
        if node.op not in (aten.mul.Tensor, aten.add.Tensor) or node.args[2:] not in ((), (1,)):
            return None
        convolution = writer.producer(node.args[0], aten.convolution.default)
        if convolution is None or reads[node.args[0]] != 1:
            return None
        result = _folded(writer, convolution, node)
        reads[result] = reads[node.result]
        return None if result is None else [result]

    return evolve(function, body=pruned(rewrite(function, rule).body))


def _folded(writer: Writer, convolution: Node, node: Node) -> Value | None:
    x, weight, bias, *options = convolution.args
    *_, transposed, _, groups = options
    other, shape = node.args[1], convolution.result.shape
    ones = [1] * (len(shape) - 2)
    if other.shape not in ((shape[1], *ones), (1, shape[1], *ones)) or node.result.shape != shape:
        return None
    cones = [constant_cone(writer.producers, v) for v in (other, weight, bias) if v is not None]
    if not all(cones) or not cones[0] or not cones[0].run().isfinite().all():
        return None
    flat = writer.view(other, (shape[1],))
    if node.op is aten.add.Tensor:
        bias = flat if bias is None else writer.pointwise(node.op, bias, flat)
    elif transposed and groups > 1:
        return None
    else:
        outputs = (1, shape[1]) if transposed else (shape[1], 1)
        weight = writer.pointwise(node.op, weight, writer.view(other, (*outputs, *ones)))
        bias = bias and writer.pointwise(node.op, bias, flat)
    return writer.call(convolution.op, x, weight, bias, *options, dtype=x.dtype, shape=shape)
