"""Giving each block of state an offset in the state arena, the same for all methods."""

import torch

from multientry.lowering.ir.graph import Value
from multientry.lowering.ir.layout import Layout
from multientry.lowering.ir.writer import constant
from multientry.state import limits
from multientry.state.errors import Error
from multientry.state.layout import WHOLE, Block, Buffer, aligned
from multientry.state.manifest import READY
from multientry.state.signature import dtype_name


def lay_out(state: dict[Value, Value], buffers: tuple[Buffer, ...]) -> Layout:
    """`state` maps each block to its initial value, and each buffer refers to a block by index."""
    marker = constant(torch.tensor([WHOLE], dtype=torch.int32), (READY,))
    blocks, end = [], 0
    for source in (*state, marker):
        blocks.append(Block(source.names[0], dtype_name(source.dtype), source.shape, aligned(end)))
        end = blocks[-1].offset + blocks[-1].nbytes
    _check_limits(list(state), len(buffers), end)
    values = tuple(Value(s.dtype, s.shape, names=s.names) for s in (*state, marker))
    return Layout(tuple(blocks), buffers, (*state.values(), marker), values)


def _check_limits(state: list[Value], buffers: int, nbytes: int) -> None:
    if buffers > limits.BUFFERS:
        raise Error(
            f"A program holds at most {limits.BUFFERS} buffers.", "Merge some into one tensor."
        )
    if nbytes > limits.STATE_BYTES:
        raise Error(
            f"State takes {nbytes:,} bytes, and the limit is {limits.STATE_BYTES:,}.",
            "Make it smaller.",
        )
    for source in state:
        if source.numel > limits.TENSOR_ELEMENTS:
            raise Error(
                f"{source.names[0]} has more than {limits.TENSOR_ELEMENTS:,} elements.", "Split it."
            )
        if READY in source.names:
            raise Error(f"The buffer name {READY!r} is reserved.", "Give it another name.")
