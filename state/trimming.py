"""Storing only the filled part of a buffer.

State tends to fill from the start of a dimension, as a cache does with each token, and the rest
keeps one initial value. So the buffer's last element stands for all the elements past that part.
"""

import math

import numpy as np
import torch
from attrs import frozen
from torch import Tensor

# A buffer stays whole unless trimming saves more than this. The C++ header has the same rule.
LEAST_SAVING = 1024
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@frozen(eq=False)
class Trimmed:
    """A tensor of `shape` that starts with `part` in every dimension.

    Each of its other elements has the bytes of `fill`, which is empty if there are none.
    """

    part: Tensor
    shape: tuple[int, ...]
    fill: bytes = b""

    def filler(self) -> Tensor:
        return torch.frombuffer(bytearray(self.fill), dtype=self.part.dtype)[0]

    def corner(self, tensor: Tensor) -> Tensor:
        """The view of a tensor of `shape` where `part` belongs."""
        return tensor[tuple(map(slice, self.part.shape))]

    def whole(self) -> Tensor:
        if not self.fill:
            return self.part
        tensor = self.filler().expand(self.shape).clone(memory_format=torch.contiguous_format)
        self.corner(tensor).copy_(self.part)
        return tensor


def trim(tensor: Tensor) -> Trimmed:
    """The result's `part` is a view of the tensor."""
    shape = tuple(tensor.shape)
    if tensor.nbytes > LEAST_SAVING:
        bits = _bits(tensor)
        last = bits[(-1,) * len(shape)]
        differs = bits != last
        sizes = _filled_sizes(differs.any(-1) if differs.ndim > len(shape) else differs)
        if tensor.nbytes - math.prod(sizes) * tensor.itemsize > LEAST_SAVING:
            return Trimmed(tensor[tuple(map(slice, sizes))], shape, last.tobytes())
    return Trimmed(tensor, shape)


def _bits(tensor: Tensor) -> np.ndarray:
    """The elements as integers, so that -0.0 differs from 0.0 and a NaN equals itself."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.itemsize not in _INTEGERS:
        tensor = torch.view_as_real(tensor)
    return tensor.view(_INTEGERS[tensor.itemsize]).numpy()


def _filled_sizes(differs: np.ndarray) -> list[int]:
    """For each dimension, one more than the highest index at which an element is true."""
    sizes = []
    while differs.ndim:
        last = differs.tobytes().rfind(True)
        sizes.append(last // math.prod(differs.shape[1:]) + 1)
        differs = np.asarray(differs[: sizes[-1]].any(0))
    return sizes
