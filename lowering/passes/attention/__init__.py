"""Attention that costs the filled part of a cache, or its sliding window.

A position that a mask closes gets a weight of exactly zero, so the positions before the first open
one and after the last can be left out. That holds for any graph of the form
`softmax(masked scores) @ values`, as long as the closed positions hold finite numbers: in eager, a
NaN there would spread to the result. So a cache that starts with one is read whole.
"""

import math
from collections.abc import Collection, Sequence

import torch
from attrs import evolve

from multientry.lowering.ir import tuning
from multientry.lowering.ir.graph import Function, Node, Op, Value, is_pointwise, pruned, walk
from multientry.lowering.ir.layout import Layout
from multientry.lowering.ir.writer import Writer, rewrite
from multientry.lowering.passes.attention.masks import closing_mask, open_span, without_products

aten = torch.ops.aten


def lower_attention(function: Function, layout: Layout) -> Function:
    """Also spells out fused attention, for which the plain runtime has no kernel."""
    if not any(node.op in (Op.ATTENTION, aten._softmax.default) for node in walk(function.body)):
        return function
    pairs = zip(layout.values, layout.sources, strict=True)
    spoilt = [value for value, initial in pairs if _is_spoilt_cache(initial)]
    cached = _versions_of(layout.values, function) - _versions_of(spoilt, function)

    def is_cache(value: Value) -> bool:
        capacity = value.shape[-2]
        return value in cached and isinstance(capacity, int) and capacity >= tuning.SMALLEST_CACHE

    def rule(writer: Writer, node: Node) -> Sequence[Value] | None:
        if node.op is Op.ATTENTION:
            return [_fused(writer, node, is_cache(node.args[1]) or is_cache(node.args[2]))]
        if node.op is Op.MATMUL and not node.args[2] and is_cache(node.args[1]):
            return _spelt_out(writer, node)
        return None

    return evolve(function, body=pruned(rewrite(function, rule).body))


def _is_spoilt_cache(initial: Value) -> bool:
    """Whether state starts with NaN or infinity, and so has to be read whole."""
    data = initial.data
    if data is None or not data.is_floating_point() or data.numel() < tuning.SMALLEST_CACHE:
        return False
    return data.itemsize > 1 and not all(map(math.isfinite, data.aminmax()))


def _versions_of(state: Collection[Value], function: Function) -> set[Value]:
    """State, and all that is made of it element by element."""
    found = set(state)
    for node in walk(function.body):
        passes_on = node.op in (Op.VIEW, Op.TAKE, aten.index_select.default) or is_pointwise(node)
        if (passes_on or node.overwrites or node.blocks) and not found.isdisjoint(node.reads()):
            found.update(node.results)
    return found


def _fused(writer: Writer, node: Node, is_over_cache: bool) -> Value:
    query, key, value, mask, scale = node.args
    capacity, dtype = key.shape[-2], query.dtype
    if is_over_cache and mask is not None and mask.shape[-1] == capacity:
        span = open_span(writer, mask, mask, closed_rows_are_zero=True)
        key, value, mask = span.of(key, -2), span.of(value, -2), span.of(mask, -1)
    query = writer.pointwise(aten.mul.Tensor, query, writer.scalar(scale, dtype))
    scores = writer.matmul(query, key, True)
    if mask is None:
        return writer.matmul(_softmax(writer, scores), value)
    # Eager gives zeros for a row that is all closed, where a plain softmax gives NaN.
    zero, closed = writer.scalar(0.0, dtype), writer.scalar(-math.inf, dtype)
    if mask.dtype == torch.bool:
        is_open, mask = mask, writer.pointwise(aten.where.self, mask, zero, closed)
    else:
        mask = writer.cast(mask, dtype)
        is_open = writer.pointwise(aten.ne.Tensor, mask, closed, dtype=torch.bool)
    rows = (*mask.shape[:-1], 1)
    any_open = writer.call(aten.any.dim, is_open, -1, True, dtype=torch.bool, shape=rows)
    mask = writer.pointwise(aten.where.self, any_open, mask, zero)
    weights = _softmax(writer, writer.pointwise(aten.add.Tensor, scores, mask))
    return writer.pointwise(
        aten.mul.Tensor, writer.matmul(weights, value), writer.cast(any_open, dtype)
    )


def _softmax(writer: Writer, scores: Value) -> Value:
    return writer.call(
        aten._softmax.default, scores, -1, False, dtype=scores.dtype, shape=scores.shape
    )


def _spelt_out(writer: Writer, product: Node) -> Sequence[Value] | None:
    weights, value, _, bias = product.args
    capacity, source = value.shape[-2], writer.unviewed(weights)
    while cast := writer.producer(source, aten._to_copy.default):
        source = writer.unviewed(cast.args[0])
    softmax = writer.producer(source, aten._softmax.default)
    if (
        softmax is None
        or source.shape[-1] != capacity
        or softmax.args[1] not in (-1, len(source.shape) - 1)
    ):
        return None
    mask = closing_mask(writer, softmax.args[0])
    if mask is None:
        return None
    # Another mask may close all that this one leaves open.
    total = without_products(writer, softmax.args[0])
    if total.shape[-1:] != (capacity,):
        return None
    span = open_span(writer, mask, total, closed_rows_are_zero=False)
    span.put(source, _softmax(writer, span.of(softmax.args[0], -1)))
    return [writer.matmul(span.of(weights, -1), span.of(value, -2), False, bias)]
