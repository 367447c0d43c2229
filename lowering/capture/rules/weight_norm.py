"""The gradient of `weight_norm`, which has neither a kernel nor a decomposition."""

import torch
from torch import Tensor

from multientry.lowering.capture.recorder import Recorder
from multientry.lowering.capture.rules import rule


@rule(torch.ops.aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    recorder: Recorder, grad: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    unit = direction / norms
    along = (grad * unit).sum_to_size(norms.shape)
    of_direction = (grad - unit * along) * (length / norms)
    return of_direction.to(direction.dtype), along.view(length.shape).to(length.dtype)
