"""Finding where a model that arrives quantised rounds its activations to 8 bits."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from multientry.lowering.ir.evaluate import constant_cone
from multientry.lowering.ir.graph import Function, Node, Value
from multientry.lowering.ir.patterns import before_views_and_casts, match, number_in
from multientry.lowering.ir.quantized import FAKE_QUANTIZE
from multientry.lowering.ir.writer import Writer, rewrite

aten = torch.ops.aten
_SCALED = (aten.mul.Tensor, "x", "inverse")
_LEVELS = (
    aten.clamp.default,
    [
        (aten.add.Tensor, (aten.round.default, _SCALED), "zero"),
        (aten.round.default, (aten.add.Tensor, _SCALED, "zero")),
    ],
    "least",
    "most",
)
_HIGH, _LOW = (
    [(bound, (extreme, "x")) for bound in (aten.clamp.default, other) for extreme in extremes]
    for other, *extremes in (
        (aten.maximum.default, aten.max.default, aten.amax.default),
        (aten.minimum.default, aten.min.default, aten.amin.default),
    )
)
# The scale that spreads the range of `x` over 256 levels.
_DYNAMIC_SCALE = (
    aten.clamp.default,
    (aten.div.Tensor, (aten.sub.Tensor, _HIGH, _LOW), 255),
    "floor",
)
# PT2E's floor for that scale. A higher one rounds more coarsely than XNNPACK would.
_HIGHEST_FLOOR = 2**-12


def mark_static_rounding(function: Function) -> Function:
    """Makes one node of each rounding with a fixed scale, so that XNNPACK can stay in 8 bits."""
    return rewrite(function, _static)


def without_dynamic_rounding(writer: Writer, x: Value) -> tuple[Value, bool]:
    """`x` before it was rounded with a scale from its own range, and whether it was."""
    found = _rounding(writer, writer.producers.get(before_views_and_casts(writer, x)))
    scale = found and match(writer, before_views_and_casts(writer, found["scale"]), _DYNAMIC_SCALE)
    if not found or not scale or writer.unviewed(scale["x"]) is not writer.unviewed(found["x"]):
        return x, False
    floor = number_in(writer, scale["floor"])
    if floor is None or floor > _HIGHEST_FLOOR or not _is_undone(writer, found):
        return x, False
    return writer.view(writer.cast(found["x"], x.dtype), x.shape), True


def _is_undone(writer: Writer, found: dict[str, Any]) -> bool:
    """Whether a rounding ends by undoing its own scale and zero point, which follows the scale."""
    scale, zero, subtracted, inverse = (
        before_views_and_casts(writer, found[key]) if isinstance(found[key], Value) else None
        for key in ("scale", "zero", "subtracted", "inverse")
    )
    reciprocal = (aten.reciprocal.default, "scale")
    inverted = match(writer, inverse, [reciprocal, (aten.mul.Tensor, reciprocal, 1)])
    if not inverted or before_views_and_casts(writer, inverted["scale"]) is not scale:
        return False
    return zero is not None and zero is subtracted and not constant_cone(writer.producers, zero)


def _static(writer: Writer, node: Node) -> Sequence[Value] | None:
    found = _rounding(writer, node)
    if found is None or node.result.dtype != torch.float32 or found["x"].dtype != torch.float32:
        return None
    if constant_cone(writer.producers, found["x"]):  # A weight is rounded at export.
        return None
    scale, inverse, zero = (number_in(writer, found[key]) for key in ("scale", "inverse", "zero"))
    if None in (scale, inverse, zero) or zero != number_in(writer, found["subtracted"]):
        return None
    x, zero = found["x"], zero - found["least"] - 128
    is_usual = math.isclose(scale * inverse, 1, rel_tol=1e-6) and 1e-30 < scale < 1e30
    if not (is_usual and zero in range(-128, 128) and 0 < len(x.shape) <= 6 and 0 not in x.shape):
        return None
    rounded = writer.call(FAKE_QUANTIZE, x, scale, int(zero), dtype=x.dtype, shape=x.shape)
    return [writer.view(rounded, node.result.shape)]


def _rounding(writer: Writer, node: Node | None) -> dict[str, Any] | None:
    """The parts of `(clamp(round(x * inverse) + zero, least, most) - subtracted) * scale`."""
    if node is None or node.op is not aten.mul.Tensor:
        return None
    shifted = writer.producer(before_views_and_casts(writer, node.args[0]), aten.sub.Tensor)
    found = shifted and match(writer, before_views_and_casts(writer, shifted.args[0]), _LEVELS)
    if not shifted or not found or found["x"].numel != node.result.numel:
        return None
    limits = found["least"], found["most"]
    if limits not in ((-128, 127), (0, 255)):
        return None
    return found | {"scale": node.args[1], "subtracted": shifted.args[1]}
