"""Code that could tell which strides a tensor has, where the trace's may not be eager's.

In eager an assignment can give a buffer other strides, while a file's stay as they were. A tensor
that is merged from two paths is dense, whatever it was on each. Those strides pass on through
pointwise operators. They show in `stride` and `is_contiguous`, and in a write after `reshape` or
its kin, which give a view or a copy as the strides decide.
"""

from collections.abc import Iterable
from typing import Any

import torch
from attrs import define
from torch import Tensor

from multientry.lowering.capture.tensors.copies import Memory
from multientry.lowering.capture.tensors.recorder import Recorder
from multientry.lowering.ir.graph import Value
from multientry.lowering.upstream.pytrees import pytree

_VIEW_OR_COPY = {torch.reshape, torch.flatten, torch.ravel, Tensor.contiguous}
_VIEW_OR_COPY |= {Tensor.reshape, Tensor.reshape_as, Tensor.flatten, Tensor.ravel}
_READS_STRIDES = {Tensor.stride, Tensor.is_contiguous, Tensor.as_strided, torch.as_strided}
_READS_STRIDES |= {Tensor.storage_offset}


@define(eq=False)
class _Reshape:
    """The memory of a tensor and that of its reshaped form, with what each held when last seen.

    `writers` has True if the reshaped form has been written since, and False if the original has.
    """

    source: Memory
    result: Memory
    versions: dict[Memory, Value]
    line: str
    writers: set[bool]


class Reshapes:
    """`telling` has a line for each buffer's memory whose strides decide what the code computes."""

    def __init__(self, recorder: Recorder) -> None:
        self.telling: dict[Memory, str] = {}
        self._recorder = recorder
        self._made: dict[int, tuple[Tensor, _Reshape]] = {}
        self._by_source: dict[Memory, list[_Reshape]] = {}
        self._inherited: dict[Memory, frozenset[Memory]] = {}
        # What `contiguous` returned in place of the very tensor that it was given, by id.
        self._twins: dict[int, Tensor] = {}

    def pass_on(self, given: list[Tensor], result: Any) -> None:
        """Takes note of an operator whose result has its strides from its operands."""
        recorder = self._recorder
        if recorder.holds(result) and result.dim() > 1:
            roots = frozenset().union(*(self._roots(recorder.memory_of(x)) for x in given))
            if roots and (memory := recorder.memory_of(result)) not in roots:
                self._inherited[memory] = roots

    def watch(self, func: Any, given: list[Tensor], result: Any) -> Any:
        """Takes note of a call that has been traced, and returns what the code gets from it."""
        recorder = self._recorder
        given = list(filter(recorder.holds, given))
        if func in _READS_STRIDES and given:
            self._tell(recorder.memory_of(given[0]), recorder.writer.line)
        for reshape in self.use(given):
            for view in filter(recorder.holds, pytree.tree_leaves(result)):
                if recorder.memory_of(view) is reshape.result:
                    self._made[id(view)] = (view, reshape)
        is_reshape = func in _VIEW_OR_COPY and given and recorder.holds(result)
        if not is_reshape or id(given[0]) in self._made:
            return result
        if not self._roots(memory := recorder.memory_of(given[0])):
            return result
        # `contiguous` may return the tensor itself, and the two have to be told apart.
        is_itself, result = result is given[0], torch.ops.aten.alias.default(result)
        own = recorder.memory_of(result)
        versions = {each: recorder.current(each) for each in (memory, own)}
        reshape = _Reshape(memory, own, versions, recorder.writer.line, set())
        self._made[id(result)] = (result, reshape)
        self._by_source.setdefault(memory, []).append(reshape)
        self._twins.update({id(result): given[0]} if is_itself else {})
        return result

    def use(self, leaves: Iterable[Any]) -> list[_Reshape]:
        """A view and a copy differ once one side is used after the other has been written.

        Returns the reshapes whose results are among these.
        """
        recorder, found = self._recorder, []
        for leaf in filter(recorder.holds, leaves) if self._made else ():
            own = self._made[id(leaf)][1] if id(leaf) in self._made else None
            found += [own] if own else []
            for reshape in {
                *self._by_source.get(recorder.memory_of(leaf), ()),
                *filter(None, [own]),
            }:
                now = {m: recorder.versions.get(m, m.first) for m in reshape.versions}
                if now != reshape.versions:
                    reshape.versions = now
                    reshape.writers.add(reshape is own)
                is_seen = recorder.outlasts_call(reshape.source) and True in reshape.writers
                if is_seen or (reshape is not own) in reshape.writers:
                    self._tell(reshape.source, reshape.line)
        return found

    def original(self, tensor: Tensor) -> Tensor:
        """The object that eager has for this one, for code that compares it with `is`."""
        if id(tensor) in self._made:
            reshape = self._made[id(tensor)][1]
            self._tell(reshape.source, reshape.line)
        return self._twins.get(id(tensor), tensor)

    def _roots(self, memory: Memory) -> frozenset[Memory]:
        """The buffers and the copies whose strides this memory's follow from."""
        recorder = self._recorder
        possible = recorder.copies.possible(memory)
        roots = {m for m in possible if m in recorder.copies.restrided or recorder.outlasts_call(m)}
        return frozenset(roots.union(*(self._inherited.get(each, ()) for each in possible)))

    def _tell(self, memory: Memory, line: str) -> None:
        roots, copies = self._roots(memory), self._recorder.copies
        if restrided := roots & copies.restrided:
            raise copies.noticed(restrided)
        for root in roots:
            self.telling.setdefault(root, line)
