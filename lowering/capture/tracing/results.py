"""One spec for the results of all the paths through a method."""

from collections.abc import Iterator, Sequence
from typing import Any

import sympy
from attrs import evolve

from multientry.lowering.capture.model.trees import map_specs
from multientry.lowering.capture.tracing.trace import Ending
from multientry.lowering.ir.graph import Value
from multientry.lowering.ir.writer import Writer
from multientry.lowering.upstream.symbolic import functions
from multientry.state import limits
from multientry.state.errors import Refusal
from multientry.state.signature import (
    GroupSpec,
    Leaf,
    LiteralSpec,
    NumberSpec,
    Size,
    Spec,
    TensorSpec,
    choice,
    leaves,
    optional,
)

_NONE, _FLOAT = LiteralSpec(None), NumberSpec("float")
_ABSENT = object()


class Results:
    """What is None on some paths is optional. What differs in any other way is a choice."""

    def __init__(self, method: str, endings: Sequence[Ending]) -> None:
        self._method = method
        self.spec = self._united([_ranked(ending) for ending in endings])
        self.kinds = [leaf for _, leaf in leaves(self.spec, "")]
        self._examples = [
            next(leaf for leaf in column if leaf is not _ABSENT)
            for column in zip(*map(self._leaves, endings), strict=True)
        ]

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
        return list(_aligned(self.spec, _ranked(ending), iter(ending.results)))

    def _united(self, specs: Sequence[Spec]) -> Spec:
        by_outline: dict[Any, list[Any]] = {}
        for spec in specs:
            by_outline.setdefault(_outline(spec), []).append(spec)
        if len(by_outline) > limits.CHOICES:
            raise Refusal(
                f"returns {len(by_outline)} kinds of result, and the limit is {limits.CHOICES}.",
                "Stack a list whose length varies, or return a number in place of a string.",
                method=self._method,
            )
        options = [self._itemwise(alike) for key, alike in by_outline.items() if key != _NONE]
        if not options:
            return _NONE
        # The order is part of the interface, so it must not depend on which path came first.
        present = choice(sorted(options, key=_order)) if options[1:] else options[0]
        return optional(present) if _NONE in by_outline else present

    def _itemwise(self, alike: Sequence[Any]) -> Spec:
        if not isinstance(alike[0], GroupSpec):
            return alike[0]
        columns = zip(*(spec.items for spec in alike), strict=True)
        return evolve(alike[0], items=tuple(map(self._united, columns)))


def _ranked(ending: Ending) -> Spec:
    """A path's spec, in which each tensor has its rank, but no sizes yet."""

    def ranked(leaf: Leaf, result: Any) -> Leaf:
        if not isinstance(leaf, TensorSpec):
            return leaf
        return evolve(leaf, shape=(Size(0, 0),) * len(result.shape))

    return map_specs(ending.spec, iter(ending.results), ranked)


def _outline(spec: Spec) -> Any:
    """Results with equal outlines are one option of a choice, whatever their items are."""
    return (spec.type, *spec.steps()) if isinstance(spec, GroupSpec) else spec


def _order(spec: Spec) -> tuple[Any, ...]:
    return spec.kind, len(list(leaves(spec, ""))), repr(_outline(spec))


def _aligned(common: Spec, own: Any, results: Iterator[Any]) -> Iterator[Any]:
    """The leaves of one path's result, in the places that they have in the common spec."""
    if not isinstance(common, GroupSpec):
        yield next(results)
    elif common.type == "optional" and own == _NONE:
        next(results)
        yield from (False, *_absent(common.items[1]))
    elif common.type == "optional":
        yield from (True, *_aligned(common.items[1], own, results))
    elif common.type == "choice":
        options = common.items[1:]
        which = [*map(_outline, options)].index(_outline(own))
        yield which
        for number, option in enumerate(options):
            yield from _aligned(option, own, results) if number == which else _absent(option)
    else:
        for pair in zip(common.items, own.items, strict=True):
            yield from _aligned(*pair, results)


def _absent(spec: Spec) -> list[Any]:
    return [_ABSENT for _ in leaves(spec, "")]
