"""Putting a flat list of values back into the nested shape that a spec describes."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, ClassVar

from multientry.state.signature import GroupSpec, Leaf, LiteralSpec, Spec

Assemble = Callable[[Sequence[Any]], Any]
_LISTS: dict[str, Callable[..., Any]] = {
    "numbers": lambda rows: rows.tolist(),
    "tensors": list,
    "zipped": lambda *parts: list(zip(*parts, strict=True)),
    "mapping": lambda keys, values: dict(zip(keys, values, strict=True)),
}


def assembler(
    spec: Spec, travels: Callable[[Leaf], bool] = lambda leaf: leaf != LiteralSpec(None)
) -> Assemble:
    """A function from the values of the leaves that travel to the whole. The others are None."""
    return _assembler(spec, travels, itertools.count())


def _assembler(spec: Spec, travels: Callable[[Leaf], bool], indices: Iterator[int]) -> Assemble:
    if not isinstance(spec, GroupSpec):
        return itemgetter(next(indices)) if travels(spec) else lambda values: None
    items, keys = [_assembler(item, travels, indices) for item in spec.items], spec.keys
    if spec.type == "dict":
        keyed = list(zip(keys, items, strict=True))
        return lambda values: {key: item(values) for key, item in keyed}
    if spec.type == "optional":
        return lambda values: items[-1](values) if items[0](values) else None
    if spec.type == "choice":
        which, *options = items
        return lambda values: options[which(values)](values)
    if spec.type in _LISTS:
        return lambda values: _LISTS[spec.type](*(item(values) for item in items))
    if spec.type == "list":
        return lambda values: [item(values) for item in items]
    make: Any = _named_tuple(keys)._make if spec.type == "namedtuple" else tuple
    return lambda values: make([item(values) for item in items])


@functools.lru_cache(maxsize=256)
def _named_tuple(fields: tuple[str | int, ...]) -> Any:
    """Like `collections.namedtuple`, which would compile the names that it is given."""

    class Result(tuple[Any, ...]):
        __slots__ = ()
        _fields: ClassVar = fields

        def __new__(cls, *items: Any) -> "Result":
            return super().__new__(cls, items)

        @classmethod
        def _make(cls, items: Sequence[Any]) -> "Result":
            return cls(*items)

        def _asdict(self) -> dict[str | int, Any]:
            return dict(zip(fields, self, strict=True))

        def _replace(self, /, **changes: Any) -> "Result":
            return Result(*(self._asdict() | changes).values())

        def __reduce__(self) -> tuple[Any, ...]:
            return _rebuild, (fields, tuple(self))

        def __repr__(self) -> str:
            return f"Result({', '.join(f'{k}={v!r}' for k, v in self._asdict().items())})"

    for index, field in enumerate(map(str, fields)):
        if not field.startswith("_"):
            setattr(Result, field, property(itemgetter(index)))
    return Result


def _rebuild(fields: tuple[str | int, ...], items: tuple[Any, ...]) -> Any:
    return _named_tuple(fields)._make(items)
