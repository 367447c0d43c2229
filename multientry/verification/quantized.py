"""How eager computes when the file is quantised."""

import io
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from multientry.lowering.capture.model.attributes import Attributes
from multientry.lowering.capture.model.encoders import zeros_in_padded_rows
from multientry.lowering.ir.quantized import rounded_rows
from multientry.lowering.passes.quantize.rounding import Rounded
from multientry.lowering.passes.quantize.watching import watching
from multientry.lowering.passes.quantize.weights import Rounder, Weight, as_matrix
from multientry.lowering.upstream.serialization import ExtendedHeader
from multientry.state.errors import Error
from multientry.state.manifest import Manifest
from multientry.state.reports import INPUT_SCALES, OFFSETS, SCALES, Constant, Quantization
from multientry.state.signature import dtype_named

# A stored weight that is further than this from the model's, relatively, came from other weights.
# Calibration can move the weights of quiet inputs a long way.
_FURTHEST = {8: 0.1, 4: 1.0}


class Quantized:
    """A context in which layers round their inputs as the file's do.

    The model must hold the tensors in `rounded` in place of the weights of the same names.
    `source` is the file's path or its bytes, for the weights that cannot be rounded again.
    """

    def __init__(
        self, attributes: Attributes, state: Collection[str], manifest: Manifest, source: Any = None
    ) -> None:
        self._model, tensors = attributes.model, attributes.tensors
        made: dict[int, Weight] = {}
        rounder = Rounder(tensors)
        for name, scheme in _schemes(manifest).items():
            if name in tensors and name not in state and id(tensors[name]) not in made:
                tensor = tensors[name]
                stored = _calibrated(name, tensor, scheme, manifest, source)
                made[id(tensor)] = stored or rounder(tensor, scheme)
        plain = {key: weight.dequantized() for key, weight in made.items()}
        self.weights = {name: made[id(t)] for name, t in tensors.items() if id(t) in made}
        self.rounded = {name: plain[id(tensors[name])] for name in self.weights}
        self._stacks: list[ExitStack] = []

    def __enter__(self) -> None:
        self._stacks.append(stack := ExitStack())
        rounding = {n: t for n, t in self.rounded.items() if self.weights[n].rounded.rounds_inputs}
        if rounding:
            stack.enter_context(zeros_in_padded_rows(self._model))
            stack.enter_context(watching(rounding, self.as_seen))

    def __exit__(self, *_: object) -> None:
        self._stacks.pop().close()

    def as_seen(self, name: str, x: Tensor, is_convolution: bool) -> Tensor:
        rounded = self.weights[name].rounded
        if is_convolution and rounded.rounds_inputs:
            return rounded_rows(x, x.dim() - 1)
        return rounded.as_seen(x) if x.shape[-1] == rounded.integers.shape[1] else x


def _schemes(manifest: Manifest) -> dict[str, Quantization]:
    constants = manifest.constants
    found = {name: c.quantization for c in constants if c.quantization for name in c.names}
    if manifest.version == 1:  # It has only linear layers, which all round their inputs.
        scaled = {name for constant in constants for name in constant.names}
        found = {
            name: Quantization(8 if c.dtype == "int8" else 4, (1,), True, "calibrated")
            for c in constants
            for name in c.names
            if name + SCALES in scaled
        }
    return {name: scheme for name, scheme in found.items() if scheme.origin != "given"}


def _calibrated(
    name: str, tensor: Tensor, scheme: Quantization, manifest: Manifest, source: Any
) -> Weight | None:
    """None if the model's own weight is to be rounded again, which shows up a stale file."""
    if scheme.origin != "calibrated":
        return None
    if source is None:
        raise Error(f"{name} cannot be rounded as the file has it.", "Pass the file too.")
    rounded = _stored(name, scheme, manifest, source)
    matrix, own = rounded.matrix(), as_matrix(tensor, scheme)
    if matrix.shape != own.shape or (matrix - own).norm() > _FURTHEST[scheme.bits] * own.norm():
        return None
    return Weight(tensor, scheme, rounded)


def _stored(name: str, scheme: Quantization, manifest: Manifest, source: Any) -> Rounded:
    def read(wanted: str, fits: Callable[[Constant], bool] = lambda _: True) -> Any:
        constant = next((c for c in manifest.constants if wanted in c.names and fits(c)), None)
        if constant is None:
            return None
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            file.seek(8)
            header = ExtendedHeader.from_bytes(file.read(ExtendedHeader.EXPECTED_LENGTH))
            file.seek(header.segment_base_offset + constant.offset)
            data = bytearray(file.read(constant.nbytes))
        return torch.frombuffer(data, dtype=dtype_named(constant.dtype)).view(constant.shape)

    integers = read(name, lambda constant: constant.dtype in ("int8", "uint8"))
    if integers.dtype == torch.uint8:
        integers = torch.stack([integers & 15, integers >> 4], -1).flatten(1).to(torch.int8) - 8
    scales = read(name + SCALES).float().view(len(integers), -1)
    inputs = read(name + INPUT_SCALES), scheme.rounds_inputs, scheme.rotates_inputs
    offsets = read(name + OFFSETS)
    return Rounded(integers, scales, *inputs, None if offsets is None else offsets.flatten())
