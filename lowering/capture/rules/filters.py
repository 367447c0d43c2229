"""The recursive part of torchaudio's `lfilter`, on which its biquads are built."""

import torch
from torch import Tensor
from torch.nn import functional

from multientry.lowering.capture.rules import BY_NAME
from multientry.lowering.capture.tensors.recorder import Recorder


def lfilter_loop(recorder: Recorder, x: Tensor, coefficients: Tensor, padded: Tensor) -> Tensor:
    """A turn for each sample would be slow, so each step doubles how far back the state reaches.

    `padded` starts with the earlier outputs, and gets the new ones. The coefficients are flipped.
    """
    order, length = coefficients.shape[1] - 1, x.shape[2]
    if order == 0:
        return padded.copy_(x)
    shift = torch.eye(order, dtype=torch.float64)[1:].expand(coefficients.shape[0], -1, -1)
    step = torch.cat([shift, -coefficients.double().narrow(1, 0, order).unsqueeze(1)], 1).mT
    inputs = functional.pad(x.double().unsqueeze(-1), (order - 1, 0))
    states = torch.cat([padded.narrow(2, 0, order).double().unsqueeze(2), inputs], 2)
    for level in range(recorder.writer.ranges.upper(length).bit_length()):
        earlier = functional.pad(states, (0, 0, 2**level, 0)).narrow(2, 0, length + 1)
        is_reached = (torch.arange(length + 1) >= 2**level).unsqueeze(-1)
        states, step = torch.where(is_reached, states + earlier @ step, states), step @ step
    padded.narrow(2, order, length).copy_(states.narrow(2, 1, length).select(3, -1))
    return padded


BY_NAME["torchaudio::_lfilter_core_loop"] = lfilter_loop
