"""Eager as another right implementation might run it: rounding otherwise, and choosing otherwise.

Each float that an operator takes or gives is rounded, up or down at random, to a few bits less
than its type holds. A value that needs none of those bits stays as it is. So counters and masks
stay exact, and an operator that only moves values adds no error.
"""

import random
from typing import Any

import torch
from torch import Tensor, nn

from multientry.lowering.upstream.kernels import call_with, positional
from multientry.lowering.upstream.operators import OpOverload, name_of, schema_of
from multientry.lowering.upstream.pytrees import pytree
from multientry.verification.choices import CHOICES
from multientry.verification.modes import OperatorMode

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# How many bits the types other than float32 lose.
_LOST_BITS = {torch.float64: 12, torch.float16: 2, torch.bfloat16: 1}
# A float32 with this many zeros at its end is a round number, such as 3.0 or 0.25.
_ROUND_BITS = 14
# On round numbers these are exact in any implementation, where a mean or a logarithm need not be.
_EXACT = {"add", "sub", "rsub", "mul", "sum", "cumsum", "mm", "addmm", "bmm", "remainder", "fmod"}
# Batch norm writes to these, although its schema does not say so.
_WRITTEN = ("running_mean", "running_var")
# Rounding the inputs of a large layer shows as much as rounding its weights, and takes far less.
_LARGEST_WEIGHT = 2**16


class Noise(OperatorMode):
    """A float32 loses `bits` bits. The same `seed` gives the same noise."""

    def __init__(self, seed: int, bits: int) -> None:
        super().__init__()
        self._bits = _LOST_BITS | {torch.float32: bits}
        self._generator = torch.Generator().manual_seed(seed)
        self._salt = random.Random(seed).getrandbits(31) | 1

    def run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        given, written = positional(op, args, kwargs), []
        for index, argument in enumerate(schema_of(op).arguments):
            if (argument.alias_info and argument.alias_info.is_write) or argument.name in _WRITTEN:
                written.append(given[index])
            else:
                given[index] = pytree.tree_map(self._rounded_input, given[index])
        if op in CHOICES:
            result = CHOICES[op](self._generator, op, given)
        elif written:
            result = call_with(op, given)
        else:
            result = self._computed(op, given)
        for tensor in filter(_is_float, pytree.tree_leaves([result, written])):
            goes_up = torch.randint(2, _as_real(tensor).shape, generator=self._generator)
            if (rounded := self._rounded(tensor, goes_up)) is not tensor:
                tensor.copy_(rounded)
        return result

    def _computed(self, op: OpOverload, given: list[Any]) -> Any:
        """Round numbers are moved a little, if the operator then has something to round."""
        floats = list(filter(_is_float, pytree.tree_leaves(given)))
        if floats and name_of(op) not in _EXACT and self._is_round(floats[0]):
            result = call_with(op, pytree.tree_map(self._moved, given))
            made = filter(_is_float, pytree.tree_leaves(result))
            if any(self._split(tensor)[1].any() for tensor in made):
                return result
        return call_with(op, given)

    def _rounded_input(self, leaf: Any) -> Any:
        """The direction follows from the value, so that equal values stay equal."""
        if not _is_float(leaf):
            return leaf
        if isinstance(leaf, nn.Parameter) and leaf.numel() > _LARGEST_WEIGHT:
            return leaf
        integers, lost = self._split(leaf)
        return self._rounded(leaf, (integers.long() * self._salt >> 30) & 1) if lost.any() else leaf

    def _rounded(self, tensor: Tensor, goes_up: Tensor) -> Tensor:
        integers, lost = self._split(tensor)
        if not lost.any():
            return tensor
        real = _as_real(tensor)
        step = ((lost != 0) * goes_up << self._bits[real.dtype]).to(integers.dtype)
        rounded = (integers - lost + step).view(real.dtype)
        limits = torch.finfo(real.dtype)
        # The largest floats serve as marks, as in a mask.
        rounded = torch.where(real.abs() < limits.max / 2, rounded, real)
        return _like(tensor, rounded)

    def _moved(self, leaf: Any) -> Any:
        if not (_is_float(leaf) and self._is_round(leaf)):
            return leaf
        real, (integers, _) = _as_real(leaf), self._split(leaf)
        steps = torch.randint(-1, 2, real.shape, generator=self._generator, dtype=integers.dtype)
        moved = (integers + (steps << self._bits[real.dtype])).view(real.dtype)
        return _like(leaf, torch.where(real.isfinite() & (real != 0), moved, real))

    def _is_round(self, tensor: Tensor) -> bool:
        bits = _as_real(tensor).float().view(torch.int32)
        return not (bits & (2**_ROUND_BITS - 1)).any()

    def _split(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """The bits of each element as an integer, and those of them that rounding drops."""
        real = _as_real(tensor)
        integers = real.view(_INTEGERS[real.itemsize])
        return integers, integers & (2 ** self._bits[real.dtype] - 1)


def _is_float(leaf: Any) -> bool:
    if type(leaf) not in (Tensor, nn.Parameter) or leaf.layout != torch.strided or leaf.is_nested:
        return False
    return leaf.dtype.to_real() in (torch.float32, *_LOST_BITS)


def _as_real(tensor: Tensor) -> Tensor:
    plain = tensor.resolve_conj().resolve_neg()
    return torch.view_as_real(plain) if plain.is_complex() else plain


def _like(tensor: Tensor, real: Tensor) -> Tensor:
    return torch.view_as_complex(real.contiguous()) if tensor.is_complex() else real
