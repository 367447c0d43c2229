"""Following a quantised weight through the views and the arithmetic before its layer.

This finds the weights that `quantize` rounded, and also those that the model dequantises itself,
however it spells `(integers - zero) * scales`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor

from multientry.lowering.ir.evaluate import constant_cone, evaluate
from multientry.lowering.ir.graph import Node, Op, Value
from multientry.lowering.passes.quantize.rotation import BLOCK
from multientry.lowering.passes.quantize.rounding import Rounded
from multientry.lowering.passes.quantize.weights import Weight

aten = torch.ops.aten
_ONE = torch.ones(())


@frozen(eq=False)
class Grid:
    """A constant that equals `integers * scales * input_scales + offsets`, which broadcast.

    If the weight is stored rotated, `places` has each integer's place among the stored ones.
    """

    integers: Tensor
    scales: Tensor = _ONE
    input_scales: Tensor = _ONE
    rounds_inputs: bool = False
    names: tuple[str, ...] = ()
    places: Tensor = _ONE
    offsets: Tensor = _ONE

    @property
    def is_scaled(self) -> bool:
        """If not, the integers are just numbers, and no quantised weight."""
        return self.scales is not _ONE

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Grid":
        """The grid after an operator that only moves elements."""
        names = ("integers", "scales", "input_scales", "places", "offsets")
        parts: dict[str, Any] = {name: getattr(self, name) for name in names}
        shape = self.integers.shape
        parts = {name: move(x.expand(shape)) for name, x in parts.items() if x is not _ONE}
        return evolve(self, **parts)

    def as_rows(self) -> Rounded | None:
        """With a row for each index of the first dimension, if 8 bits can hold that."""
        integers, scales, input_scales, offsets = (
            x.expand(self.integers.shape).flatten(1)
            for x in (self.integers, self.scales, self.input_scales, self.offsets)
        )
        changes = (scales[:, 1:] != scales[:, :-1]).any(0).nonzero().flatten() + 1
        group_size = math.gcd(integers.shape[1], *changes.tolist())
        if self.places is not _ONE and (group_size % BLOCK or not self._has_whole_blocks()):
            return None
        scales = scales[:, ::group_size]
        if (scales <= 0).any():  # XNNPACK needs positive scales.
            signs = scales.sign().to(torch.int16)[..., None]
            integers = (integers.reshape(*scales.shape, -1) * signs).flatten(1)
        if int(integers.max()) > 127 or not scales.isfinite().all():
            return None
        by_column = (self.input_scales, input_scales), (self.offsets, offsets)
        if any(own is not _ONE and (rows != rows[:1]).any() for own, rows in by_column):
            return None
        return Rounded(
            integers.to(torch.int8).contiguous(),
            scales.abs().clamp(min=torch.finfo(torch.float32).tiny).contiguous(),
            None if self.input_scales is _ONE else input_scales[0].clone(),
            self.rounds_inputs,
            self.places is not _ONE,
            None if self.offsets is _ONE else offsets[0].clone(),
        )

    def _has_whole_blocks(self) -> bool:
        blocks = self.places.reshape(-1, BLOCK)
        return bool((blocks[:, 0] % BLOCK == 0).all() and (blocks.diff() == 1).all())


class Grids:
    """The grid of each value of one method that has one."""

    def __init__(self, producers: Mapping[Any, Node], weights: Mapping[Value, Weight]) -> None:
        self._producers, self._weights = producers, weights
        self._last: tuple[Value, Grid] | None = None

    def of(self, value: Value, depth: int = 12) -> Grid | None:
        """`depth` ends the search in a long chain of arithmetic, which is no weight."""
        if not value.is_static or value.numel == 0:
            return None
        node = self._producers.get(value)
        if value in self._weights:
            return self._of_weight(value)
        if value.dtype in (torch.int8, torch.uint8):
            cone = constant_cone(self._producers, value)
            if cone is None:
                return None
            names = sorted(name for leaf in cone.leaves for name in leaf.names)
            return Grid(cone.run(), names=tuple(names))
        if node is None or node.op not in _FOLLOWED or not depth:
            return None
        for x, *rest in (node.args, node.args[::-1])[: 2 if node.op is aten.mul.Tensor else 1]:
            if grid := self.of(x, depth - 1):
                return self._after(node, grid, rest)
        return None

    def _of_weight(self, source: Value) -> Grid:
        """The last one is kept, since the experts of a layer are parts of one weight."""
        if self._last is None or self._last[0] is not source:
            self._last = source, _grid(source, self._weights[source])
        return self._last[1]

    def _after(self, node: Node, grid: Grid, rest: list[Any]) -> Grid | None:
        if node.op is Op.VIEW:
            return grid.moved(lambda x: x.reshape(node.result.shape))
        if node.op is Op.TAKE:
            if not all(isinstance(n, int) for n in (*rest[0], *rest[1], rest[2])):
                return None
            return grid.moved(lambda x: evaluate(node, (x.contiguous(), *rest))[0])
        if node.op is aten._to_copy.default:
            is_exact = grid.scales is _ONE and node.result.dtype.itemsize > 1
            return grid if is_exact or node.result.dtype.is_floating_point else None
        cone = constant_cone(self._producers, rest[0])
        if cone is None or grid.integers.shape != node.result.shape or rest[1:] not in ([], [1]):
            return None
        other = cone.run()
        if node.op is aten.mul.Tensor:
            offsets = _ONE if grid.offsets is _ONE else grid.offsets * other.float()
            return evolve(grid, scales=grid.scales * other.float(), offsets=offsets)
        if grid.scales is not _ONE or (other != other.round()).any():
            return None
        return evolve(grid, integers=grid.integers.int() - other.int())


_FOLLOWED = (Op.VIEW, Op.TAKE, aten._to_copy.default, aten.mul.Tensor, aten.sub.Tensor)


def _grid(source: Value, weight: Weight) -> Grid:
    rounded = weight.rounded
    group_size = rounded.integers.shape[1] // rounded.scales.shape[1]
    matrices = rounded.integers, rounded.scales.repeat_interleave(group_size, 1)
    integers, scales = (in_source(source, weight, matrix) for matrix in matrices)
    counted = None
    if rounded.rotates_inputs:
        counted = torch.arange(source.numel, dtype=torch.int32).view(rounded.integers.shape)
    input_scales, places, offsets = (
        _ONE if part is None else in_source(source, weight, part)
        for part in (rounded.input_scales, counted, rounded.offsets)
    )
    return Grid(
        integers, scales, input_scales, rounded.rounds_inputs, source.names, places, offsets
    )


def in_source(source: Value, weight: Weight, matrix: Tensor) -> Tensor:
    """A matrix like the weight's, with its elements in the order that the source has them."""
    tensor = weight.unfolded(matrix)
    if source.shape != tensor.shape:
        order = sorted(range(tensor.dim()), key=lambda dim: -weight.tensor.stride()[dim])
        tensor = tensor.permute(order).reshape(source.shape)
    return tensor.contiguous()
