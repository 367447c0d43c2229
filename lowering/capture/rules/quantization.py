"""Quantisation that the model spells out itself, as plain arithmetic.

PyTorch's fake quantisation has neither kernels nor decompositions.
"""

from typing import Any

import torch
from torch import Tensor

from multientry.lowering.capture.rules import rule
from multientry.lowering.capture.rules.elementwise import as_dtype
from multientry.lowering.capture.tensors.recorder import Recorder

aten = torch.ops.aten


@rule(
    aten.fake_quantize_per_tensor_affine.default,
    aten.fake_quantize_per_tensor_affine.tensor_qparams,
)
def fake_quantize(recorder: Recorder, x: Tensor, scale: Any, zero: Any, *limits: int) -> Tensor:
    scale, zero = as_dtype(scale, torch.float32), as_dtype(zero, torch.float32)
    if scale.dim() == 1 and x.dim() == 0:
        scale, zero = scale.view(()), zero.view(())
    levels = (x.float() * scale.reciprocal()).round() + zero
    return ((levels.clamp(*limits) - zero) * scale).to(x.dtype)


@rule(aten.fake_quantize_per_channel_affine.default)
def fake_quantize_channels(
    recorder: Recorder, x: Tensor, scale: Tensor, zero: Tensor, dim: int, *limits: int
) -> Any:
    shape = [-1] + [1] * (x.dim() - dim - 1)
    return fake_quantize(recorder, x, scale.view(shape), zero.view(shape), *limits)


@rule(torch.ops.quantized_decomposed.choose_qparams.tensor)
def choose_scale(
    recorder: Recorder, x: Tensor, least: int, most: int, epsilon: float, _dtype: Any
) -> tuple[Tensor, Tensor]:
    """PyTorch's own definition reads the range of `x` in Python."""
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = ((high - low) / (most - least)).float().clamp(min=epsilon).view(1)
    return scale.double(), (least - (low / scale).round()).clamp(least, most).long()


@rule(torch.ops.quantized_decomposed.quantize_per_tensor.tensor)
def quantize(recorder: Recorder, x: Tensor, scale: Tensor, zero: Tensor, *options: Any) -> Tensor:
    """PyTorch reads the scale in Python, which would hide from later passes where it came from."""
    least, most, dtype = options
    levels = (x.float() * scale.reciprocal().float().view(())).round() + zero.view(())
    return levels.clamp(least, most).to(dtype)


@rule(torch.ops.quantized_decomposed.dequantize_per_tensor.tensor)
def dequantize(recorder: Recorder, x: Tensor, scale: Tensor, zero: Tensor, *options: Any) -> Tensor:
    """For the same reason as `quantize`."""
    dtype = options[-1] or torch.float32
    return (x.to(dtype) - zero.view(())) * scale.to(dtype).view(())
