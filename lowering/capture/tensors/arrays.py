"""Tensors that share their memory with a NumPy array in eager.

The trace has a constant for such a tensor, and does not see what NumPy does. So neither side may be
written while the other could still be read.
"""

import sys
from typing import Any

import torch

from multientry.lowering.capture.tensors.copies import Memory
from multientry.lowering.ir.constants import raw_bytes
from multientry.lowering.upstream.tracing import untraced
from multientry.state.errors import Refusal

_REMEDY = "Copy one of the two, with .clone() or .copy()."
# The real tensor, our table, and the argument of `getrefcount`.
_OWN_REFERENCES = 3


class Arrays:
    def __init__(self) -> None:
        self._shared: dict[Memory, list[tuple[torch.Tensor, torch.Tensor, str]]] = {}
        self._arrays: dict[Memory, Any] = {}
        self._older: set[Memory] = set()

    def add(self, memory: Memory, real: torch.Tensor, line: str, is_new: bool = False) -> None:
        """`real` lies over the array's memory. A tensor that `is_new` was made from the array."""
        self._older.update([] if is_new else [memory])
        with untraced():
            self._shared.setdefault(memory, []).append((real, real.clone(), line))

    def name(self, memory: Memory, array: Any) -> None:
        """With the array itself, it can turn out that the code has no other way to it."""
        if array.base is None:
            self._arrays[memory] = array

    def check_write(self, memory: Memory) -> None:
        if memory not in self._shared:
            return
        if memory not in self._arrays or sys.getrefcount(self._arrays[memory]) > _OWN_REFERENCES:
            raise Refusal("writes a tensor that shares its memory with a NumPy array.", _REMEDY)

    def check_read(self, memory: Memory) -> None:
        for real, before, line in self._shared.get(memory, ()):
            with untraced():
                is_same = torch.equal(raw_bytes(real.contiguous()), raw_bytes(before.contiguous()))
            if not is_same:
                cause = "writes a NumPy array that shares its memory with a tensor."
                raise Refusal(cause, _REMEDY, line=line)

    def check_unchanged(self) -> None:
        """At the end of a call, for the tensors that may outlast it."""
        for memory in self._older:
            self.check_read(memory)
