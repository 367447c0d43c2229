"""Asking PyTorch for the dtypes, sizes and strides of results, with nothing recorded."""

from collections.abc import Sequence
from typing import Any

import torch

from multientry.lowering.capture.tensors.symbols import Symbols
from multientry.lowering.ir.sizes import dense_strides, plain, shape_of
from multientry.lowering.upstream.tracing import CpuFakeTensorMode, FakeTensor, untraced


class Shapes:
    """Makes the fake tensors of one trace."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self.mode = CpuFakeTensorMode(shape_env=symbols, allow_fallback_kernels=False)
        self.has_autograd = False

    def blank(self, dtype: torch.dtype, sizes: Sequence[Any], strides: Any = None) -> torch.Tensor:
        """A fake tensor that is tied to nothing yet."""
        if strides is None:
            strides = dense_strides(sizes)
        with untraced(), torch.inference_mode(not self.has_autograd):
            meta = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
            return FakeTensor(self.mode, meta, torch.device("cpu"))

    def of_call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """Fake tensors like the results of a call."""
        # To rebuild a cached view, PyTorch asks in Python whether its symbolic sizes fit.
        self.mode.cache_enabled = not (op.is_view and self._symbols.var_to_range)
        with untraced(), self.mode:
            return op(*args, **kwargs)

    def of_repeated_call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """`of_call` for a result that follows from sizes alone, and that is only looked at.

        A model's layers repeat, and PyTorch is slow to work out symbolic sizes.
        """
        key = (op, _outline((args, *kwargs.items())), torch.get_default_dtype())
        return self._symbols.writer.once(key, lambda: self.of_call(op, *args, **kwargs))

    def forget_sizes(self) -> None:
        """Fake tensors remember the sizes that `nonzero` gave them, which a write outdates."""
        self.mode.epoch += 1


def _outline(arg: Any) -> Any:
    if isinstance(arg, torch.Tensor):
        return arg.dtype, shape_of((*arg.shape, *arg.stride(), arg.storage_offset()))
    return tuple(map(_outline, arg)) if isinstance(arg, tuple | list) else (type(arg), plain(arg))
