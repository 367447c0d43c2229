"""Weights that arrive as torchao's tensors, which `quantize_` puts in a model."""

from collections.abc import Mapping

import torch
from torch import Tensor

from multientry.lowering.passes.quantize.rounding import Rounded
from multientry.lowering.passes.quantize.weights import Weight
from multientry.state.errors import Error
from multientry.state.reports import Quantization

REMEDY = (
    "Quantise weights symmetrically, to 8 bits with a scale for each output, or to 4 bits in "
    "groups of a multiple of 32 with inputs rounded to 8 bits as they run. Or export the float "
    'model with quantize="int8" or "int4".'
)


def unpacked_weights(tensors: Mapping[str, Tensor]) -> dict[str, Weight]:
    """A weight for each of torchao's tensors. Its `tensor` is a plain one with the same values."""
    # torchao takes seconds to import, and most exports do not need it.
    found = {n: t for n, t in tensors.items() if type(t).__module__.startswith("torchao.")}
    weights: dict[int, Weight] = {}
    for name, tensor in found.items():
        weights[id(tensor)] = weights.get(id(tensor)) or _unpacked(name, tensor)
    return {name: weights[id(tensor)] for name, tensor in found.items()}


def _unpacked(name: str, tensor: Tensor) -> Weight:
    kind, parts = type(tensor).__name__, vars(tensor)

    def lacking(scheme: str) -> Error:
        return Error(f"{name} is {scheme}, and XNNPACK has no kernel for that.", REMEDY)

    if kind not in ("IntxUnpackedToInt8Tensor", "Int8Tensor"):
        raise lacking(f"torchao's {kind}")
    if parts.get("act_quant_scale") is not None or parts.get("act_pre_scale") is not None:
        raise lacking(f"an {kind} with fixed scales for its inputs")
    integers, block = parts["qdata"], list(parts["block_size"])
    blocks = [size // step for size, step in zip(integers.shape, block, strict=True)]
    if integers.dim() < 2:
        raise lacking(f"an {kind} with one dimension")
    scales = parts["scale"].float().reshape(blocks)
    for dim, step in enumerate(block[:-1]):
        scales = scales.repeat_interleave(step, dim)
    scales = scales.flatten(0, -2).contiguous()
    if parts.get("zero_point") is not None and parts["zero_point"].any():
        raise lacking(f"an asymmetric {kind}")
    rounds = any(parts.get(key) for key in ("activation_quantization", "act_quant_kwargs"))
    rounded = Rounded(integers.flatten(0, -2).contiguous(), scales, None, rounds)
    bits = 4 if rounds and -8 <= integers.min() <= integers.max() <= 7 else 8
    plain = torch.nn.Parameter(rounded.matrix().view(tensor.shape).to(tensor.dtype), False)
    return Weight(plain, Quantization(bits, (tensor.dim() - 1,), rounds, "given"), rounded)
