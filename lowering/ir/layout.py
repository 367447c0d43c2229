"""The blocks of state, as values of the IR."""

from attrs import frozen

from multientry.lowering.ir.graph import Value
from multientry.state.layout import OVERREAD, Block, Buffer, aligned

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
