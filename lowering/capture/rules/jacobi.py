"""Singular values and eigenvalues, and what follows from them, by Jacobi's rotations.

None of these operators has a kernel or a decomposition. The method suits small matrices: it takes
few kernels, and it is accurate, but a matrix of n columns needs about 8n steps over all of it.
"""

from typing import Any

import torch
from torch import Tensor

from multientry.lowering.capture.rules import rule
from multientry.lowering.capture.rules.control import loop
from multientry.lowering.capture.rules.householder import (
    basis,
    doubled,
    factorised,
    inner,
    normalised,
)
from multientry.lowering.capture.rules.unchecked import pick, slices
from multientry.lowering.capture.rules.views import require
from multientry.lowering.capture.tensors.recorder import Recorder

aten = torch.ops.aten
_ROUNDING = 2.0**-50
_MOST_SWEEPS = 60


def _orthogonalised(recorder: Recorder, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """`matrix @ v`, whose columns are orthogonal, and the unitary `v`. The matrix is normalised."""
    height, width = matrix.shape[-2:]
    columns = torch.arange(width)

    def rotate(step: Tensor, quiet: Tensor, both: Tensor) -> list[Tensor]:
        # Over `width` steps this pairs each column once with every other.
        partners = (step + width - columns) % width
        swapped = slices(recorder, both, -1, partners)
        own, other = both.narrow(-2, 0, height), swapped.narrow(-2, 0, height)
        square, overlap = inner(own, own).real, inner(other, own)
        other_square, size = slices(recorder, square, -1, partners), overlap.abs()
        turns = (size > _ROUNDING * (square * other_square).sqrt()) & (partners != columns)
        # A column that has shrunk to rounding error would keep turning without end.
        turns &= torch.minimum(square, other_square) > _ROUNDING**4
        gap = (other_square - square) / 2
        root = gap.abs() + (gap * gap + size * size).sqrt()
        is_shorter = (gap > 0) | ((gap == 0) & (columns < partners))
        ratio = torch.where(turns, torch.where(is_shorter, 1, -1) / root, 0)
        rotated = (both - swapped * (overlap * ratio)) * (1 + (size * ratio).square()).rsqrt()
        return [step + 1, torch.where(turns.any(), 0, quiet + 1), rotated]

    def goes_on(step: Tensor, quiet: Tensor, _both: Tensor) -> Tensor:
        return (quiet < width) & (step < _MOST_SWEEPS * width)

    identity = torch.eye(width, dtype=torch.float64).expand(*matrix.shape[:-2], -1, -1)
    both, zero = torch.cat([matrix, identity], -2), torch.zeros((), dtype=torch.int64)
    if not isinstance(both.numel(), int) or both.numel():
        both = loop(recorder, goes_on, rotate, (zero, zero, both))[2]
    return both.narrow(-2, 0, height), both.narrow(-2, height, width)


def _reordered(recorder: Recorder, x: Tensor, order: Tensor) -> Tensor:
    """The columns of `x` in this order."""
    return pick(recorder, x, -1, order.unsqueeze(-2).expand(x.shape))


def _singular(recorder: Recorder, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For a tall matrix: U, the singular values in descending order, and V.

    U has a column of zeros for each singular value that is zero.
    """
    aten._assert_async.msg(~matrix.isnan().any(), "a matrix to be decomposed holds NaN")
    matrix, scale = normalised(matrix)
    columns, v = _orthogonalised(recorder, matrix)
    lengths = inner(columns, columns).real.sqrt()
    values, order = (lengths * scale).squeeze(-2).sort(-1, descending=True)
    u = columns / torch.where(lengths == 0, 1, lengths)
    return _reordered(recorder, u, order), values, _reordered(recorder, v, order)


@rule(aten._linalg_svd.default)
def svd(recorder: Recorder, matrix: Tensor, is_full: bool, has_vectors: bool, _driver: Any) -> Any:
    if matrix.shape[-2] < matrix.shape[-1]:
        u, values, vh = svd(recorder, matrix.mH, is_full, has_vectors, None)
        return (vh.mH.clone(), values, u.mH.clone()) if has_vectors else (u, values, vh)
    u, values, v = _singular(recorder, matrix)
    values = values.to(matrix.dtype.to_real())
    if not has_vectors:
        return matrix.new_zeros(0), values, matrix.new_zeros(0)
    # QR completes U to an orthonormal basis, and changes its other columns by a sign at most.
    packed, scales = factorised(recorder, u)
    width = matrix.shape[-2 if is_full else -1]
    signs = torch.where(packed.real.diagonal(0, -2, -1) < 0, -1, 1).unsqueeze(-1)
    u = basis(recorder, packed, scales, width)
    return u.to(matrix.dtype), values, (v.mH * signs).to(matrix.dtype)


def _hermitian(matrix: Tensor) -> Tensor:
    """The matrix that the lower triangle stands for."""
    columns = torch.arange(matrix.shape[-1])
    rows = columns.unsqueeze(1)
    return torch.where(rows > columns, matrix, torch.where(rows < columns, matrix.mH, matrix.real))


@rule(aten._linalg_eigh.default)
def eigh(recorder: Recorder, matrix: Tensor, triangle: str, has_vectors: bool) -> Any:
    """A shift makes the matrix positive definite, so its singular vectors are eigenvectors."""
    size = matrix.shape[-1]
    require(recorder, matrix.shape[-2] == size, "a matrix is not square")
    whole, scale = normalised(_hermitian(matrix if triangle.upper() == "L" else matrix.mH))
    shift = 2 * inner(whole, whole).real.sum(-1, keepdim=True).sqrt()
    _, vectors = _orthogonalised(recorder, whole + shift * torch.eye(size))
    values, order = (inner(vectors, whole @ vectors).real * scale).squeeze(-2).sort(-1)
    vectors = _reordered(recorder, vectors, order) if has_vectors else vectors.new_zeros(0)
    return values.to(matrix.dtype.to_real()), vectors.to(matrix.dtype)


def _pseudo_inverse(
    recorder: Recorder, matrix: Tensor, absolute: Tensor, relative: Tensor
) -> tuple[Tensor, ...]:
    """In float64, with the singular values, and which of them are above both tolerances."""
    if matrix.shape[-2] < matrix.shape[-1]:
        inverse, *rest = _pseudo_inverse(recorder, matrix.mH, absolute, relative)
        return inverse.mH, *rest
    u, values, v = _singular(recorder, matrix)
    largest = aten.slice.Tensor(values, -1, 0, 1)
    counts = values > torch.maximum(absolute.unsqueeze(-1), relative.unsqueeze(-1) * largest)
    return v * torch.where(counts, 1 / values, 0).unsqueeze(-2) @ u.mH, values, counts


def _default_tolerance(matrix: Tensor) -> Tensor:
    size = torch.full((), torch.sym_max(*matrix.shape[-2:]), dtype=torch.float64)
    return size * torch.finfo(matrix.dtype).eps


@rule(aten.linalg_pinv.atol_rtol_tensor)
def pinv(
    recorder: Recorder, matrix: Tensor, absolute: Any, relative: Any, is_hermitian: bool
) -> Any:
    absolute = torch.zeros(()) if absolute is None else absolute
    if relative is None:
        relative = torch.where(absolute > 0, 0, _default_tolerance(matrix))
    whole = _hermitian(matrix) if is_hermitian else matrix
    return _pseudo_inverse(recorder, whole, absolute, relative)[0].to(matrix.dtype)


@rule(aten.linalg_lstsq.default)
def lstsq(recorder: Recorder, matrix: Tensor, x: Tensor, rcond: Any, driver: str | None) -> Any:
    """Every driver gives the same solution. They differ in which other results they give."""
    driver, real, (height, width) = (
        (driver or "gelsy").lower(),
        x.dtype.to_real(),
        matrix.shape[-2:],
    )
    is_vector = x.dim() == 1 or (x.dim() == matrix.dim() - 1 and x.shape == matrix.shape[:-1])
    right = doubled(x.unsqueeze(-1) if is_vector else x)
    if driver == "gels" or rcond is not None:
        rcond = 0 if driver == "gels" else rcond if rcond >= 0 else torch.finfo(real).eps / 2
    relative = _default_tolerance(matrix) if rcond is None else right.real.new_full((), rcond)
    inverse, values, counts = _pseudo_inverse(recorder, matrix, torch.zeros(()), relative)
    solution, nothing = inverse @ right, torch.zeros(0, dtype=real)
    residuals = nothing
    if driver == "gels" and not (isinstance(counts.numel(), int) and counts.numel() == 0):
        aten._assert_async.msg(counts.all(), "lstsq's driver gels needs a matrix of full rank")
    if driver != "gelsy" and height > width:
        errors = doubled(matrix) @ solution - right
        residuals = inner(errors, errors).real.squeeze(-2).to(real)
        if driver != "gels":
            residuals = _if_full_rank(recorder, residuals, counts.all())
    return (
        (solution.squeeze(-1) if is_vector else solution).to(x.dtype),
        residuals,
        nothing.long() if driver == "gels" else counts.sum(-1),
        values.to(real) if driver in ("gelsd", "gelss") else nothing,
    )


def _if_full_rank(recorder: Recorder, residuals: Tensor, is_full: Tensor) -> Tensor:
    """Eager gives an empty vector otherwise, and a file cannot change the rank of a batch."""
    if residuals.dim() > 1:
        message = "lstsq got a batch with a matrix that lacks full rank. Use its default driver"
        aten._assert_async.msg(is_full, message)
        return residuals
    return residuals.masked_select(is_full)
