"""A tensor of the model, and the matrix that stands for it when it is quantised."""

import math

from attrs import evolve, frozen
from torch import Tensor

from multientry.lowering.passes.quantize.rounding import (
    Inputs,
    Rounded,
    round_calibrated,
    round_matrix,
)
from multientry.state.reports import Quantization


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


def quantize_weight(tensor: Tensor, scheme: Quantization, inputs: Inputs | None = None) -> Weight:
    matrix = as_matrix(tensor.detach().float(), scheme)
    is_convolution = len(scheme.input_dims) > 1
    if inputs is not None:
        rounded = round_calibrated(matrix, scheme.bits, inputs)
    else:
        rounded = round_matrix(matrix, scheme.bits, balances=not is_convolution)
    if is_convolution:  # XNNPACK has no kernel for float inputs and a quantised filter.
        rounded = evolve(rounded, rounds_inputs=True)
    origin = "rounded" if inputs is None else "calibrated"
    scheme = evolve(scheme, rounds_inputs=rounded.rounds_inputs, origin=origin)  # type: ignore[arg-type]
    return Weight(tensor, scheme, rounded)


def as_matrix(tensor: Tensor, scheme: Quantization) -> Tensor:
    inputs = math.prod(tensor.shape[dim] for dim in scheme.input_dims)
    return tensor.permute(_order(tensor, scheme)).reshape(-1, inputs).contiguous()


def _order(tensor: Tensor, scheme: Quantization) -> list[int]:
    outputs = [dim for dim in range(tensor.dim()) if dim not in scheme.input_dims]
    return [*outputs, *scheme.input_dims]
