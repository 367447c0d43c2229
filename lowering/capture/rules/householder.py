"""QR factorisation, which has neither a kernel nor a decomposition.

It uses LAPACK's reflections, so the factors have the signs that eager gives them.
"""

from typing import Any

import torch
from torch import Tensor

from multientry.lowering.capture.rules import rule
from multientry.lowering.capture.rules.unchecked import count_up, slices
from multientry.lowering.capture.tensors.recorder import Recorder

aten = torch.ops.aten


def doubled(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float64))


def inner(x: Tensor, y: Tensor) -> Tensor:
    """The inner product of each column of `x` with that of `y`, as a row."""
    return (x.conj() * y).sum(-2, keepdim=True)


def normalised(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix in float64, divided so that its squares cannot overflow, and the divisor."""
    matrix = doubled(matrix)
    largest = torch.nn.functional.pad(matrix.abs().flatten(-2), (0, 1)).amax(-1)
    scale = torch.where(largest > 0, largest, 1).view(*matrix.shape[:-2], 1, 1)
    return matrix / scale, scale


def factorised(recorder: Recorder, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """R with the reflections' vectors below it, and their scales: the results of `geqrf`."""
    (matrix, scale), count = normalised(matrix), torch.sym_min(*matrix.shape[-2:])
    rows, columns = torch.arange(matrix.shape[-2]).unsqueeze(1), torch.arange(matrix.shape[-1])

    def reflect(k: Tensor, rest: Tensor, scales: Tensor) -> list[Tensor]:
        column = slices(recorder, rest, -1, k)
        head, tail = slices(recorder, column, -2, k), column.masked_fill(rows <= k, 0)
        below, real = inner(tail, tail).real, head.real
        is_done = (below == 0) & (head == real)
        length = (head.abs().square() + below).sqrt()
        diagonal = torch.where(is_done, real, torch.where(real < 0, length, -length))
        tau = ((diagonal - head) / diagonal).masked_fill(is_done, 0)
        vector = (tail / (head - diagonal).masked_fill(is_done, 1)).masked_fill(rows == k, 1)
        reflected = rest - vector * (tau.conj() * inner(vector, rest))
        stored = torch.where(rows < k, column, torch.where(rows == k, diagonal, vector))
        rest = torch.where(columns < k, rest, torch.where(columns == k, stored, reflected))
        return [rest, torch.where(torch.arange(count) == k, tau.squeeze(-1), scales)]

    start = (matrix, matrix.new_zeros(*matrix.shape[:-2], count))
    packed, scales = count_up(recorder, count, reflect, *start)
    return torch.where(rows <= columns, packed * scale, packed), scales


def basis(recorder: Recorder, packed: Tensor, scales: Tensor, width: Any) -> Tensor:
    """The first `width` columns of the product of the reflections."""
    rows, count = torch.arange(packed.shape[-2]).unsqueeze(1), scales.shape[-1]

    def reflect(step: Tensor, product: Tensor) -> list[Tensor]:
        k = count - 1 - step
        vector = slices(recorder, packed, -1, k).masked_fill(rows < k, 0).masked_fill(rows == k, 1)
        tau = slices(recorder, scales, -1, k).unsqueeze(-1)
        return [product - vector * (tau * inner(vector, product))]

    identity = (rows == torch.arange(width)).double().to(packed.dtype)
    return count_up(recorder, count, reflect, identity.expand(*packed.shape[:-1], width))[0]


@rule(aten.geqrf.default)
def geqrf(recorder: Recorder, matrix: Tensor) -> tuple[Tensor, ...]:
    return tuple(part.to(matrix.dtype) for part in factorised(recorder, matrix))


@rule(aten.linalg_householder_product.default)
def householder_product(recorder: Recorder, packed: Tensor, scales: Tensor) -> Tensor:
    return basis(recorder, doubled(packed), doubled(scales), packed.shape[-1]).to(packed.dtype)


@rule(aten.ormqr.default)
def ormqr(
    recorder: Recorder, packed: Tensor, scales: Tensor, x: Tensor, left: bool, adjoint: bool
) -> Tensor:
    q = basis(recorder, doubled(packed), doubled(scales), packed.shape[-2]).to(x.dtype)
    q = q.mH if adjoint else q
    return q @ x if left else x @ q


@rule(aten.linalg_qr.default)
def qr(recorder: Recorder, matrix: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    packed, scales = factorised(recorder, matrix)
    width = matrix.shape[-2] if mode == "complete" else scales.shape[-1]
    q = packed.new_zeros(0) if mode == "r" else basis(recorder, packed, scales, width)
    is_below = torch.arange(width).unsqueeze(1) > torch.arange(matrix.shape[-1])
    r = packed.narrow(-2, 0, width).masked_fill(is_below, 0)
    return q.to(matrix.dtype), r.to(matrix.dtype)
