"""The two operators behind `torch.amp.GradScaler`, which have no kernel or decomposition."""

import torch
from torch import Tensor

from multientry.lowering.capture.rules import rule
from multientry.lowering.capture.tensors.recorder import Recorder

aten = torch.ops.aten


@rule(aten._amp_foreach_non_finite_check_and_unscale_.default)
def unscale(recorder: Recorder, gradients: list[Tensor], found: Tensor, inverse: Tensor) -> None:
    for gradient in gradients:
        found.copy_(torch.where(gradient.isfinite().all(), found, 1.0))
        gradient.mul_(inverse.view(()))


@rule(aten._amp_update_scale_.default)
def update_scale(
    recorder: Recorder,
    scale: Tensor,
    streak: Tensor,
    found: Tensor,
    growth: float,
    backoff: float,
    interval: int,
) -> Tensor:
    has_failed, is_due = found.view(()) != 0, streak + 1 == interval
    grown, shrunk = ((scale.double() * factor).float() for factor in (growth, backoff))
    scale.copy_(
        torch.where(has_failed, shrunk, torch.where(is_due & grown.isfinite(), grown, scale))
    )
    streak.copy_(torch.where(has_failed | is_due, 0, streak + 1))
    return scale
