"""One kind of result for all the paths through a method."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
from attrs import evolve

from multientry.lowering.capture.tracing.trace import Ending
from multientry.lowering.ir.graph import Value
from multientry.lowering.ir.writer import Writer
from multientry.lowering.upstream.symbolic import functions
from multientry.state.errors import Refusal
from multientry.state.signature import GroupSpec, LiteralSpec, NumberSpec, Spec, leaves

_NONE, _FLOAT = LiteralSpec(None), NumberSpec("float")
_ABSENT = object()


class Results:
    """A number that is a float on any path is a float, and what is None on any is optional."""

    def __init__(self, method: str, endings: Sequence[Ending]) -> None:
        self._method = method
        self.spec = functools.reduce(self._united, (ending.spec for ending in endings))
        self.kinds = [leaf for _, leaf in leaves(self.spec, "")]
        self._examples = []
        for column in zip(*map(self._leaves, endings), strict=True):
            present = [leaf for leaf in column if leaf is not _ABSENT]
            if len({len(leaf.shape) for leaf in present if isinstance(leaf, Value)}) > 1:
                raise self._refusal()
            self._examples.append(present[0])

    def of(self, writer: Writer, ending: Ending) -> list[Any]:
        """The leaves of a path's result, with zeros for what it leaves out."""

        def fitted(leaf: Any, example: Any, kind: Any) -> Any:
            if leaf is _ABSENT and isinstance(example, Value):
                shape = tuple(size if isinstance(size, int) else 0 for size in example.shape)
                return writer.full(shape, 0, example.dtype)
            if leaf is _ABSENT:
                leaf = False if isinstance(kind, NumberSpec) else example
            if kind != _FLOAT or not isinstance(leaf, sympy.Basic):
                return float(leaf) if kind == _FLOAT else leaf
            return functions.ToFloat(leaf) if leaf.is_integer else leaf

        return list(map(fitted, self._leaves(ending), self._examples, self.kinds))

    def _leaves(self, ending: Ending) -> list[Any]:
        return list(_aligned(self.spec, ending.spec, iter(ending.results)))

    def _united(self, one: Spec, other: Spec) -> Spec:
        if one == other:
            return one
        if {one, other} == {NumberSpec("int"), _FLOAT}:
            return _FLOAT
        if _NONE in (one, other) or _is_optional(one):
            parts = (one.items[1] if _is_optional(one) else one, other)  # type: ignore[union-attr]
            inner = functools.reduce(self._united, (part for part in parts if part != _NONE))
            return GroupSpec("optional", (NumberSpec("bool"), inner), ("is_present", "value"))
        if isinstance(one, GroupSpec) and isinstance(other, GroupSpec):  # noqa: SIM102
            if (one.type, one.steps()) == (other.type, other.steps()):
                return evolve(one, items=tuple(map(self._united, one.items, other.items)))
        raise self._refusal()

    def _refusal(self) -> Refusal:
        return Refusal(
            "returns another rank, dtype or structure on some of its paths, or for some sizes.",
            "Return the same kind of result, or None, on each. Stack a list whose length varies, "
            "and give squeeze the dimensions to drop.",
            method=self._method,
        )


def _is_optional(spec: Spec) -> bool:
    return isinstance(spec, GroupSpec) and spec.type == "optional"


def _aligned(common: Spec, own: Any, results: Iterator[Any]) -> Iterator[Any]:
    if not isinstance(common, GroupSpec):
        yield next(results)
    elif common.type != "optional":
        for pair in zip(common.items, own.items, strict=True):
            yield from _aligned(*pair, results)
    elif own == _NONE:
        next(results)
        yield from (False, *(_ABSENT for _ in leaves(common.items[1], "")))
    else:
        yield from (True, *_aligned(common.items[1], own, results))
