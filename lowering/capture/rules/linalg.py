"""Linear systems, for which ExecuTorch has no kernels. They are solved in doubles."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from multientry.lowering.capture.recorder import Recorder
from multientry.lowering.capture.rules import rule
from multientry.lowering.capture.rules.control import loop
from multientry.lowering.capture.rules.operators import record
from multientry.lowering.capture.rules.sorting import pick
from multientry.lowering.capture.rules.views import require

aten = torch.ops.aten


def _for_each_column(
    recorder: Recorder, size: Any, step: Callable[..., Sequence[Tensor]], *start: Tensor
) -> Sequence[Tensor]:
    """`step` takes the column's number, as a tensor, and what it carries."""
    if isinstance(size, int) and size == 0:
        return start
    first = (torch.zeros((), dtype=torch.int64), *start)
    return loop(recorder, lambda k, *_: k < size, lambda k, *x: [k + 1, *step(k, *x)], first)[1:]


def _line(recorder: Recorder, x: Tensor, dim: int, k: Tensor) -> Tensor:
    return record(recorder, aten.index_select.default, (x, x.dim() + dim, k.view(1)), {})


def _side_by_side(recorder: Recorder, matrix: Tensor, right: Tensor) -> Tensor:
    require(recorder, matrix.shape[-1] == matrix.shape[-2], "a matrix is not square")
    require(recorder, matrix.shape[-1] == right.shape[-2], "the sides of a system do not fit")
    batch = torch.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
    return torch.cat([x.double().expand(*batch, -1, -1) for x in (matrix, right)], -1)


def _first_failure(failed: Tensor) -> Tensor:
    """LAPACK's `info`: the place, from 1, of the first step that failed, or else 0."""
    passed = (failed.cumsum(-1) == 0).sum(-1)
    return torch.where(passed == failed.shape[-1], 0, passed + 1).int()


