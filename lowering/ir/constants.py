"""Telling constants apart by their bytes."""

import hashlib
from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch

from multientry.lowering.ir.graph import Value

_DIGESTS: WeakKeyDictionary[Value, str] = WeakKeyDictionary()


def raw_bytes(data: torch.Tensor) -> torch.Tensor:
    return data.contiguous().as_strided((data.numel(),), (1,)).view(torch.uint8)


def digest(value: Value) -> str:
    """The same for constants with the same bytes."""
    if value not in _DIGESTS:
        assert value.data is not None
        _DIGESTS[value] = hashlib.sha256(raw_bytes(value.data).numpy().data).hexdigest()
    return _DIGESTS[value]


def weights_digest(weights: Iterable[Value]) -> str:
    """Tells one model's weights from another's."""
    facts = [(weight.dtype, weight.shape, digest(weight)) for weight in weights]
    return hashlib.sha256(repr(facts).encode()).hexdigest()
