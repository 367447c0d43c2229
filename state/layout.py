"""Where state lives."""

import math

from attrs import frozen

from multientry.state.signature import dtype_named

SCRATCH_ARENA = 1
STATE_ARENA = 2
ALIGNMENT = 16
# XNNPACK's kernels may read this far past the end of a tensor.
OVERREAD = 16

# The last block is the marker, one int32. `reset_state` sets it to WHOLE, which is neither 0, as
# in fresh memory, nor 1, which Android passes for an input that is left out. A method sets it to
# HALF_WRITTEN for as long as it is writing state.
WHOLE = 0x6D656E74
HALF_WRITTEN = 0x68616C66


@frozen
class Block:
    """A dense tensor of state: one buffer, or the memory that aliased buffers share.

    With shared state it lies at `offset` in the state arena, and `get_attribute(name)` of
    `reset_state` aliases it. With caller state it is an input of each method that touches it.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtype_named(self.dtype).itemsize


@frozen
class Buffer:
    """A tensor of state under the user's name: `block.as_strided(shape, strides, start)`."""

    name: str
    block: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int


def aligned(offset: int, alignment: int = ALIGNMENT) -> int:
    return -(-offset // alignment) * alignment
