"""Seeded arguments for a method: like its example, but with other sizes and values."""

import math
import random
from collections.abc import Collection, Iterable
from typing import Any, Literal

import torch
from torch import Tensor

from multientry.lowering.capture.model.trees import map_leaves
from multientry.state.signature import (
    GroupSpec,
    NumberSpec,
    Signature,
    Size,
    Spec,
    TensorSpec,
    leaves,
)

Sizes = Literal["smallest", "largest", "middle", "any"]
# Usual values stay in the example's range. With "nan" or "inf", each float tensor holds one.
Values = Literal["usual", "bold", "nan", "inf"]

# A number in the code that lies outside this range is a guard or a mark, and no value to try.
_LEAST_THRESHOLD, _GREATEST_THRESHOLD = 1e-4, 2**16


class Sampler:
    """`extents` are the sizes of the model's dimensions, which is where indices end.

    `thresholds` are the numbers that the code compares with. More may come as it runs.
    """

    def __init__(self, seed: int, extents: Iterable[int], thresholds: Collection[float]) -> None:
        self.random = random.Random(seed)
        self._generator = torch.Generator().manual_seed(self.random.getrandbits(63))
        self._extents = sorted({2, 8, *extents} - {0})
        self._thresholds = thresholds

    def arguments(
        self, signature: Signature, example: dict[str, Any], sizes: Sizes, most: int, values: Values
    ) -> dict[str, Any]:
        """A value for each parameter. No dynamic size exceeds `most` if it can be less."""
        dimensions = self._dimensions(signature, sizes, most)

        def vary(spec: Spec, value: Any) -> Any:
            if isinstance(spec, GroupSpec):
                if spec.type == "dict":
                    items = dict(zip(spec.keys, spec.items, strict=True))
                    return {key: vary(items[key], item) for key, item in value.items()}
                specs = (leaf for _, leaf in leaves(spec, ""))
                return map_leaves(lambda leaf: vary(next(specs), leaf), value)
            # One argument out of range spoils a call, so not all of them stray at once.
            own = "usual" if values == "bold" and self.random.random() < 0.3 else values
            if isinstance(spec, TensorSpec):
                shape = [self._size(size, dimensions, sizes, most) for size in spec.shape]
                return self._tensor(value, shape, own)
            if isinstance(spec, NumberSpec) and spec.fixed is None:
                dtype = torch.float64 if spec.type == "float" else None
                return self._tensor(torch.tensor(value, dtype=dtype), [], own).item()
            return value

        return {p.name: vary(p.spec, example[p.name]) for p in signature.parameters}

    def _dimensions(self, signature: Signature, sizes: Sizes, most: int) -> dict[str, int]:
        bounds: dict[str, tuple[int, int]] = {}
        for size in argument_sizes(signature):
            if size.dimension is not None:
                low = -((size.shift - size.minimum) // size.scale)
                high = (size.maximum - size.shift) // size.scale
                others = bounds.get(size.dimension, (low, high))
                bounds[size.dimension] = max(low, others[0]), min(high, others[1])
        return {name: self._between(*bound, sizes, most) for name, bound in bounds.items()}

    def _size(self, size: Size, dimensions: dict[str, int], sizes: Sizes, most: int) -> int:
        if size.dimension is None:
            return self._between(size.minimum, size.maximum, sizes, most)
        return size.scale * dimensions[size.dimension] + size.shift

    def _between(self, low: int, high: int, sizes: Sizes, most: int) -> int:
        high = max(low, min(high, most))
        if sizes == "middle":
            quarter = (high - low) // 4
            return self.random.randint(low + quarter, high - quarter)
        if sizes != "any":
            return low if sizes == "smallest" else high
        # Small sizes are the likeliest, so that a cache takes several calls to fill.
        return min(high, low - 1 + int((high - low + 2) ** self.random.random()))

    def _tensor(self, example: Tensor, shape: list[int], kind: Values) -> Tensor:
        count, strays = math.prod(shape), kind == "bold"
        known = example.detach().reshape(-1)
        if not len(known):
            known = torch.zeros(1, dtype=example.dtype)
        if example.dtype is torch.bool:
            share = self.random.choice([0, 0.5, 0.5, 1]) if strays else known.double().mean()
            values = torch.rand(count, generator=self._generator) < share
        elif example.is_floating_point() or example.is_complex():
            values = self._floats(known, count, strays)
            if kind in ("nan", "inf"):
                values[:1] = float(kind)
        else:
            values = self._integers(known.long(), count, strays, torch.iinfo(example.dtype))
        return values.to(example.dtype).reshape(shape)

    def _floats(self, known: Tensor, count: int, strays: bool) -> Tensor:
        known = known.to(torch.complex128 if known.is_complex() else torch.float64)
        if not strays:
            picks = known[torch.randint(len(known), (count,), generator=self._generator)]
            return picks * (1 - torch.rand(count, generator=self._generator) / 2)
        if self.random.random() < 0.05:
            return known.new_zeros(count)
        if threshold := self._threshold():
            return self._around(threshold, count).to(known.dtype)
        finite = known[known.isfinite() & (known != 0)]
        scale = float(finite.abs().median()) if len(finite) else 1.0
        values = torch.randn(count, dtype=known.dtype, generator=self._generator)
        # A shift of the whole tensor takes a branch on its sum or its sign either way.
        shift = self.random.choice([0, 0, -2, 2])
        return (values + shift) * scale * self.random.choice([0.25, 1, 1, 3])

    def _around(self, threshold: float, count: int) -> Tensor:
        """Floats whose largest, mean, norm or sum lies a little to either side of a threshold."""
        share = self.random.choice([1, 1, 1, math.sqrt(count or 1), count or 1])
        centre = threshold / share * self.random.choice([-1.5, 0.3, 0.7, 1.5, 1.5, 3])
        return centre * (1 + torch.randn(count, dtype=torch.float64, generator=self._generator) / 8)

    def _threshold(self) -> float:
        """One of the thresholds for about every third value, and otherwise 0."""
        usable = [n for n in self._thresholds if _LEAST_THRESHOLD <= abs(n) <= _GREATEST_THRESHOLD]
        return self.random.choice(usable) if usable and self.random.random() < 0.35 else 0

    def _integers(self, known: Tensor, count: int, strays: bool, info: torch.iinfo) -> Tensor:
        low, high = min(int(known.min()), 0), int(known.max())
        if strays:
            extent = self.random.choice(self._extents)
            low = self.random.choice([low, low, low, -extent])
            high = self.random.choice([extent - 1, extent - 1, 2 * abs(high) + 1])
            if threshold := int(self._threshold()):
                low, high = threshold - 1, threshold + count
        low = min(max(low, info.min, -(2**61)), info.max)
        high = max(low, min(high, info.max, 2**61))
        if count <= high - low + 1:
            if (known.diff() == 1).all() and self.random.random() < 0.5:  # Positions, perhaps.
                last = high - count + 1
                start = self.random.choice([low, last, self.random.randint(low, last)])
                return torch.arange(start, start + count)
            # Eager leaves it open which write to a repeated index wins.
            if len(known.unique()) == len(known):
                distinct = self.random.sample(range(low, high + 1), count)
                return torch.tensor(distinct, dtype=torch.int64)
        return torch.randint(low, high + 1, (count,), generator=self._generator)


def argument_sizes(signature: Signature) -> list[Size]:
    specs = [spec for _, spec in signature.inputs() if isinstance(spec, TensorSpec)]
    return [size for spec in specs for size in spec.shape]
