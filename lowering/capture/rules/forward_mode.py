"""The operators with which forward-mode autograd gives a tangent the layout of its tensor."""

from typing import Any

import torch
from torch import Tensor

from multientry.lowering.capture.rules import rule
from multientry.lowering.capture.tensors.recorder import Recorder
from multientry.lowering.ir.sizes import equal

aten = torch.ops.aten


@rule(aten._has_same_storage_numel.default)
def has_same_storage_numel(recorder: Recorder, *pair: Tensor) -> bool:
    return equal(*(recorder.view_of(x).memory.first.numel for x in pair))


@rule(aten._new_zeros_with_same_feature_meta.default)
def new_tangent(recorder: Recorder, tangent: Tensor, x: Tensor, batch_dims: int) -> Any:
    """Under `vmap`, the first dimensions of the tangent are those of the batch."""
    if not batch_dims:
        return torch.zeros_like(x, dtype=tangent.dtype)
    return tangent.new_zeros(*tangent.shape[:batch_dims], *x.shape)


@rule(aten._efficientzerotensor.default)
def zero_tangent(recorder: Recorder, size: Any, dtype: torch.dtype | None, *_options: Any) -> Any:
    """Eager's has no memory behind it, so it could not be stored as a constant."""
    return torch.zeros(size, dtype=dtype)
