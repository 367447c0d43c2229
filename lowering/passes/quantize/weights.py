"""A tensor of the model, and the matrix that stands for it when it is quantised."""

import math
from collections.abc import Mapping

import torch
from attrs import evolve, frozen
from torch import Tensor

from multientry.lowering.passes.quantize.rounding import (
    Inputs,
    Rounded,
    column_sizes,
    common_offsets,
    needs_groups,
    round_calibrated,
    round_matrix,
)
from multientry.state.reports import Quantization

# Scaling up a column for one layer's sake may leave another's this many times the usual size.
_MOST_GROWTH = 3


@frozen(eq=False)
class Weight:
    """`tensor` is the model's own, and `rounded` has a row for each of its outputs."""

    tensor: Tensor
    scheme: Quantization
    rounded: Rounded

    def unfolded(self, matrix: Tensor) -> Tensor:
        """A matrix like `rounded`'s, in the shape of the tensor."""
        order = _order(self.tensor, self.scheme)
        whole = matrix.expand(self.rounded.integers.shape)
        moved = whole.reshape([self.tensor.shape[dim] for dim in order])
        return moved.permute([order.index(dim) for dim in range(len(order))])

    def dequantized(self) -> Tensor:
        """The tensor with its rounded values."""
        return self.tensor.detach().clone().copy_(self.unfolded(self.rounded.matrix()))


class Rounder:
    """Quantises the weights of one model, whose `tensors` it has by name."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._shared_sizes: dict[tuple[str, ...], Tensor] = {}

    def __call__(
        self, tensor: Tensor, scheme: Quantization, inputs: Inputs | None = None
    ) -> Weight:
        rounded = self._rounded(as_matrix(tensor, scheme), scheme, inputs)
        scheme = evolve(
            scheme,
            rounds_inputs=rounded.rounds_inputs,
            rotates_inputs=rounded.rotates_inputs,
            origin="rounded" if inputs is None else "calibrated",
        )
        return Weight(tensor, scheme, rounded)

    def _rounded(self, matrix: Tensor, scheme: Quantization, inputs: Inputs | None) -> Rounded:
        if len(scheme.input_dims) > 1:
            # XNNPACK has no kernel for float inputs and a quantised filter.
            return evolve(round_matrix(matrix, scheme, None), rounds_inputs=True)
        offsets = common_offsets(matrix) if scheme.rotates_inputs else None
        rest = matrix if offsets is None else matrix - offsets
        sizes = self._sizes(rest, scheme)
        if scheme.bits == 4 and scheme.rotates_inputs and needs_groups(rest, sizes):
            return self._rounded(matrix, evolve(scheme, rotates_inputs=False), inputs)
        if inputs is None:
            return evolve(round_matrix(rest, scheme, sizes), offsets=offsets)
        return evolve(round_calibrated(rest, scheme, sizes, inputs), offsets=offsets)

    def _sizes(self, matrix: Tensor, scheme: Quantization) -> Tensor:
        """Layers that read one input scale it alike, so that it is scaled and rotated once."""
        names = scheme.same_input
        if not names or not self._tensors.keys() >= {*names}:
            return column_sizes(matrix)
        if names not in self._shared_sizes:
            each = [column_sizes(as_matrix(self._tensors[name], scheme)) for name in names]
            least, most = torch.stack(each).aminmax(dim=0)
            self._shared_sizes[names] = least.maximum(most / _MOST_GROWTH)
        return self._shared_sizes[names]


def as_matrix(tensor: Tensor, scheme: Quantization) -> Tensor:
    inputs = math.prod(tensor.shape[dim] for dim in scheme.input_dims)
    moved = tensor.detach().float().permute(_order(tensor, scheme))
    return moved.reshape(-1, inputs).contiguous()


def _order(tensor: Tensor, scheme: Quantization) -> list[int]:
    outputs = [dim for dim in range(tensor.dim()) if dim not in scheme.input_dims]
    return [*outputs, *scheme.input_dims]
