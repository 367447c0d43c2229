"""Quantising the weights of linear layers, once for all methods. State is never among them.

8-bit weights have a scale for each output, and 4-bit weights one for each group of inputs. Each
row of a layer's input is rounded to 8 bits as it runs, so that the kernels multiply integers.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from attrs import evolve, frozen
from torch import nn

from multientry.lowering.ir.graph import Function, Node, Op, Value, pruned
from multientry.lowering.ir.writer import Writer, constant, rewrite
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
    model: nn.Module, tensors: Mapping[str, torch.Tensor], state: Collection[str], scheme: str
) -> dict[str, Any]:
    """The torchao tensor that stands for each weight, by name, which is the model in eager."""
    taken = {tensors[name].untyped_storage().data_ptr() for name in state}
    layers = (module for module in model.modules() if isinstance(module, nn.Linear))
    weights = {
        id(weight): weight
        for weight in (layer.weight for layer in layers)
        if weight.dtype == torch.float32
        and weight.is_contiguous()
        and weight.untyped_storage().nbytes() > 0
        and weight.untyped_storage().data_ptr() not in taken
    }
    # A table that is also an embedding loses the most at 4 bits, and would be stored twice.
    tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}

    def bits(weight: torch.Tensor) -> int:
        is_grouped = weight.shape[1] % GROUP_SIZE == 0 and id(weight) not in tables
        return 4 if scheme == "int4" and is_grouped else 8

    made = {key: _quantized(weight.detach(), bits(weight)) for key, weight in weights.items()}
    return {name: made[id(t)] for name, t in tensors.items() if id(t) in made}


def quantized_sources(
    model: nn.Module,
    tensors: Mapping[str, torch.Tensor],
    sources: Mapping[str, Value],
    state: Collection[str],
    scheme: str | None,
) -> dict[Value, Quantized]:
    if scheme is None:
        return {}
    found: dict[Value, Quantized] = {}
    for name, tensor in quantized_weights(model, tensors, state, scheme).items():
        source = sources[name]
        if source.shape != tensor.shape or any(
            tensors[n].shape != tensor.shape for n in source.names
        ):
            raise Error(
                f"{name} shares memory with another tensor, so it cannot be quantised.", "Clone it."
            )
        if source not in found:
            found[source] = _stored(tensor, source.names)
    if not found:
        raise Error(
            f'quantize="{scheme}" found nothing to quantise.',
            "It takes the float32 weights of nn.Linear layers that are not state.",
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


def _quantized(weight: torch.Tensor, bits: int) -> Any:
    # torchao takes seconds to import, and most exports do not need it.
    from torchao.quantization import IntxUnpackedToInt8Tensor

    convert = functools.partial(
        IntxUnpackedToInt8Tensor.from_hp, weight, activation_quantization="int8_asym_per_token"
    )
    if bits == 8:
        return convert((1, weight.shape[1]), torch.int8)
    low, high = weight.unflatten(1, (-1, GROUP_SIZE)).aminmax(dim=-1)
    # XNNPACK keeps these scales in bfloat16, and needs them positive.
    scales = torch.maximum(high / 7, low / -8).clamp(min=1e-30).bfloat16().float()
    return convert(
        (1, GROUP_SIZE),
        torch.int4,  # type: ignore[attr-defined]
        intx_choose_qparams_algorithm=None,
        custom_scale=scales,
        custom_zero_point=torch.zeros_like(scales, dtype=torch.int8),
    )


def _stored(tensor: Any, names: tuple[str, ...]) -> Quantized:
    integers = constant(tensor.qdata.contiguous(), names)
    scales = tensor.scale.reshape(len(tensor.qdata), -1).contiguous()
    scale_names = tuple(f"{name} scales" for name in names)
    if tensor.target_dtype == torch.int8:
        return Quantized(8, integers, integers, constant(scales, scale_names))
    nibbles = (tensor.qdata + 8).to(torch.uint8)
    packed = constant((nibbles[:, 1::2] << 4 | nibbles[:, ::2]).contiguous(), names)
    return Quantized(4, integers, packed, constant(scales.bfloat16(), scale_names))


def _linear(writer: Writer, node: Node, weight: Quantized) -> Value:
    x, _, _, bias = node.args
    # A bias that is state cannot be packed with the weights.
    packed = bias if bias is not None and bias.data is not None else None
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
