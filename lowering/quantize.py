"""Quantising the weights of linear layers, once for all methods. State is never among them.

"int8" keeps activations in floating point, with a scale for each output. "int4" has a scale for
each group of inputs, and rounds each row of activations to 8 bits, as XNNPACK's kernel needs.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from attrs import evolve, frozen
from torch import nn

from multientry.lowering.attributes import Attributes
from multientry.lowering.capture.program import Capture
from multientry.lowering.graph import Function, Node, Op, Value, pruned
from multientry.lowering.writer import Writer, constant, rewrite
from multientry.state.errors import Error

aten = torch.ops.aten
GROUP_SIZE = 32


@frozen(eq=False)
class Quantized:
    """`integers` has an element for each weight, and `stored` is the form that XNNPACK reads."""

    bits: int
    integers: Value
    stored: Value
    scales: Value


def quantized_weights(
    attributes: Attributes, state: Collection[str], scheme: str
) -> dict[str, Any]:
    """The torchao tensor that stands for each weight, by name, which is the model in eager."""
    taken = {attributes.tensors[name].untyped_storage().data_ptr() for name in state}
    layers = (module for module in attributes.model.modules() if isinstance(module, nn.Linear))
    weights = {
        id(weight): weight
        for weight in (layer.weight for layer in layers)
        if weight.dtype == torch.float32
        and weight.is_contiguous()
        and weight.untyped_storage().nbytes() > 0
        and weight.untyped_storage().data_ptr() not in taken
        and (scheme == "int8" or weight.shape[1] % GROUP_SIZE == 0)
    }
    made = {key: _quantized(weight.detach(), scheme) for key, weight in weights.items()}
    return {name: made[id(t)] for name, t in attributes.tensors.items() if id(t) in made}


def quantized_sources(
    attributes: Attributes, captured: Capture, scheme: str | None
) -> dict[Value, Quantized]:
    if scheme is None:
        return {}
    state = [name for source in captured.state for name in source.names]
    found: dict[Value, Quantized] = {}
    for name, tensor in quantized_weights(attributes, state, scheme).items():
        source = captured.sources.named(name).source
        if source.shape != tensor.shape or any(
            captured.sources.tensors[n].shape != tensor.shape for n in source.names
        ):
            raise Error(
                f"{name} shares memory with another tensor, so it cannot be quantised. Clone it."
            )
        if source not in found:
            found[source] = _stored(tensor, source.names, scheme)
    if not found:
        raise Error(
            f'quantize="{scheme}" found nothing to quantise. It takes the float32 weights of '
            f"nn.Linear layers that are not state, with a multiple of {GROUP_SIZE} inputs for int4."
        )
    return found


def quantize(function: Function, quantized: dict[Value, Quantized]) -> Function:
    def rule(writer: Writer, node: Node) -> Sequence[Value] | None:
        if node.op is Op.MATMUL and node.args[1] in quantized and node.args[2]:
            return [_linear(writer, node, quantized[node.args[1]])]
        table = writer.unviewed(node.args[0]) if node.op is aten.index_select.default else None
        if table in quantized and node.args[0].shape == (1, *table.shape) and node.args[1] == 1:
            return [writer.view(_rows(writer, quantized[table], node.args[2]), node.result.shape)]
        return None

    if not quantized:
        return function
    function = rewrite(function, rule)
    # Any other use of a weight sees its rounded values too.
    needed = evolve(function, body=pruned(function.body))
    rounded = {s: _dequantized(quantized[s]) for s in needed.body.captures() if s in quantized}
    return rewrite(needed, lambda *_: None, rounded)


def _quantized(weight: torch.Tensor, scheme: str) -> Any:
    # torchao takes seconds to import, and most exports do not need it.
    from torchao.quantization import IntxUnpackedToInt8Tensor as Tensor

    if scheme == "int8":
        return Tensor.from_hp(weight, (1, weight.shape[1]), torch.int8)
    # XNNPACK keeps these scales in bfloat16, so the weights are rounded against such scales.
    first = Tensor.from_hp(weight, (1, GROUP_SIZE), torch.int4)
    return Tensor.from_hp(
        weight,
        (1, GROUP_SIZE),
        torch.int4,
        activation_quantization="int8_asym_per_token",
        intx_choose_qparams_algorithm=None,
        custom_scale=first.scale.bfloat16().float(),
        custom_zero_point=first.zero_point,
    )


def _stored(tensor: Any, names: tuple[str, ...], scheme: str) -> Quantized:
    integers = constant(tensor.qdata.contiguous(), names)
    scales = tensor.scale.reshape(len(tensor.qdata), -1).contiguous()
    scale_names = tuple(f"{name} scales" for name in names)
    if scheme == "int8":
        return Quantized(8, integers, integers, constant(scales, scale_names))
    nibbles = (tensor.qdata + 8).to(torch.uint8)
    packed = constant((nibbles[:, 1::2] << 4 | nibbles[:, ::2]).contiguous(), names)
    return Quantized(4, integers, packed, constant(scales.bfloat16(), scale_names))


def _linear(writer: Writer, node: Node, weight: Quantized) -> Value:
    x, _, _, bias = node.args
    # State cannot be packed, and XNNPACK's 8-bit kernel would multiply a bias by the scales.
    packed = bias if bias is not None and bias.data is not None and weight.bits == 4 else None
    args = (x, weight.stored, weight.scales, packed, weight.bits)
    result = writer.call(Op.QUANTIZED_LINEAR, *args, dtype=x.dtype, shape=node.result.shape)
    return result if bias is packed else writer.pointwise(aten.add.Tensor, result, bias)


def _rows(writer: Writer, weight: Quantized, index: Value) -> Value:
    """Rows of a weight that is also an embedding."""
    (count,), groups = index.shape, weight.scales.shape[1]

    def pick(table: Value) -> Value:
        shape = (count, table.shape[1])
        rows = writer.call(
            aten.index_select.default, table, 0, index, dtype=table.dtype, shape=shape
        )
        return writer.view(writer.cast(rows, torch.float32), (count, groups, shape[1] // groups))

    return writer.pointwise(aten.mul.Tensor, pick(weight.integers), pick(weight.scales))


def _dequantized(weight: Quantized) -> Value:
    integers, scales = weight.integers.data, weight.scales.data
    assert integers is not None and scales is not None
    rounded = integers.view(*scales.shape, -1) * scales.float()[..., None]
    return constant(rounded.view(integers.shape), weight.integers.names)
