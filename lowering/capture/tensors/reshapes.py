"""`reshape` and its kin, which give a view or a copy as a tensor's strides decide.

In eager an assignment can give a buffer other strides, while a file's stay as they were. So this
finds the code that could tell a view of a buffer from a copy of it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from multientry.lowering.capture.tensors.recorder import Memory, Recorder
from multientry.lowering.ir.graph import Value
from multientry.lowering.upstream.pytrees import pytree

_VIEW_OR_COPY = {torch.reshape, torch.flatten, torch.ravel}
_VIEW_OR_COPY |= {
    Tensor.reshape,
    Tensor.reshape_as,
    Tensor.flatten,
    Tensor.ravel,
    Tensor.contiguous,
}


@frozen(eq=False)
class _Reshape:
    """The memory of a buffer and that of its reshaped form, with what each held at the time."""

    source: Memory
    result: Memory
    versions: dict[Memory, Value]
    line: str


class Reshapes:
    """`telling` has a line for each buffer's memory whose strides decide what the code computes."""

    def __init__(self, recorder: Recorder) -> None:
        self.telling: dict[Memory, str] = {}
        self._recorder = recorder
        self._made: dict[int, tuple[Tensor, _Reshape]] = {}

    def watch(self, func: Any, given: list[Tensor], result: Any) -> Any:
        """Takes note of a call that has been traced, and returns what the code gets from it."""
        recorder = self._recorder
        if func in _VIEW_OR_COPY and recorder.holds(result):
            memory = recorder.view_of(given[0]).memory
            if recorder.outlasts_call(memory) and id(given[0]) not in self._made:
                # `contiguous` may return the buffer itself, whose later use tells nothing.
                result = torch.ops.aten.alias.default(result)
                own = recorder.view_of(result).memory
                versions = {each: recorder.current(each) for each in (memory, own)}
                reshape = _Reshape(memory, own, versions, recorder.writer.line)
                self._made[id(result)] = (result, reshape)
        for reshape in self.use(given):
            for view in filter(recorder.holds, pytree.tree_leaves(result)):
                if recorder.view_of(view).memory is reshape.result:
                    self._made[id(view)] = (view, reshape)
        return result

    def use(self, leaves: Iterable[Any]) -> list[_Reshape]:
        """A view and a copy differ once either side has been written."""
        found = [self._made[id(leaf)][1] for leaf in leaves if id(leaf) in self._made]
        for reshape in found:
            if any(self._recorder.current(m) is not v for m, v in reshape.versions.items()):
                self.telling.setdefault(reshape.source, reshape.line)
        return found
