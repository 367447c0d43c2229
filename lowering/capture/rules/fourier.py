"""Fourier transforms of complex signals, which have no kernel, from the kernel for real ones."""

from typing import Any

import torch
from torch import Tensor

from multientry.lowering.capture.rules import rule
from multientry.lowering.capture.rules.reductions import positions
from multientry.lowering.capture.rules.unchecked import slices
from multientry.lowering.capture.tensors.recorder import Recorder

aten = torch.ops.aten


def _spectrum(recorder: Recorder, x: Tensor, dim: int, scaling: int, forward: bool) -> Any:
    """The real and imaginary parts. The kernel gives half, and the rest is its mirror image."""
    half = torch.view_as_real(aten._fft_r2c(x, [dim], scaling, True))
    size, frequency = x.shape[dim], torch.arange(x.shape[dim])
    source = torch.minimum(frequency, size - frequency)
    whole = slices(recorder, half, dim, source)
    real, imaginary = whole.unbind(-1)
    return real, torch.where((2 * positions(x, dim) <= size) == forward, imaginary, -imaginary)


@rule(aten._fft_c2c.default)
def complex_transform(recorder: Recorder, z: Tensor, dims: Any, *options: Any) -> Tensor:
    for dim in dims:
        (a, b), (c, d) = (_spectrum(recorder, x, dim, *options) for x in (z.real, z.imag))
        z = torch.complex(a - d, b + c)
    return z.clone()


@rule(aten._fft_r2c.default)
def real_transform(recorder: Recorder, x: Tensor, dims: Any, scaling: int, is_half: bool) -> Any:
    """The kernel gives only half of the spectrum."""
    if is_half:
        return NotImplemented
    z = torch.complex(*_spectrum(recorder, x, dims[-1], scaling, True))
    return complex_transform(recorder, z, dims[:-1], scaling, True)
