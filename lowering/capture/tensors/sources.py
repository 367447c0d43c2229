"""The memory behind the model's own tensors. Tensors that overlap share one source."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from attrs import frozen

from multientry.lowering.capture.model.trees import check_tensor
from multientry.lowering.ir.graph import Value
from multientry.lowering.ir.strides import extent
from multientry.lowering.ir.writer import constant
from multientry.state import limits


@frozen(eq=False)
class Location:
    """A tensor as a strided view of a source, which is a constant until it proves to be state."""

    source: Value
    strides: tuple[int, ...]
    start: int


class Sources:
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.tensors = dict(tensors)
        # Sources whose memory is shared in a way that one dense block cannot mirror.
        self.entangled: set[Value] = set()
        self._locations: dict[int, tuple[torch.Tensor, Location]] = {}
        self._by_storage: dict[int, list[tuple[range, Value]]] = defaultdict(list)
        dense = {name: t for name, t in tensors.items() if t.layout == torch.strided}
        for names in _overlapping(dense):
            self._add(names, [dense[name] for name in names])

    def locate(self, tensor: torch.Tensor) -> Location:
        if id(tensor) not in self._locations:
            self._add([], [tensor])
        return self._locations[id(tensor)][1]

    def named(self, name: str) -> Location:
        return self.locate(self.tensors[name])

    def behind(self, names: Iterable[str]) -> list[Value]:
        """The sources of those tensors that are dense, once each."""
        dense = (name for name in names if self.tensors[name].layout == torch.strided)
        return list(dict.fromkeys(self.named(name).source for name in dense))

    def _add(self, names: list[str], members: list[torch.Tensor]) -> None:
        first = members[0]
        spans = [_span(member) for member in members]
        span = range(min(s.start for s in spans), max(s.stop for s in spans))
        alike = all(m.dtype == first.dtype and not (m.is_conj() or m.is_neg()) for m in members)
        is_sparse_in_memory = len(members) == 1 and len(span) != first.nbytes
        if alike and not is_sparse_in_memory:
            self._add_block(names, members, span)
            return
        for name, member in zip(names or [""], members, strict=True):
            if member.numel() > limits.TENSOR_ELEMENTS:  # An expanded one would take long to copy.
                check_tensor(member, name or "A tensor")
            source = constant(member.detach().resolve_conj().resolve_neg().contiguous(), (name,))
            self._register(source, _span(member), member)
            self._locations[id(member)] = (member, Location(source, source.data.stride(), 0))  # type: ignore[union-attr]
            if len(members) > 1 or len(span) < member.nbytes:
                self.entangled.add(source)

    def _add_block(self, names: list[str], members: list[torch.Tensor], span: range) -> None:
        first, size = members[0], members[0].element_size()
        start = (span.start - first.untyped_storage().data_ptr()) // size if span else 0
        whole = next((m for m in members if m.is_contiguous() and m.nbytes == len(span)), None)
        data = first.detach().as_strided((len(span) // size,), (1,), start)
        source = constant(data if whole is None else data.view(whole.shape), tuple(names))
        self._register(source, span, first)
        for member in members:
            offset = (member.data_ptr() - span.start) // size if span else 0
            self._locations[id(member)] = (member, Location(source, member.stride(), offset))

    def _register(self, source: Value, span: range, member: torch.Tensor) -> None:
        neighbours = self._by_storage[member.untyped_storage().data_ptr()]
        if not any(source.names):
            for other, neighbour in neighbours:
                if max(span.start, other.start) < min(span.stop, other.stop):
                    self.entangled |= {source, neighbour}
        neighbours.append((span, source))


def _span(tensor: torch.Tensor) -> range:
    if tensor.numel() == 0:
        return range(0)
    last = extent(zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _overlapping(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    order = {name: index for index, name in enumerate(tensors)}
    groups: list[list[str]] = []
    end = 0
    for name in sorted(tensors, key=lambda name: (_span(tensors[name]).start, id(tensors[name]))):
        span = _span(tensors[name])
        if not groups or (span.start >= end and tensors[groups[-1][-1]] is not tensors[name]):
            groups.append([])
        groups[-1].append(name)
        end = max(end, span.stop)
    return [sorted(group, key=order.__getitem__) for group in groups]
