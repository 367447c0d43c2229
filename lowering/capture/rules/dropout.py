"""Operators that draw random numbers only while training. PyTorch tags them as always random."""

from typing import Any

import torch
from torch import Tensor

from multientry.lowering.capture.recorder import Recorder
from multientry.lowering.capture.rules import rule
from multientry.state.errors import Refusal

aten = torch.ops.aten


def _refusal(what: str) -> Refusal:
    return Refusal(
        f"draws random numbers for {what}, which would differ from eager's.",
        "Turn it off where it is called. A function takes training=False, or dropout_p=0 if it is "
        "attention. A layer such as nn.Dropout turns it off in evaluation mode.",
    )


@rule(aten.dropout.default, aten.feature_dropout.default)
@rule(aten.dropout_.default, aten.feature_dropout_.default)
@rule(aten.alpha_dropout.default, aten.feature_alpha_dropout.default)
@rule(aten.alpha_dropout_.default, aten.feature_alpha_dropout_.default)
def dropout(recorder: Recorder, x: Tensor, chance: Any, is_training: bool) -> Any:
    if is_training and 0 < chance < 1:
        raise _refusal("dropout")
    return NotImplemented


@rule(aten.native_dropout.default)
def native_dropout(recorder: Recorder, x: Tensor, chance: Any, is_training: bool | None) -> Any:
    if is_training is not False and chance != 0:
        raise _refusal("dropout")
    return x.clone(), torch.ones_like(x, dtype=torch.bool)


@rule(aten.rrelu_with_noise.default)
def rrelu(recorder: Recorder, x: Tensor, _noise: Tensor, *options: Any) -> Tensor:
    low, high, is_training, _generator = options
    if is_training:
        raise _refusal("rrelu")
    return torch.nn.functional.leaky_relu(x, (low + high) / 2)


@rule(aten.rrelu_with_noise_.default)
def rrelu_(recorder: Recorder, x: Tensor, *args: Any) -> Tensor:
    return x.copy_(rrelu(recorder, x, *args))
