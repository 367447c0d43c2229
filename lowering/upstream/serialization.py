"""The parts of ExecuTorch's serialiser.

The whole of it would store a weight twice if a kernel and a delegate both read it.
"""

from executorch.exir._serialize._flatbuffer_program import (
    _program_to_flatbuffer as program_to_flatbuffer,
)
from executorch.exir._serialize._program import _ExtendedHeader as ExtendedHeader
from executorch.exir._serialize._program import _insert_flatbuffer_header as insert_header

__all__ = ["ExtendedHeader", "insert_header", "program_to_flatbuffer"]
