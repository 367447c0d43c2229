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
from multientry.lowering.passes.quantize.rounding import Rounded
from multientry.lowering.passes.quantize.weights import Weight

aten = torch.ops.aten
_ONE = torch.ones(())


@frozen(eq=False)
class Grid:
    """A constant that equals `integers * scales * input_scales`. The last two broadcast."""

    integers: Tensor
    scales: Tensor = _ONE
    input_scales: Tensor = _ONE
    rounds_inputs: bool = False
    names: tuple[str, ...] = ()

    @property
    def is_scaled(self) -> bool:
        """If not, the integers are just numbers, and no quantised weight."""
        return self.scales is not _ONE

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Grid":
        """The grid after an operator that only moves elements."""
        integers, scales, input_scales = (
            x if x is _ONE else move(x.expand(self.integers.shape))
            for x in (self.integers, self.scales, self.input_scales)
        )
        return evolve(self, integers=integers, scales=scales, input_scales=input_scales)

    def as_rows(self) -> Rounded | None:
        """With a row for each index of the first dimension, if 8 bits can hold that."""
        integers, scales, input_scales = (
            x.expand(self.integers.shape).flatten(1)
            for x in (self.integers, self.scales, self.input_scales)
        )
        changes = (scales[:, 1:] != scales[:, :-1]).any(0).nonzero().flatten() + 1
        scales = scales[:, :: math.gcd(integers.shape[1], *changes.tolist())]
        if (scales <= 0).any():  # XNNPACK needs positive scales.
            signs = scales.sign().to(torch.int16)[..., None]
            integers = (integers.reshape(*scales.shape, -1) * signs).flatten(1)
        if int(integers.max()) > 127 or not scales.isfinite().all():
            return None
        if self.input_scales is not _ONE and (input_scales != input_scales[:1]).any():
            return None
        return Rounded(
            integers.to(torch.int8).contiguous(),
            scales.abs().clamp(min=torch.finfo(torch.float32).tiny).contiguous(),
            None if self.input_scales is _ONE else input_scales[0].clone(),
            self.rounds_inputs,
        )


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
            return evolve(grid, scales=grid.scales * other.float())
        if grid.scales is not _ONE or (other != other.round()).any():
            return None
        return evolve(grid, integers=grid.integers.int() - other.int())


_FOLLOWED = (Op.VIEW, Op.TAKE, aten._to_copy.default, aten.mul.Tensor, aten.sub.Tensor)


def _grid(source: Value, weight: Weight) -> Grid:
    rounded = weight.rounded
    group_size = rounded.integers.shape[1] // rounded.scales.shape[1]
    matrices = rounded.integers, rounded.scales.repeat_interleave(group_size, 1)
    integers, scales = (in_source(source, weight, matrix) for matrix in matrices)
    given = rounded.input_scales
    input_scales = _ONE if given is None else in_source(source, weight, given)
    return Grid(integers, scales, input_scales, rounded.rounds_inputs, source.names)


def in_source(source: Value, weight: Weight, matrix: Tensor) -> Tensor:
    """A matrix like the weight's, with its elements in the order that the source has them."""
    tensor = weight.unfolded(matrix)
    if source.shape != tensor.shape:
        order = sorted(range(tensor.dim()), key=lambda dim: -weight.tensor.stride()[dim])
        tensor = tensor.permute(order).reshape(source.shape)
    return tensor.contiguous()
