"""Convolutions, in one to three dimensions."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from multientry.lowering.capture.rules import rule
from multientry.lowering.capture.rules.elementwise import wide
from multientry.lowering.capture.rules.layers import read_wide
from multientry.lowering.capture.rules.views import require
from multientry.lowering.capture.tensors.recorder import Recorder
from multientry.lowering.ir.sizes import shape_of

aten = torch.ops.aten


@rule(aten.convolution.default, aten._convolution.default)
def convolution(recorder: Recorder, x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor:
    """The kernel takes no volumes, and PyTorch branches on dynamic sizes to find the shape."""
    stride, padding, dilation, transposed, extra, groups = options[:6]
    rank = weight.dim() - 2
    stride, padding, dilation, extra = (
        shape_of(option * rank if len(option) == 1 else option)
        for option in (stride, padding, dilation, extra)
    )
    options = (stride, padding, dilation, transposed, extra, groups)
    if rank == 3:
        return _convolve_volumes(x, weight, bias, *options)
    if all(isinstance(size, int) for size in (*x.shape, *weight.shape, *padding)):
        like = recorder.shapes.of_call(aten.convolution.default, x, weight, bias, *options)
    else:  # PyTorch would branch on the sizes, to choose among its own kernels.
        like = recorder.shapes.blank(x.dtype, _convolved_shape(recorder, x, weight, options))
    operands = [None if t is None else read_wide(recorder, t) for t in (x, weight, bias)]
    result = recorder.writer.call(
        aten.convolution.default, *operands, *options, dtype=wide(x.dtype), shape=like.shape
    )
    return recorder.tensor(recorder.writer.cast(result, x.dtype), like)


def _convolved_shape(recorder: Recorder, x: Tensor, weight: Tensor, options: Any) -> list[Any]:
    stride, padding, dilation, transposed, extra, groups = options
    padding = [recorder.symbols.symint(size) for size in padding]
    channels = weight.shape[0] if transposed else weight.shape[1] * groups
    require(recorder, x.shape[1] == channels, "a convolution has other channels than its input")
    shape = [x.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    for dim, (size, kernel) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        reach = dilation[dim] * (kernel - 1) + 1
        require(recorder, size >= 1, "the input of a convolution is empty")
        if transposed:
            shape.append((size - 1) * stride[dim] - 2 * padding[dim] + reach + extra[dim])
        else:
            room = size + 2 * padding[dim] - reach
            require(recorder, room >= 0, "the input of a convolution is shorter than its kernel")
            shape.append(room // stride[dim] + 1)
    return shape


def _convolve_volumes(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """A 3-D convolution as a 2-D one that has the kernel's depth among its channels."""
    stride, padding, dilation, transposed, extra, groups = options
    planar = (stride[1:], padding[1:], dilation[1:], transposed, extra[1:], groups)
    batch, taps = x.shape[0], weight.shape[2]
    reach = dilation[0] * (taps - 1) + 1
    if not transposed:
        padded = functional.pad(x, (0, 0, 0, 0, padding[0], padding[0]))
        windows = padded.unfold(2, reach, stride[0])[..., :: dilation[0]].permute(0, 2, 1, 5, 3, 4)
        planes = torch.convolution(
            windows.flatten(0, 1).flatten(1, 2), weight.flatten(1, 2), bias, *planar
        )
        return planes.unflatten(0, windows.shape[:2]).transpose(1, 2).contiguous()
    dtype, depth, channels = x.dtype, x.shape[2], weight.shape[1] * groups
    x, weight = x.to(wide(dtype)), weight.to(wide(dtype))
    planes = torch.convolution(x.transpose(1, 2).flatten(0, 1), weight.flatten(1, 2), None, *planar)
    parts = planes.reshape(batch, depth, channels, taps, *planes.shape[2:]).transpose(1, 2)
    lands = torch.arange(depth).unsqueeze(1) * stride[0] + torch.arange(taps) * dilation[0]
    length = (depth - 1) * stride[0] + reach + extra[0]
    whole = planes.new_zeros(batch, channels, length, *planes.shape[2:])
    whole.index_add_(2, lands.flatten(), parts.flatten(2, 3))
    result = whole.narrow(2, padding[0], length - 2 * padding[0])
    return (result if bias is None else result + bias.view(-1, 1, 1, 1)).to(dtype).contiguous()