def _eliminate(recorder: Recorder, matrix: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Jordan with row swaps. Gives the solution, and the determinant's factors."""
    system, size = _side_by_side(recorder, matrix, right), matrix.shape[-1]
    rows = torch.arange(size).unsqueeze(1)

    def step(k: Tensor, system: Tensor, pivots: Tensor) -> list[Tensor]:
        heights = torch.where(rows < k, -1, _line(recorder, system, -1, k).abs())
        best = heights.argmax(-2, keepdim=True)
        leading = pick(recorder, system, -2, best.expand(*best.shape[:-1], system.shape[-1]))
        system = torch.where(rows == best, _line(recorder, system, -2, k), system)
        pivot = _line(recorder, leading, -1, k)
        divisor = torch.where(pivot == 0, 1, pivot)
        # Dividing the column, and not the row, leaves exact zeros under a repeated row.
        cleared = system - _line(recorder, system, -1, k) / divisor * leading
        signed = torch.where(best == k, pivot, -pivot)
        return [
            torch.where(rows == k, leading / divisor, cleared),
            torch.where(rows == k, signed, pivots),
        ]

    start = (system, system.new_zeros(*system.shape[:-1], 1))
    system, pivots = _for_each_column(recorder, size, step, *start)
    return system.narrow(-1, size, right.shape[-1]), pivots.squeeze(-1)


def _checked(result: Tensor, failed: Tensor, check: bool, name: str) -> tuple[Tensor, Tensor]:
    info = _first_failure(failed)
    if check:
        aten._linalg_check_errors(info, name, is_matrix=info.dim() == 0)
    return result, info


@rule(aten._linalg_check_errors.default)
def check_errors(recorder: Recorder, info: Tensor, name: str, _is_matrix: bool) -> None:
    fault = "is not positive definite" if "cholesky" in name else "is singular"
    aten._assert_async.msg((info == 0).all(), f"the matrix given to {name} {fault}")


@rule(aten.linalg_inv_ex.default)
def inverse(recorder: Recorder, matrix: Tensor, check: bool) -> tuple[Tensor, Tensor]:
    solution, pivots = _eliminate(recorder, matrix, torch.eye(matrix.shape[-1]))
    return _checked(solution.to(matrix.dtype), pivots == 0, check, "linalg.inv")


@rule(aten.linalg_solve_ex.default)
def solve_ex(recorder: Recorder, matrix: Tensor, x: Tensor, left: bool, check: bool) -> Any:
    is_vector = x.dim() == 1 or (x.dim() == matrix.dim() - 1 and x.shape == matrix.shape[:-1])
    right = x.unsqueeze(-1) if is_vector else x
    solution, pivots = _eliminate(recorder, *((matrix, right) if left else (matrix.mT, right.mT)))
    solution = solution if left else solution.mT
    # Eager has one `info` for each matrix, however many right sides meet it.
    if pivots.shape[:-1] != matrix.shape[:-2]:
        pivots = _pivots(recorder, matrix)
    result = (solution.squeeze(-1) if is_vector else solution).to(x.dtype)
    return _checked(result, pivots == 0, check, "linalg.solve")


@rule(aten.linalg_solve.default)
def solve(recorder: Recorder, matrix: Tensor, x: Tensor, left: bool) -> Any:
    return solve_ex(recorder, matrix, x, left, True)[0]


def _pivots(recorder: Recorder, matrix: Tensor) -> Tensor:
    return _eliminate(recorder, matrix, matrix.new_zeros(matrix.shape[-1], 0))[1]


@rule(aten.linalg_det.default)
def determinant(recorder: Recorder, matrix: Tensor) -> Tensor:
    return _pivots(recorder, matrix).prod(-1).to(matrix.dtype)


@rule(aten.linalg_slogdet.default)
def slogdet(recorder: Recorder, matrix: Tensor) -> tuple[Tensor, Tensor]:
    pivots = _pivots(recorder, matrix)
    return pivots.sign().prod(-1).to(matrix.dtype), pivots.abs().log().sum(-1).to(matrix.dtype)


@rule(aten.logdet.default)
def logdet(recorder: Recorder, matrix: Tensor) -> Tensor:
    sign, logarithm = torch.linalg.slogdet(matrix)
    return torch.where(sign < 0, torch.nan, logarithm)


@rule(aten.linalg_cholesky_ex.default)
def cholesky(recorder: Recorder, matrix: Tensor, upper: bool, check: bool) -> Any:
    size = matrix.shape[-1]
    require(recorder, matrix.shape[-2] == size, "a matrix is not square")
    columns = torch.arange(size)

    def step(k: Tensor, rest: Tensor) -> list[Tensor]:
        column = _line(recorder, rest, -1, k)
        column = column / _line(recorder, column, -2, k).sqrt()
        later = torch.where(columns > k, rest - column * column.mT, rest)
        return [torch.where(columns == k, column, later)]

    (factor,) = _for_each_column(recorder, size, step, (matrix.mT if upper else matrix).double())
    lower = factor.tril().to(matrix.dtype)
    failed = ~(factor.diagonal(0, -2, -1) > 0)
    return _checked(lower.mT if upper else lower, failed, check, "linalg.cholesky")


@rule(aten.linalg_solve_triangular.default)
def solve_triangular(
    recorder: Recorder, matrix: Tensor, x: Tensor, upper: bool, left: bool, is_unit: bool
) -> Any:
    if not left:
        return solve_triangular(recorder, matrix.mT, x.mT, not upper, True, is_unit).mT
    size = matrix.shape[-1]
    system, rows = _side_by_side(recorder, matrix, x), torch.arange(size).unsqueeze(1)

    def step(k: Tensor, solution: Tensor) -> list[Tensor]:
        k = size - 1 - k if upper else k
        column, row = _line(recorder, system, -1, k), _line(recorder, solution, -2, k)
        row = row if is_unit else row / _line(recorder, column, -2, k)
        rest = torch.where(rows < k if upper else rows > k, solution - column * row, solution)
        return [torch.where(rows == k, row, rest)]

    (solution,) = _for_each_column(recorder, size, step, system.narrow(-1, size, x.shape[-1]))
    return solution.to(x.dtype)


@rule(aten.cholesky_solve.default)
def cholesky_solve(recorder: Recorder, x: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = (factor.mT if upper else factor).double()
    half = torch.linalg.solve_triangular(lower, x.double(), upper=False)
    return torch.linalg.solve_triangular(lower.mT, half, upper=True).to(x.dtype)


@rule(aten.cholesky_inverse.default)
def cholesky_inverse(recorder: Recorder, factor: Tensor, upper: bool) -> Any:
    return cholesky_solve(recorder, torch.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)
