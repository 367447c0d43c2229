"""Giving each block of state its one place."""

import torch
from attrs import frozen

from multientry.lowering.capture.sources import Sources
from multientry.lowering.graph import Value
from multientry.lowering.trees import check_tensor
from multientry.lowering.writer import constant
from multientry.state import limits
from multientry.state.errors import Error
from multientry.state.layout import ALIGNMENT, OVERREAD, Block, Buffer
from multientry.state.manifest import READY
from multientry.state.signature import dtype_name

# Neither 0, which fresh memory holds, nor 1, which Android passes for an input that is left out.
MARKER = 0x6D656E74


@frozen(eq=False)
class Layout:
    """`sources` hold the initial value of each block, and `values` stand for it in the graphs."""

    blocks: tuple[Block, ...]
    buffers: tuple[Buffer, ...]
    sources: tuple[Value, ...]
    values: tuple[Value, ...]

    @property
    def nbytes(self) -> int:
        return aligned(self.blocks[-1].offset + self.blocks[-1].nbytes) + OVERREAD


def aligned(offset: int, alignment: int = ALIGNMENT) -> int:
    return -(-offset // alignment) * alignment


def lay_out(state: list[Value], sources: Sources) -> Layout:
    marker = constant(torch.tensor([MARKER], dtype=torch.int32), (READY,))
    blocks, buffers, end = [], [], 0
    for number, source in enumerate(state):
        for name in source.names:
            tensor, location = sources.tensors[name], sources.named(name)
            check_tensor(tensor, f"The buffer {name}")
            buffers.append(
                Buffer(name, number, tuple(tensor.shape), location.strides, location.start)
            )
    for source in (*state, marker):
        blocks.append(Block(source.names[0], dtype_name(source.dtype), source.shape, aligned(end)))
        end = blocks[-1].offset + blocks[-1].nbytes
    _check_limits(state, len(buffers), end)
    values = tuple(Value(s.dtype, s.shape, names=s.names) for s in (*state, marker))
    return Layout(tuple(blocks), tuple(buffers), (*state, marker), values)


def _check_limits(state: list[Value], buffers: int, nbytes: int) -> None:
    if buffers > limits.BUFFERS:
        raise Error(
            f"A program holds at most {limits.BUFFERS} buffers. Merge some into one tensor."
        )
    if nbytes > limits.STATE_BYTES:
        raise Error(
            f"State takes {nbytes:,} bytes, and the limit is {limits.STATE_BYTES:,}. "
            "Make it smaller."
        )
    for source in state:
        if source.numel > limits.TENSOR_ELEMENTS:
            raise Error(
                f"{source.names[0]} has more than {limits.TENSOR_ELEMENTS:,} elements. Split it."
            )
        if READY in source.names:
            raise Error(f"The buffer name {READY!r} is reserved. Give it another name.")
