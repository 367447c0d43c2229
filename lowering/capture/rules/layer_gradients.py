"""Gradients of weight norm, padding and distances. They have no kernel and no decomposition."""

import math
from typing import Any

import torch
from torch import Tensor

from multientry.lowering.capture.rules import rule
from multientry.lowering.capture.tensors.recorder import Recorder

aten = torch.ops.aten


@rule(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    recorder: Recorder, grad: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    unit = direction / norms
    along = (grad * unit).sum_to_size(norms.shape)
    of_direction = (grad - unit * along) * (length / norms)
    return of_direction.to(direction.dtype), along.view(length.shape).to(length.dtype)


@rule(*(getattr(aten, f"replication_pad{rank}d_backward").default for rank in (1, 2, 3)))
def replication_pad_backward(recorder: Recorder, grad: Tensor, x: Tensor, sides: Any) -> Tensor:
    for dim, before in zip(range(-1, -4, -1), sides[::2], strict=False):
        origins = (torch.arange(grad.shape[dim]) - before).clamp(0, x.shape[dim] - 1)
        shape = list(grad.shape)
        shape[dim] = x.shape[dim]
        grad = grad.new_zeros(shape).index_add(dim, origins, grad)
    return grad


@rule(aten._cdist_backward.default)
def cdist_backward(
    recorder: Recorder, grad: Tensor, x: Tensor, y: Tensor, power: float, distances: Tensor
) -> Any:
    if not 1 <= power < math.inf:
        return NotImplemented
    gaps, distances = x.unsqueeze(-2) - y.unsqueeze(-3), distances.unsqueeze(-1)
    slopes = (gaps.sign() * (gaps.abs() / distances) ** (power - 1)).where(distances != 0, 0)
    return (grad.unsqueeze(-1) * slopes).sum(-2)
