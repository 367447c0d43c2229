"""Rounding a matrix of weights, which has a row for each output, to 8 or 4 bits."""

from collections.abc import Callable, Iterable

import torch
from attrs import evolve, frozen
from torch import Tensor

from multientry.lowering.ir.quantized import dequantized, rounded_rows
from multientry.lowering.passes.quantize.rotation import rotated
from multientry.state.reports import Quantization

GROUP_SIZE = 32
# A group's scale is tried at these shares of the one that clips nothing.
_SHARES = (0.82, 0.88, 0.94, 1.0, 1.06)
# For normally distributed weights, the best 4-bit scale is this share of their root mean square.
_NORMAL_SCALE = 0.34
# They then lose about 1.5 times as much as with a scale for each group.
_MOST_ROW_LOSS = 2
# So many weights are rounded at a time, to stay in the processor's cache.
_CHUNK = 2**16
_SMALLEST_SCALE = 1e-30


@frozen(eq=False)
class Rounded:
    """The matrix is about `integers * scales`, rotated with `rotates_inputs`, times `input_scales`.

    `scales` has a column for each group of a row. `input_scales` has an element for each column.
    The layer scales its input by those, rotates it, and with `rounds_inputs` rounds it to 8 bits.
    `offsets` is added to every row of the matrix, and meets the input as it came.
    """

    integers: Tensor
    scales: Tensor
    input_scales: Tensor | None = None
    rounds_inputs: bool = False
    rotates_inputs: bool = False
    offsets: Tensor | None = None

    def matrix(self) -> Tensor:
        matrix = self._rotated(dequantized(self.integers, self.scales))
        matrix = matrix if self.input_scales is None else matrix * self.input_scales
        return matrix if self.offsets is None else matrix + self.offsets

    def as_seen(self, x: Tensor) -> Tensor:
        """Rows of input, with the error that the layer's rounding gives them."""
        if not self.rounds_inputs:
            return x
        scales = 1 if self.input_scales is None else self.input_scales
        seen = self._rotated(rounded_rows(self._rotated(x * scales))) / scales
        if self.offsets is not None:
            # The offsets see none of the error, so take out the direction of it that they would.
            direction = self.offsets / scales**2
            seen += ((x - seen) @ self.offsets / (direction @ self.offsets))[..., None] * direction
        return seen.to(x.dtype)

    def _rotated(self, rows: Tensor) -> Tensor:
        return rotated(rows) if self.rotates_inputs else rows


@frozen(eq=False)
class Inputs:
    """What calibration saw of a layer's input rows `x`: the sum of `x.T @ x`, and some rows."""

    products: Tensor
    sample: Tensor
    count: int = 0


def round_matrix(matrix: Tensor, scheme: Quantization, sizes: Tensor | None) -> Rounded:
    """Rounds each weight to the nearest level. Columns with small `sizes` are scaled up first.

    Training leaves small weights where inputs are large, so those weights matter most, and they
    would get the fewest levels.
    """
    input_scales = None if sizes is None or sizes.min() > 0.5 else sizes.clamp(max=1)
    integers, scales = [], []
    for rows in _chunks(matrix):
        rows = _as_stored(rows, scheme, input_scales)
        scales.append(_scales(rows, scheme))
        levels = _levels(rows.view(*scales[-1].shape, -1), scales[-1][..., None], scheme.bits)
        integers.append(levels.view(rows.shape).to(torch.int8))
    # XNNPACK has no kernel for float inputs and groups of 4-bit weights.
    rounds = scheme.bits == 4 or scheme.rotates_inputs
    whole = torch.cat(integers), torch.cat(scales)
    return Rounded(*whole, input_scales, rounds, scheme.rotates_inputs)


def round_calibrated(
    matrix: Tensor, scheme: Quantization, sizes: Tensor, inputs: Inputs
) -> Rounded:
    """Rounds by GPTQ (Frantar et al., 2022), with each column balanced against its input.

    A small 8-bit layer rounds its inputs only if it still errs less than without calibration.
    """
    loudness = _relative(inputs.products.diagonal().sqrt())
    balance = (sizes / loudness.clamp(min=0.25)).sqrt()
    fast = evolve(_compensated(matrix, scheme, inputs, balance), rounds_inputs=True)
    if scheme.bits == 4 or scheme.rotates_inputs:
        return fast
    plain, exact = round_matrix(matrix, scheme, sizes), inputs.sample @ matrix.T

    def error(rounded: Rounded) -> Tensor:
        change = rounded.as_seen(inputs.sample) @ rounded.matrix().T - exact
        return (change.norm(dim=1) / exact.norm(dim=1).clamp(min=_SMALLEST_SCALE)).square().mean()

    if error(fast) <= error(plain):
        return fast
    return _compensated(matrix, scheme, inputs, plain.input_scales)


