"""The generator behind every random number, and the basic distributions made from its words.

It is Philox4x32-10, which turns a seed and a counter into a block of four 32-bit words. So its
state is two integers, and a whole tensor is drawn at once. What is made from the words is written
with plain operators, which are traced into the file, and which `verify` runs in eager.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from multientry.state.manifest import RESERVED_PREFIX

MANUAL_SEED = "manual_seed"
SEED, COUNTER = f"{RESERVED_PREFIX}seed", f"{RESERVED_PREFIX}counter"

WORD = 2**32 - 1
ROUNDS = 10
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
# Words are kept in int64, which the product of two would overflow. So each multiplier is taken
# less 2**32, and a round adds what that leaves out to the product's high word.
MULTIPLIERS = (0xD2511F53 - 2**32, 0xCD9E8D57 - 2**32)

Shape = Sequence[Any]


def manual_seed(model: torch.nn.Module, seed: int) -> None:
    """Starts the random numbers again, from this seed."""
    getattr(model, SEED).fill_(seed)
    getattr(model, COUNTER).zero_()


class Stream(ABC):
    """Draws from the generator among these tensors, and moves its counter on.

    The last four methods are those of eager, which a trace replaces with its own.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.seed, self.counter = tensors[SEED], tensors[COUNTER]

    @abstractmethod
    def words(self, shape: Shape, depth: int) -> Sequence[Tensor]:
        """`depth` tensors of words, each from a block for every four elements.

        A block's input is (low word of its count, high word, number of the tensor, 0), so neither
        the first tensor nor the counter depends on `depth`. A tensor holds word 0 of all its
        blocks, and then words 2, 1 and 3.
        """

    def uniform(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        """Strictly between 0 and 1. In float64 they are the same numbers, with more digits."""
        if dtype != torch.float64:
            (word,) = self.words(shape, 1)
            return ((word >> 8) | 1).float() * 2.0**-24
        high, low = self.words(shape, 2)
        return (((high << 21) | (low >> 11)) | 1).double() * 2.0**-53

    def normal(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        """The Box-Muller transform, which makes two normal numbers from two uniform ones."""
        count = math.prod(shape)
        pairs = (count + 1) // 2
        first, second = self.uniform((2, pairs), dtype).unbind()
        radius, angle = (first.log() * -2).sqrt(), second * math.tau
        both = torch.cat([radius * angle.cos(), radius * angle.sin()])
        return both.narrow(0, 0, count).view(shape)

    def integers(self, shape: Shape, low: Any, high: Any) -> Tensor:
        """From `low` up to but not including `high`, by the remainder of 63 bits."""
        first, second = self.words(shape, 2)
        span = high - low
        if not isinstance(span, int) or span < 2**63:
            return (((first >> 1) << 32) | second) % span + low
        signed = (first - 2**31) * 2**32 + second
        return torch.where((signed < low) | (signed > high - 1), signed ^ -(2**63), signed)

    def require(self, holds: Any, message: str) -> None:
        """`holds` is a truth value, or a tensor of them."""
        if not torch.as_tensor(holds).all():
            raise RuntimeError(message)

    def pick(self, x: Tensor, dim: int, index: Tensor) -> Tensor:
        """`x.gather(dim, index)`, for an index that is certain to be in range."""
        return x.gather(dim, index)

    def branch(self, condition: Any, *sides: Callable[[], Tensor]) -> Tensor:
        return sides[0 if condition else 1]()

    def loop(
        self, goes_on: Callable[..., Tensor], step: Callable[..., Any], *carried: Tensor
    ) -> Sequence[Tensor]:
        while goes_on(*carried):
            carried = step(*carried)
        return carried
