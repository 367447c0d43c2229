"""The state of a decoder: keys and values of a fixed capacity, and one position."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn


class Rows(nn.Module):
    """One attention layer's keys and values, each (1, heads, capacity, width)."""

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, capacity: int) -> None:
        super().__init__()
        for name, like in (("keys", keys), ("values", values)):
            self.register_buffer(name, like.new_zeros(1, like.shape[1], capacity, like.shape[3]))


def rows_like(layers: Iterable[Any], capacity: int) -> Any:
    """Empty rows for those layers of a transformers cache that hold any, by layer number."""
    return nn.ModuleDict(
        {
            str(number): Rows(layer.keys, layer.values, capacity)
            for number, layer in enumerate(layers)
            if getattr(layer, "keys", None) is not None
        }
    )


class KVCache(nn.Module):
    """Rows from `position` on are stale, and attention gives them a weight of zero.

    That hides a stale row only while it is finite, since zero times infinity is NaN. So
    `spoiled` is the end of the last write that was not, and rewinding clears rows up to there.
    It is 0 for a healthy model, whose rewind then writes nothing but the position.
    """

    position: torch.Tensor
    spoiled: torch.Tensor
    # An encoder-decoder adds the rows that it attends across to, and how many are filled.
    cross: Any
    input_length: torch.Tensor

    def __init__(self, layers: Iterable[Any], capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.layers = rows_like(layers, capacity)
        self.register_buffer("position", torch.tensor(0))
        self.register_buffer("spoiled", torch.tensor(0))

    def claim(self, count: int) -> int:
        """The position of the next token, given that `count` more must fit."""
        start: Any = self.position.item()
        torch._check(start >= 0, lambda: "The cache's position is negative. Call reset.")
        torch._check(
            start + count <= self.capacity,
            lambda: (
                f"The cache is full: these tokens would pass its capacity of {self.capacity}. "
                "Call reset or rewind, or export with a larger max_length."
            ),
        )
        return start

    def advance(self, count: int, written: list[torch.Tensor]) -> None:
        """Moves past `count` tokens, whose keys and values were `written`."""
        # Squares also catch a key so large that its score would overflow.
        widths = {rows.shape[3] for rows in written}
        groups = [torch.cat([r for r in written if r.shape[3] == w], 1) for w in sorted(widths)]
        energy = torch.stack([(group * group).sum() for group in groups]).sum()
        self.position.add_(count)
        reach = torch.maximum(self.spoiled, self.position)
        self.spoiled.copy_(torch.where(energy < torch.inf, self.spoiled, reach))

    def rewind(self, position: int) -> None:
        current: Any = self.position.item()
        torch._check(position >= 0, lambda: "rewind got a negative position. Count from 0.")
        torch._check(
            position <= current,
            lambda: "rewind cannot go forward. Pass a position from 0 up to position().",
        )
        self.position.fill_(position)
        stale: Any = (self.spoiled - self.position).clamp(0, self.capacity).item()
        torch._check(stale >= 0)
        torch._check(stale <= self.capacity)
        index = torch.arange(stale) + self.position
        for rows in self.layers.buffers():
            rows.index_copy_(2, index, rows.new_zeros(1, rows.shape[1], stale, rows.shape[3]))
        self.spoiled.copy_(torch.minimum(self.spoiled, self.position))
