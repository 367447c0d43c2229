"""The blocks of state, as values of the IR."""

from attrs import frozen

from multientry.lowering.ir.graph import Value
from multientry.state.layout import OVERREAD, Block, Buffer, aligned


@frozen(eq=False)
class Layout:
    """`values` stand for the blocks in the graphs.

    `sources` hold their initial values. One that is smaller than its block is followed by zeros.
    """

    blocks: tuple[Block, ...]
    buffers: tuple[Buffer, ...]
    sources: tuple[Value, ...]
    values: tuple[Value, ...]

    @property
    def marker(self) -> Value:
        return self.values[-1]

    @property
    def nbytes(self) -> int:
        return aligned(self.blocks[-1].offset + self.blocks[-1].nbytes) + OVERREAD