def needs_groups(matrix: Tensor, sizes: Tensor) -> bool:
    """Whether 4 bits would lose too much with one scale for a row, for which kernels are faster."""
    rows = matrix[:: max(matrix.numel() // _CHUNK, 1)] / sizes.clamp(max=1)
    groups = rows.unflatten(1, (-1, GROUP_SIZE))
    by_row = _searched(rotated(rows)[:, None], _for_rows)[1].sum()
    return bool(by_row > _MOST_ROW_LOSS * _searched(groups, lambda _: _SHARES)[1].sum())


def common_offsets(matrix: Tensor) -> Tensor | None:
    """The mean row, if some column is little else. That hides a large input from `column_sizes`."""
    spread, mean = torch.std_mean(matrix[:: max(len(matrix) // 256, 1)], 0)
    return matrix.mean(0) if (spread < mean.abs() / 10).any() else None


def column_sizes(matrix: Tensor) -> Tensor:
    """The root mean square of each column, when every row counts alike. The median is 1."""
    total = matrix.new_zeros(matrix.shape[1])
    for rows in _chunks(matrix):
        squares = rows.square()
        total.addmv_(squares.T, squares.sum(1).clamp(min=_SMALLEST_SCALE).reciprocal())
    return _relative(total.sqrt().nan_to_num(0, 0)).clamp(min=1 / 64)


def _as_stored(rows: Tensor, scheme: Quantization, input_scales: Tensor | None) -> Tensor:
    rows = rows if input_scales is None else rows / input_scales
    return rotated(rows) if scheme.rotates_inputs else rows


def _compensated(
    matrix: Tensor, scheme: Quantization, inputs: Inputs, input_scales: Tensor | None
) -> Rounded:
    matrix, products = _as_stored(matrix, scheme, input_scales), inputs.products
    if input_scales is not None:
        products = products * input_scales * input_scales[:, None]
    if scheme.rotates_inputs:
        products = rotated(rotated(products).T)
    scales = torch.cat([_scales(rows, scheme) for rows in _chunks(matrix)])
    integers = _gptq(matrix, scales, scheme.bits, products, inputs.count)
    return Rounded(integers, scales, input_scales, rotates_inputs=scheme.rotates_inputs)


def _gptq(matrix: Tensor, scales: Tensor, bits: int, products: Tensor, rows: int) -> Tensor:
    """Rounds a column at a time, loudest input first. Later columns make up for each error."""
    count, order = matrix.shape[1], products.diagonal().argsort(descending=True)
    damped = products[order][:, order].double()
    # Without this, few or similar inputs would be fitted at the cost of all others.
    damping = max(0.02, min(count / rows - 0.5, 1) / 4)
    damped.diagonal().mul_(1.05).add_(damping * damped.diagonal().median().clamp(min=1e-20))
    # The upper Cholesky factor of the inverse, which needs only one factorisation this way round.
    upper = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1)
    spread = torch.linalg.solve_triangular(upper, torch.eye(count).double(), upper=True)
    spread = (spread / spread.diagonal()[:, None]).float()
    columns, steps = matrix.T[order], scales.T[order // (count // scales.shape[1])]
    levels = torch.empty_like(columns, dtype=torch.int8)
    for start in range(0, count, 64):
        end = min(start + 64, count)
        for at in range(start, end):
            column = columns[at].sub_(spread[start:at, at] @ columns[start:at])
            levels[at] = _levels(column, steps[at], bits)
            column -= levels[at] * steps[at]  # From here on, the column holds its error.
        columns[end:].addmm_(spread[start:end, end:].T, columns[start:end], alpha=-1)
    return levels[order.argsort()].T.contiguous()


def _scales(rows: Tensor, scheme: Quantization) -> Tensor:
    if scheme.bits == 8:
        return (rows.abs().amax(1, True) / 127).clamp(min=_SMALLEST_SCALE)
    if scheme.rotates_inputs:
        return _searched(rows[:, None], _for_rows)[0]
    groups = rows.unflatten(1, (-1, GROUP_SIZE))
    # XNNPACK keeps these scales in bfloat16.
    return _searched(groups, lambda _: _SHARES)[0].bfloat16().float()


def _for_rows(spread: Tensor) -> Iterable[Tensor | float]:
    normal = (_NORMAL_SCALE * spread[..., None]).clamp(min=_SMALLEST_SCALE)
    return normal, normal.sqrt(), 1.0


def _searched(
    groups: Tensor, shares: Callable[[Tensor], Iterable[Tensor | float]]
) -> tuple[Tensor, Tensor]:
    """Each group's best 4-bit scale, and its squared error.

    `shares` gives the scales to try from the root mean squares, all in units of the scale that
    clips nothing.
    """
    widest = torch.maximum(groups.amax(2) / 7, groups.amin(2) / -8).clamp(min=_SMALLEST_SCALE)
    groups = groups / widest[..., None]
    energy = groups.square().sum(2)
    best, most = torch.ones_like(widest), torch.zeros_like(widest)
    for share in shares((energy / groups.shape[2]).sqrt()):
        # For given levels, least squares gives the scale and how much of the group it explains.
        levels = _levels(groups, share, 4)
        overlap = (levels * groups).sum(2)
        fitted = overlap / levels.square_().sum(2).clamp(min=1)
        best = torch.where(fitted * overlap > most, fitted, best)
        most = torch.maximum(most, fitted * overlap)
    return best * widest, (energy - most) * widest.square()


def _levels(weights: Tensor, scales: Tensor | float, bits: int) -> Tensor:
    return (weights / scales).round_().clamp_(*((-127, 127) if bits == 8 else (-8, 7)))


def _relative(sizes: Tensor) -> Tensor:
    used = sizes[sizes > 0]
    return sizes / used.median() if len(used) else torch.ones_like(sizes)


def _chunks(matrix: Tensor) -> tuple[Tensor, ...]:
    return matrix.split(max(_CHUNK // matrix.shape[1], 1))
