"""Seeing the input of each layer that reads a given weight, while a model runs in eager."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import BaseTorchFunctionMode

from multientry.lowering.passes.quantize.rounding import Inputs
from multientry.lowering.upstream.tracing import TorchDispatchMode

aten = torch.ops.aten
# For each operator, the place of the first of its two factors.
_PRODUCTS = {aten.mm.default: 0, aten.bmm.default: 0, aten.addmm.default: 1}
_COPIES = (aten.index.Tensor, aten.index_select.default, aten.clone.default, aten._to_copy.default)
# Rows are added to the sum this many at a time, and about as many are kept as a sample.
_BATCH = 256

Watcher = Callable[[Any, Tensor, bool], Tensor]


@contextmanager
def watching(weights: Mapping[Any, Tensor], watcher: Watcher) -> Iterator[None]:
    """Calls `watcher(key, input, is_convolution)`, which returns the input to use.

    The input of a convolution is a matrix with the rows that the file would round.
    """
    # Under any function mode, attention layers leave the fused kernels that hide their products.
    with BaseTorchFunctionMode(), _Layers(weights, watcher):
        yield


class _Layers(TorchDispatchMode):
    def __init__(self, weights: Mapping[Any, Tensor], watcher: Watcher) -> None:
        super().__init__()
        self._keys = {_memory(tensor): key for key, tensor in weights.items()}
        self._watcher = watcher
        # The last copy of a weight, such as the chosen experts. Holding it keeps its address taken.
        self._copy: tuple[Tensor, Any] | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = list(args)
        if op is aten.convolution.default and (key := self._key(args[1])) is not None:
            return _convolved(lambda rows: self._watcher(key, rows, True), *args)
        if (at := _PRODUCTS.get(op)) is not None:
            if (key := self._key(args[at + 1])) is not None:
                args[at] = self._watcher(key, args[at], False)
            elif op is aten.bmm.default and (key := self._key(args[at])) is not None:
                args[at + 1] = self._watcher(key, args[at + 1].mT, False).mT
        result = op(*args, **kwargs or {})
        if op in _COPIES and result.dim() > 2 and (key := self._key(args[0])) is not None:
            self._copy = result, key
        elif op is aten._weight_norm_interface.default and (key := self._key(args[0])) is not None:
            self._copy = result[0], key
        return result

    def _key(self, tensor: Tensor) -> Any:
        if self._copy is not None and _memory(self._copy[0]) == _memory(tensor):
            return self._copy[1]
        return self._keys.get(_memory(tensor))


def _convolved(
    see: Callable[[Tensor], Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    """A convolution of the rows that `see` returns: each group's windows, or its positions."""
    stride, padding, dilation, transposed, _, groups = options
    rank = x.dim() - 2
    if transposed:
        rows = x.unflatten(1, (groups, -1)).movedim(2, -1)
        x = see(rows.flatten(0, -2)).view(rows.shape).movedim(-1, 2).flatten(1, 2)
        return aten.convolution(x, weight, bias, *options)
    stride, padding, dilation = ((list(each) * rank)[:rank] for each in (stride, padding, dilation))
    x = torch.nn.functional.pad(x, [side for side in reversed(padding) for _ in range(2)])
    for dim, (size, step, gap) in enumerate(
        zip(weight.shape[2:], stride, dilation, strict=True), 2
    ):
        x = x.unfold(dim, (size - 1) * gap + 1, step)[..., ::gap]
    rows = x.unflatten(1, (groups, -1)).movedim(2, rank + 2).flatten(rank + 2)
    rows = see(rows.flatten(0, -2)).reshape(rows.shape)
    filters = weight.flatten(1).unflatten(0, (groups, -1))
    result = torch.einsum("bg...k,gok->bgo...", rows, filters).flatten(1, 2).contiguous()
    return result if bias is None else result + bias.view(-1, *[1] * rank)


def _memory(tensor: Tensor) -> int:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else -id(tensor)


class Statistics:
    """A watcher that gathers the `Inputs` of each weight that is a matrix of `widths` inputs."""

    def __init__(self, widths: Mapping[Any, int]) -> None:
        self._widths = widths
        self._pending: dict[Any, list[Tensor]] = defaultdict(list)
        self._seen: dict[Any, Inputs] = {}

    def __call__(self, key: Any, x: Tensor, is_convolution: bool) -> Tensor:
        if not is_convolution and x.shape[-1] == self._widths[key] and x.numel():
            self._pending[key].append(x.flatten(0, -2).to(torch.float32, copy=True))
            if sum(map(len, self._pending[key])) >= _BATCH:
                self._add(key)
        return x

    def take(self, key: Any) -> Inputs | None:
        self._add(key)
        return self._seen.pop(key, None)

    def _add(self, key: Any) -> None:
        if not self._pending.get(key):
            return
        rows = torch.cat(self._pending.pop(key))
        rows, width = rows[rows.isfinite().all(1)], rows.shape[1]
        seen = self._seen.get(key) or Inputs(torch.zeros(width, width), rows[:0])
        sample = torch.cat([seen.sample, rows])
        kept = sample[:: max(len(sample) // _BATCH, 1)].clone()
        if len(kept):
            self._seen[key] = Inputs(
                seen.products.addmm_(rows.T, rows), kept, seen.count + len(rows)
            )
