"""Telling whether two blocks compute the same, whatever their order of nodes and their names."""

from collections.abc import Mapping
from typing import Any

import sympy

from multientry.lowering.ir.constants import digest
from multientry.lowering.ir.graph import Body, Value
from multientry.lowering.ir.writer import hashable

_COMMUTATIVE = ("Add", "Mul", "Max", "Min", "And", "Or")


class Fingerprints:
    """Gives equal numbers to blocks with equal results and equal checks."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}

    def of(self, block: Body, inputs: Mapping[Any, Any]) -> int:
        """`inputs` names the values that the block reads and does not define."""
        return self._block(block, {value: self._number(name) for value, name in inputs.items()}, 0)

    def _number(self, key: Any) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _block(self, block: Body, known: dict[Any, int], depth: int) -> int:
        for index, parameter in enumerate(block.parameters):
            known[parameter] = self._number(("parameter", depth, index))
        checks = []
        for node in block.nodes:
            inner = tuple(self._block(each, known, depth + 1) for each in node.blocks)
            dtypes = tuple(getattr(result, "dtype", None) for result in node.results)
            own = self._number(
                (node.op, self._argument(node.args, known), inner, dtypes, node.check)
            )
            known.update((r, self._number((own, index))) for index, r in enumerate(node.results))
            checks += [own] if node.has_check() else []
        return self._number((self._argument(block.results, known), *checks))

    def _argument(self, arg: Any, known: dict[Any, int]) -> Any:
        if isinstance(arg, tuple | list):
            return tuple(self._argument(item, known) for item in arg)
        if not isinstance(arg, Value | sympy.Basic):
            return "literal", hashable(arg)
        if arg in known:
            return known[arg]
        if isinstance(arg, Value):
            is_literal = arg.data is not None and not arg.names
            return self._number((arg.dtype, arg.shape, digest(arg)) if is_literal else arg)
        parts = [self._argument(part, known) for part in arg.args]
        parts = sorted(parts) if type(arg).__name__ in _COMMUTATIVE else parts
        return self._number((type(arg), *parts) if parts else arg)
