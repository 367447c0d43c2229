"""Rounding a matrix of weights, which has a row for each output, to 8 or 4 bits."""

import torch
from attrs import evolve, frozen
from torch import Tensor

from multientry.lowering.ir.quantized import dequantized, rounded_rows

GROUP_SIZE = 32
# A group's scale is tried at these shares of the one that clips nothing.
_SHARES = (0.82, 0.88, 0.94, 1.0, 1.06)
# So many weights are rounded at a time, to stay in the processor's cache.
_CHUNK = 2**16
_SMALLEST_SCALE = 1e-30


@frozen(eq=False)
class Rounded:
    """The matrix is about `integers * scales * input_scales`.

    `scales` has a column for each group of a row. `input_scales` has an element for each column,
    and is applied to the layer's input. With `rounds_inputs`, that is then rounded to 8 bits.
    """

    integers: Tensor
    scales: Tensor
    input_scales: Tensor | None = None
    rounds_inputs: bool = False

    def matrix(self) -> Tensor:
        matrix = dequantized(self.integers, self.scales)
        return matrix if self.input_scales is None else matrix * self.input_scales

    def as_seen(self, x: Tensor) -> Tensor:
        """Rows of input, with the error that the layer's rounding gives them."""
        scales = 1 if self.input_scales is None else self.input_scales
        return (rounded_rows(x * scales) / scales).to(x.dtype) if self.rounds_inputs else x


@frozen(eq=False)
class Inputs:
    """What calibration saw of a layer's input rows `x`: the sum of `x.T @ x`, and some rows."""

    products: Tensor
    sample: Tensor


def round_matrix(matrix: Tensor, bits: int, balances: bool) -> Rounded:
    """Rounds each weight to the nearest level. With `balances`, small columns are scaled up first.

    Training leaves small weights where inputs are large, so those weights matter most, and they
    would get the fewest levels.
    """
    sizes = _column_sizes(matrix) if balances else None
    input_scales = None if sizes is None or sizes.min() > 0.5 else sizes.clamp(max=1)
    integers, scales = [], []
    for rows in _chunks(matrix):
        rows = rows if input_scales is None else rows / input_scales
        scales.append(_scales(rows, bits))
        levels = _levels(rows.view(*scales[-1].shape, -1), scales[-1][..., None], bits)
        integers.append(levels.view(rows.shape).to(torch.int8))
    # XNNPACK has no kernel for float inputs and groups of 4-bit weights.
    return Rounded(torch.cat(integers), torch.cat(scales), input_scales, bits == 4)


def round_calibrated(matrix: Tensor, bits: int, inputs: Inputs) -> Rounded:
    """Rounds by GPTQ (Frantar et al., 2022), with each column balanced against its input.

    At 8 bits, the layer rounds its inputs only if it still errs less than without calibration.
    """
    loudness = _relative(inputs.products.diagonal().sqrt())
    balance = (_column_sizes(matrix) / loudness.clamp(min=0.25)).sqrt()
    fast = evolve(_compensated(matrix, bits, inputs, balance), rounds_inputs=True)
    if bits == 4:
        return fast
    plain, exact = round_matrix(matrix, bits, balances=True), inputs.sample @ matrix.T

    def error(rounded: Rounded) -> Tensor:
        change = rounded.as_seen(inputs.sample) @ rounded.matrix().T - exact
        return (change.norm(dim=1) / exact.norm(dim=1).clamp(min=_SMALLEST_SCALE)).square().mean()

    if error(fast) <= error(plain):
        return fast
    return _compensated(matrix, bits, inputs, plain.input_scales)


def _compensated(matrix: Tensor, bits: int, inputs: Inputs, input_scales: Tensor | None) -> Rounded:
    products = inputs.products
    if input_scales is not None:
        matrix, products = matrix / input_scales, products * input_scales * input_scales[:, None]
    scales = torch.cat([_scales(rows, bits) for rows in _chunks(matrix)])
    return Rounded(_gptq(matrix, scales, bits, products), scales, input_scales)


def _gptq(matrix: Tensor, scales: Tensor, bits: int, products: Tensor) -> Tensor:
    """Rounds a column at a time, loudest input first. Later columns make up for each error."""
    count, order = matrix.shape[1], products.diagonal().argsort(descending=True)
    damped = products[order][:, order].double()
    # Without this, few or similar inputs would be fitted at the cost of all others.
    damped.diagonal().mul_(1.05).add_(0.02 * damped.diagonal().median().clamp(min=1e-20))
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


def _scales(rows: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return (rows.abs().amax(1, True) / 127).clamp(min=_SMALLEST_SCALE)
    groups = rows.unflatten(1, (-1, GROUP_SIZE))
    widest = torch.maximum(groups.amax(2) / 7, groups.amin(2) / -8).clamp(min=_SMALLEST_SCALE)
    groups = groups / widest[..., None]
    best, most = torch.ones_like(widest), torch.zeros_like(widest)
    for share in _SHARES:
        # For given levels, least squares gives the scale and how much of the group it explains.
        levels = _levels(groups, share, bits)
        overlap = (levels * groups).sum(2)
        fitted = overlap / levels.square_().sum(2).clamp(min=1)
        best = torch.where(fitted * overlap > most, fitted, best)
        most = torch.maximum(most, fitted * overlap)
    return (best * widest).bfloat16().float()  # XNNPACK keeps these scales in bfloat16.


def _levels(weights: Tensor, scales: Tensor | float, bits: int) -> Tensor:
    return (weights / scales).round_().clamp_(*((-127, 127) if bits == 8 else (-8, 7)))


def _column_sizes(matrix: Tensor) -> Tensor:
    """The root mean square of each column, when every row counts alike. The median is 1."""
    total = torch.zeros(matrix.shape[1])
    for rows in _chunks(matrix):
        total += (rows / rows.norm(dim=1, keepdim=True).clamp(min=_SMALLEST_SCALE)).square_().sum(0)
    return _relative(total.sqrt()).clamp(min=1 / 64)


def _relative(sizes: Tensor) -> Tensor:
    used = sizes[sizes > 0]
    return sizes / used.median() if len(used) else torch.ones_like(sizes)


def _chunks(matrix: Tensor) -> tuple[Tensor, ...]:
    return matrix.split(max(_CHUNK // matrix.shape[1], 1))
