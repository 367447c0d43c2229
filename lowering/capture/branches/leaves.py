"""Numbers and tensors into a branch or a loop of the file, which hands on tensors alone."""

import math
from collections.abc import Iterable
from typing import Any

import sympy
from torch import Tensor

from multientry.lowering.capture.model.stand_in import is_a
from multientry.lowering.capture.model.structure import DTYPES, Pieces, kind_of, put_together
from multientry.lowering.capture.python.numbers import public, raw
from multientry.lowering.capture.tensors.recorder import Recorder
from multientry.lowering.ir.graph import Value
from multientry.lowering.ir.sizes import interval, plain


def leaves_of(pieces: Pieces) -> list[Any]:
    return [leaf for _, leaf in pieces.numbers + pieces.tensors]


def with_leaves(keys: Iterable[Any], pieces: Pieces, leaves: list[Any]) -> dict[Any, Any]:
    count = len(pieces.numbers)
    return dict(
        zip(keys, put_together(pieces.skeleton, leaves[:count], leaves[count:]), strict=True)
    )


def differ(one: Any, other: Any) -> bool:
    return one is not other if is_a(one, Tensor) else repr(plain(one)) != repr(plain(other))


def value_of(recorder: Recorder, leaf: Any) -> Value:
    if kind := kind_of(leaf):
        return recorder.writer.full((), plain(raw(leaf)), DTYPES[kind])
    return recorder.read(leaf)


def number_of(recorder: Recorder, value: Value, low: Any = -math.inf, high: Any = math.inf) -> Any:
    """The bounds count for an int."""
    number = public(recorder.scalars.item(value))
    if kind_of(number) == "int" and isinstance(symbol := plain(number), sympy.Symbol):
        low, high = (x if isinstance(x, int) else s * math.inf for x, s in ((low, -1), (high, 1)))
        recorder.symbols.var_to_range[symbol] = interval(low, high)
        return low if low == high else number
    return number
