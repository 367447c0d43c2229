"""A long list of like items as one tensor, so that its lengths need no code of their own.

A `Stack` takes the list's place in traced code. What needs the items one by one still works, with a
path for each length. If that fails, export goes back to a form for each length.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from multientry.lowering.capture.model.structure import DTYPES, Wrapper, kind_of
from multientry.lowering.capture.python.hooks import stand_in_for_some
from multientry.lowering.capture.python.numbers import raw
from multientry.lowering.capture.python.tracer import TRACER, internal
from multientry.lowering.capture.tensors.recorder import Recorder
from multientry.lowering.ir.sizes import plain, shape_of
from multientry.state.errors import Refusal

RAISES_AS_PYTHON = True
# A list of up to this many items has a form for each length.
LONGEST_UNSTACKED = 8


class Stack(Wrapper):
    """`value` has the items along its first dimension. Each kind of list has a subclass."""

    kind: ClassVar[type]
    maxlen: ClassVar[int | None]
    holds_numbers: ClassVar[bool]

    def append(self, item: Any) -> None:
        self.extend([item])

    def extend(self, items: Any) -> None:
        recorder, items = TRACER.get().recorder, list(items)
        new = stacked(recorder, items)
        if new is None or (new.dtype, new.shape[1:]) != (self.value.dtype, self.value.shape[1:]):
            self.refuse()
        joined = _with_origins(recorder, torch.cat([self.value, new]), [self.value, new])
        self.value = joined if self.maxlen is None else joined[-self.maxlen :]

    def pop(self, index: int = -1) -> Any:
        if index not in (0, -1):
            self.refuse()
        item, self.value = self[index], self.value[1:] if index == 0 else self.value[:-1]
        return item

    def popleft(self) -> Any:
        return self.pop(0)

    def clear(self) -> None:
        self.value = self.value[:0]

    def as_kind(self, kind: type) -> "Stack":
        return _stack_class(kind, None, self.holds_numbers)(value=self.value)

    def filled(self) -> Tensor:
        torch._check(self.value.shape[0] > 0)
        return self.value

    def refuse(self, *_args: Any) -> NoReturn:
        raise Refusal("uses a long list in a way that needs a form for each of its lengths.")

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return type(self)(value=self.value[index]) if self.kind is not deque else self.refuse()
        return self.value[index].item() if self.holds_numbers else self.value[index]

    def __add__(self, items: Any) -> "Stack":
        (new := self.as_kind(self.kind)).extend(items)
        return new if self.kind is type(items) is not deque else self.refuse()

    def __iadd__(self, items: Any) -> "Stack":
        self.extend(items)
        return self

    def __bool__(self) -> bool:
        return bool(self.value.shape[0] > 0)

    def __len__(self) -> int:
        return int(self.value.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()

    __eq__ = __ne__ = refuse


@functools.cache
def _stack_class(kind: type, maxlen: int | None, holds_numbers: bool) -> type[Stack]:
    facts = {"kind": kind, "maxlen": maxlen, "holds_numbers": holds_numbers}
    return type("Stack", (Stack,), facts)


def as_stack(recorder: Recorder, items: Any) -> Stack | None:
    value = stacked(recorder, list(items)) if type(items) in (list, deque) else None
    if value is None:
        return None
    facts: Any = (type(items), getattr(items, "maxlen", None), kind_of(items[0]) is not None)
    return _stack_class(*facts)(value=value)


@internal
def stacked(recorder: Recorder, items: list[Any]) -> Tensor | None:
    """One tensor of these, if they are like numbers, or distinct tensors of one fixed shape."""
    writer, kinds = recorder.writer, set(map(kind_of, items))
    tensors = list({id(item): item for item in items if isinstance(item, Tensor)}.values())
    if len(kinds) == 1 and (kind := kinds.pop()):
        parts = [writer.full((1,), plain(raw(item)), DTYPES[kind]) for item in items]
    elif len(tensors) == len(items) and len({(x.dtype, shape_of(x.shape)) for x in tensors}) == 1:
        parts = [writer.view(recorder.read(x), (1, *x.shape)) for x in tensors]
    else:
        return None
    if not parts[0].is_static:
        return None
    facts: Any = {"dtype": parts[0].dtype, "shape": (len(parts), *parts[0].shape[1:])}
    value = (
        writer.call(torch.ops.aten.cat.default, tuple(parts), 0, **facts) if parts[1:] else parts[0]
    )
    return _with_origins(recorder, recorder.tensor(value), tensors)


@internal
def _with_origins(recorder: Recorder, copy: Tensor, originals: list[Tensor]) -> Tensor:
    """A list holds the tensors themselves, so a later write to one must not go unnoticed."""
    recorder.note_copy(copy, originals, None)
    return copy


def _stack(items: Stack, dim: int = 0) -> Tensor:
    return items.filled().movedim(0, dim).clone(memory_format=torch.contiguous_format)


def _cat(items: Stack, dim: int = 0) -> Tensor:
    dim %= items.value.dim() - 1
    return _stack(items, dim).flatten(dim, dim + 1)


def _sum(items: Stack, start: Any = 0) -> Any:
    if items.holds_numbers:
        return start + items.value.sum().item()
    return start + items.value.sum(0) if items else start


def _tensor(items: Stack, dtype: torch.dtype | None = None) -> Tensor:
    is_float = items.value.is_floating_point()
    usual = torch.get_default_dtype() if is_float else items.value.dtype
    return items.filled().to(dtype or usual, copy=True) if items else torch.tensor([], dtype=dtype)


# What these functions do when their first argument is a stack.
_ON_STACKS: dict[Any, Callable[..., Any]] = {
    len: lambda items: items.value.shape[0],
    list: lambda items: items.as_kind(list),
    tuple: lambda items: items.as_kind(tuple),
    type: lambda items: items.kind,
    isinstance: lambda items, kinds: issubclass(items.kind, kinds),
    sum: _sum,
    torch.stack: _stack,
    torch.cat: _cat,
    torch.tensor: _tensor,
}
for _function, _replacement in _ON_STACKS.items():
    stand_in_for_some(_function, Stack, _replacement)
