"""Proving from the weights that a layer's keys and values fit in float16, whatever the input.

A norm gives rows of a known length, and a linear layer stretches a row by at most the length of
its longest column. A call with no rule here has no bound, and its layer then stores scales.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from multientry.lowering.upstream.operators import schema_of
from multientry.lowering.upstream.tracing import TorchDispatchMode

aten = torch.ops.aten
# The largest float16 is 65,504. This leaves room for the rounding of quantised weights.
_HIGHEST = 2.0**14
# Under a lower bound than this, typical values are among float16's subnormals, which lose digits.
_LOWEST = 2.0**-6
_SAME_ROWS = (aten.view, aten._unsafe_view, aten.clone, aten.unsqueeze, aten.detach, aten.alias)
_SAME_VALUES = (
    *_SAME_ROWS,
    *(aten.t, aten.transpose, aten.permute, aten.expand, aten.squeeze, aten.neg),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.unbind, aten.relu),
)
# Each with the position of the argument that it writes.
_ROW_WRITES = {aten.index_copy_: 3, aten.index_put_: 2}
_UP_TO_ONE = (aten.cos, aten.sin, aten.tanh, aten.sigmoid)


class Ranges(TorchDispatchMode):
    """Records the calls that run inside it, and then gives bounds on their results.

    `fixed` has the tensors that are the same in every call. If `trusts_embeddings` is False, a
    caller may pass embeddings of their own.
    """

    def __init__(self, fixed: Iterable[torch.Tensor], trusts_embeddings: bool) -> None:
        super().__init__()
        self._fixed = {tensor.untyped_storage(): tensor for tensor in fixed}
        self._trusts_embeddings = trusts_embeddings
        self._makers: dict[torch.Tensor, tuple[Any, Any]] = {}
        self._overwritten: set[Any] = set()
        self._rows_written: dict[Any, list[torch.Tensor]] = defaultdict(list)
        self.largest = functools.cache(self._largest)
        self.row_length = functools.cache(self._row_length)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:  # In inference mode, a call such as `linear` arrives whole.
            result = func.decompose(*args, **kwargs or {})
        if result is not NotImplemented:
            return result
        result = func(*args, **kwargs or {})
        if func.overloadpacket in _ROW_WRITES:
            source = args[_ROW_WRITES[func.overloadpacket]]
            self._rows_written[result.untyped_storage()].append(source)
        for made in result if isinstance(result, list | tuple) else [result]:
            if torch.is_tensor(made) and schema_of(func).is_mutable:
                self._overwritten.add(made.untyped_storage())
            elif torch.is_tensor(made) and not kwargs:
                self._makers[made] = func.overloadpacket, args
        return result

    def fits_float16(self, buffer: torch.Tensor) -> bool:
        """Whether the rows that are written to this buffer do."""
        rows = self._rows_written[buffer.untyped_storage()]
        return all(_LOWEST <= self.largest(each) <= _HIGHEST for each in rows)

    def _is_fixed(self, tensor: torch.Tensor) -> bool:
        """A part of a fixed tensor does not count, as another call may take another part."""
        memory = tensor.untyped_storage()
        is_whole = memory in self._fixed and self._fixed[memory].numel() == tensor.numel()
        return is_whole and memory not in self._overwritten

    def _maker(self, tensor: Any) -> tuple[Any, Any]:
        if not torch.is_tensor(tensor) or tensor.untyped_storage() in self._overwritten:
            return None, ()
        return self._makers.get(tensor, (None, ()))

    def _largest(self, x: Any) -> float:
        """A bound on the magnitude of each element."""
        if not torch.is_tensor(x):
            return abs(x)
        if self._is_fixed(x):
            return x.abs().max().item() if x.numel() else 0
        operator, args = self._maker(x)
        if self._is_normalised(x) or operator is aten.native_layer_norm:
            return self.row_length(x)
        if operator in _SAME_VALUES or (operator is aten.embedding and self._trusts_embeddings):
            return self.largest(args[0])
        if operator in _UP_TO_ONE:
            return 1
        if operator in (aten.cat, aten.stack):
            return max(map(self.largest, args[0]))
        if operator in (aten.add, aten.sub):
            return sum(map(self.largest, args))
        if operator is aten.mul:
            return math.prod(map(self.largest, args))
        if operator in (aten.mm, aten.addmm) and self._is_fixed(args[-1]):
            *bias, rows, weight = args
            stretched = self.row_length(rows) * weight.norm(dim=0).max().item()
            return stretched + sum(map(self.largest, bias))
        return math.inf

    def _row_length(self, x: torch.Tensor) -> float:
        """A bound on the Euclidean length of each row along the last dimension."""
        operator, args = self._maker(x)
        root = math.sqrt(x.shape[-1]) if x.dim() else 1

        def has_these_rows(other: Any) -> bool:
            return torch.is_tensor(other) and other.shape[-1:] == x.shape[-1:]

        if self._is_normalised(x):
            return root
        if operator is aten.native_layer_norm:
            source, _, weight, bias, _ = args
            if x.shape != source.shape or len(args[1]) != 1:
                return math.inf
            gain = 1 if weight is None else self.largest(weight)
            return root * (gain + (0 if bias is None else self.largest(bias)))
        if operator in _SAME_ROWS and has_these_rows(args[0]):
            return self.row_length(args[0])
        if operator is aten.mul and any(map(has_these_rows, args)):
            pairs = (pair for pair in (args, args[::-1]) if has_these_rows(pair[0]))
            return min(self.row_length(rows) * self.largest(gain) for rows, gain in pairs)
        return root * self.largest(x)

    def _is_normalised(self, x: torch.Tensor) -> bool:
        """Whether x is `rows * (rows.pow(2).mean(-1, keepdim=True) + epsilon) ** -0.5`."""
        operator, args = self._maker(x)
        if operator is not aten.mul:
            return False
        rows, factor = args
        root, (total, *exponent) = self._maker_or_blank(factor)
        add, (mean, *epsilon) = self._maker_or_blank(total)
        average, (squares, *axes) = self._maker_or_blank(mean)
        power, (source, *two) = self._maker_or_blank(squares)
        return (
            (add, average, power) == (aten.add, aten.mean, aten.pow)
            and source is rows
            and not any(map(torch.is_tensor, (*exponent, *epsilon, *two)))
            and (root, exponent) in ((aten.rsqrt, []), (aten.pow, [-0.5]))
            and (axes, two) == ([[-1], True], [2])
            and epsilon[0] >= 0
            and rows.untyped_storage() not in self._overwritten
        )

    def _maker_or_blank(self, tensor: Any) -> tuple[Any, Any]:
        operator, args = self._maker(tensor)
        return operator, args or (None,)
