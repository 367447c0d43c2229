"""Seeded arguments for a method: like its example, but with other sizes and values."""

import math
import random
from collections.abc import Iterable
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

Sizes = Literal["smallest", "largest", "any"]


class Sampler:
    """`extents` are the sizes of the model's dimensions, which is where indices end."""

    def __init__(self, seed: int, extents: Iterable[int]) -> None:
        self.random = random.Random(seed)
        self._generator = torch.Generator().manual_seed(self.random.getrandbits(63))
        self._extents = sorted({2, 8, *extents} - {0})

    def arguments(
        self, signature: Signature, example: dict[str, Any], sizes: Sizes, bold: bool
    ) -> dict[str, Any]:
        """A value for each parameter. Unless `bold`, values stay in the example's range."""
        dimensions = self._dimensions(signature, sizes)

        def vary(spec: Spec, value: Any) -> Any:
            if isinstance(spec, GroupSpec):
                if spec.type == "dict":
                    items = dict(zip(spec.keys, spec.items, strict=True))
                    return {key: vary(items[key], item) for key, item in value.items()}
                specs = (leaf for _, leaf in leaves(spec, ""))
                return map_leaves(lambda leaf: vary(next(specs), leaf), value)
            # One argument out of range spoils a call, so not all of them stray at once.
            strays = bold and self.random.random() < 0.7
            if isinstance(spec, TensorSpec):
                shape = [self._size(size, dimensions, sizes) for size in spec.shape]
                return self._tensor(value, shape, strays)
            if isinstance(spec, NumberSpec) and spec.fixed is None:
                dtype = torch.float64 if spec.type == "float" else None
                return self._tensor(torch.tensor(value, dtype=dtype), [], strays).item()
            return value

        return {p.name: vary(p.spec, example[p.name]) for p in signature.parameters}

    def _dimensions(self, signature: Signature, sizes: Sizes) -> dict[str, int]:
        bounds: dict[str, tuple[int, int]] = {}
        for size in argument_sizes(signature):
            if size.dimension is not None:
                low = -((size.shift - size.minimum) // size.scale)
                high = (size.maximum - size.shift) // size.scale
                others = bounds.get(size.dimension, (low, high))
                bounds[size.dimension] = max(low, others[0]), min(high, others[1])
        return {name: self._between(*bound, sizes) for name, bound in bounds.items()}

    def _size(self, size: Size, dimensions: dict[str, int], sizes: Sizes) -> int:
        if size.dimension is None:
            return self._between(size.minimum, size.maximum, sizes)
        return size.scale * dimensions[size.dimension] + size.shift

    def _between(self, low: int, high: int, sizes: Sizes) -> int:
        if sizes != "any":
            return low if sizes == "smallest" else high
        # Small sizes are the likeliest, so that a cache takes several calls to fill.
        return min(high, low - 1 + int((high - low + 2) ** self.random.random()))

    def _tensor(self, example: Tensor, shape: list[int], strays: bool) -> Tensor:
        count = math.prod(shape)
        known = example.detach().reshape(-1)
        if not len(known):
            known = torch.zeros(1, dtype=example.dtype)
        if example.dtype is torch.bool:
            share = self.random.choice([0, 0.5, 0.5, 1]) if strays else known.double().mean()
            values = torch.rand(count, generator=self._generator) < share
        elif example.is_floating_point() or example.is_complex():
            values = self._floats(known, count, strays)
        else:
            values = self._integers(known.long(), count, strays, torch.iinfo(example.dtype))
        return values.to(example.dtype).reshape(shape)

    def _floats(self, known: Tensor, count: int, strays: bool) -> Tensor:
        known = known.to(torch.complex128 if known.is_complex() else torch.float64)
        if not strays:
            picks = known[torch.randint(len(known), (count,), generator=self._generator)]
            return picks * (1 - torch.rand(count, generator=self._generator) / 2)
        finite = known[known.isfinite() & (known != 0)]
        scale = float(finite.abs().median()) if len(finite) else 1.0
        values = torch.randn(count, dtype=known.dtype, generator=self._generator)
        # A shift of the whole tensor takes a branch on its sum or its sign either way.
        shift = self.random.choice([0, 0, -2, 2])
        return (values + shift) * scale * self.random.choice([0.25, 1, 1, 3])

    def _integers(self, known: Tensor, count: int, strays: bool, info: torch.iinfo) -> Tensor:
        low, high = min(int(known.min()), 0), int(known.max())
        if strays:
            extent = self.random.choice(self._extents)
            low = self.random.choice([low, low, low, -extent])
            high = self.random.choice([extent - 1, extent - 1, 2 * abs(high) + 1])
        low = max(low, info.min, -(2**61))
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
