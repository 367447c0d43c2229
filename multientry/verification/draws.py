"""Giving eager the random numbers that the file draws."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from multientry.lowering.capture.random.operators import SAMPLED, native_dropout, rrelu, sample
from multientry.lowering.capture.random.stream import (
    KEY_STEPS,
    MULTIPLIERS,
    ROUNDS,
    WORD,
    Shape,
    Stream,
)
from multientry.lowering.upstream.kernels import by_name, positional
from multientry.lowering.upstream.operators import OpOverload, name_of
from multientry.lowering.upstream.pytrees import pytree
from multientry.verification.modes import OperatorMode

aten = torch.ops.aten


def philox(seed: int, block: Sequence[Any]) -> tuple[Any, ...]:
    """Philox4x32-10 on four words, or on four tensors of them."""
    a, b, c, d = block
    for number in range(ROUNDS):
        keys = [(seed >> 32 * half & WORD) + number * KEY_STEPS[half] for half in (0, 1)]
        first, second = a * MULTIPLIERS[0], c * MULTIPLIERS[1]
        mixed = ((second >> 32) + c) ^ b ^ keys[0], second, ((first >> 32) + a) ^ d ^ keys[1], first
        a, b, c, d = (word & WORD for word in mixed)
    return a, b, c, d


class _EagerStream(Stream):
    def words(self, shape: Shape, depth: int) -> Sequence[Tensor]:
        count = math.prod(shape)
        counts = self.counter + torch.arange((count + 3) // 4)
        self.counter += len(counts)
        block = counts & WORD, counts >> 32, torch.arange(depth)[:, None], 0
        a, b, c, d = philox(int(self.seed), block)
        return [row[:count].view(shape) for row in torch.cat([a, c, b, d], 1)]


class SameDraws(OperatorMode):
    """Random operators draw from the generator that a borrowed model holds."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model

    def run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        given = by_name(op, tuple(positional(op, args, kwargs)))
        return self._drawn(op, given, lambda: op(*args, **kwargs))

    def _drawn(self, op: Any, given: dict[str, Any], run: Any) -> Any:
        stream = _EagerStream(vars(self._model))
        if op in SAMPLED:
            # PyTorch's own operator checks the arguments and lays out the result. It may also
            # write to an argument.
            before = pytree.tree_map_only(Tensor, Tensor.clone, given)
            return run().copy_(sample(stream, op, before))
        if op is aten.native_dropout.default and given["train"] is not False and 0 < given["p"] < 1:
            return native_dropout(stream, given["input"], given["p"])
        if name_of(op) in ("rrelu_with_noise", "rrelu_with_noise_") and given["training"]:
            x = given["self"]
            result = rrelu(stream, x, given["noise"], given["lower"], given["upper"])
            return x.copy_(result) if name_of(op).endswith("_") else result
        return run()
