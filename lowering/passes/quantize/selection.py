"""Choosing which weights to quantise and how, from the way that the methods use them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor, nn

from multientry.lowering.ir import tuning
from multientry.lowering.ir.evaluate import constant_cone
from multientry.lowering.ir.graph import Function, Node, Op, Value, walk
from multientry.lowering.passes.quantize.convolutions import windows_of
from multientry.lowering.passes.quantize.rounding import GROUP_SIZE
from multientry.state.reports import Quantization

aten = torch.ops.aten
# With fewer weights to a scale, a filter or a table saves little and loses much.
_FEWEST_INPUTS = 16
# A layer with fewer outputs, such as the router of a mixture of experts, is not worth 4 bits.
_FEWEST_OUTPUTS = 32
# Among large 4-bit layers, the smallest keep 8 bits, up to this share of the weights. The file is
# then no larger than with a scale for each group.
_WIDE_SHARE = 1 / 8
_FOLLOWED = (Op.VIEW, Op.TAKE, aten._to_copy.default, aten.mul.Tensor)


@frozen(eq=False)
class Selection:
    """How to quantise each chosen source, and why each other one is left as it is.

    `linear` holds the chosen sources that are just the weight of a linear layer, read whole.
    """

    schemes: dict[Value, Quantization]
    reasons: dict[Value, str]
    linear: set[Value]


def select(
    functions: Iterable[Function],
    model: nn.Module,
    sources: Mapping[Value, list[Tensor]],
    bits: int,
) -> Selection:
    """`sources` gives the model's tensors that lie in each source that is not state."""
    weights = {source: tensors[0] for source, tensors in sources.items()}
    layers = list(model.modules())
    tables = {id(m.weight) for m in layers if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    recurrent = {id(p) for m in layers if isinstance(m, nn.RNNBase) for p in m.parameters()}
    uses: dict[Value, tuple[int, ...] | str] = {}
    altered: set[Value] = set()
    readers: dict[Value, dict[Value, None]] = defaultdict(dict)
    for function in functions:
        for source, x, is_whole, use in _uses(function, weights):
            readers[x][source] = None
            if not is_whole:
                altered.add(source)
            if not isinstance(uses.get(source), tuple):
                uses[source] = use
    selection = Selection({}, {}, set())
    for source, tensor in weights.items():
        if not tensor.is_floating_point() or tensor.dim() < 2 or tensor.numel() == 0:
            continue
        use = uses.get(source, "no product, convolution or embedding reads it as it is")
        if id(tensor) in tables:
            use = (
                (1,)
                if tensor.shape[1] >= _FEWEST_INPUTS or source in uses
                else "its rows are short"
            )
        reason = _obstacle(source, sources[source])
        if reason or isinstance(use, str):
            selection.reasons[source] = reason or str(use)
            continue
        inputs = math.prod(tensor.shape[dim] for dim in use)
        # A table loses the most at 4 bits, and a recurrent layer's errors add up over time.
        is_robust = len(use) == 1 and id(tensor) not in tables | recurrent
        fits = inputs % GROUP_SIZE == 0 and tensor.numel() // inputs >= _FEWEST_OUTPUTS
        is_large = tensor.numel() >= max(
            tuning.LARGE_LAYER_WEIGHTS, inputs * tuning.LARGE_LAYER_OUTPUTS
        )
        is_product = len(use) == 1 and uses.get(source) == use and id(tensor) not in recurrent
        rotates = is_product and fits and is_large
        own_bits = bits if is_robust and fits else 8
        selection.schemes[source] = Quantization(own_bits, use, rotates_inputs=rotates)
        is_matrix = tensor.dim() == 2 and source not in altered
        if is_matrix and (is_robust or rotates):
            selection.linear.add(source)
    _widen_smallest(selection.schemes)
    _note_same_inputs(selection.schemes, readers.values(), weights)
    return selection


def _widen_smallest(schemes: dict[Value, Quantization]) -> None:
    """A small layer, such as the keys of grouped heads, loses as much as a large one."""
    narrow = [s for s, scheme in schemes.items() if scheme.rotates_inputs and scheme.bits == 4]
    room = _WIDE_SHARE * sum(source.numel for source in narrow)
    for size, count in sorted(Counter(source.numel for source in narrow).items()):
        if (room := room - size * count) < 0:
            return
        schemes.update({s: evolve(schemes[s], bits=8) for s in narrow if s.numel == size})


def _note_same_inputs(
    schemes: dict[Value, Quantization],
    readers: Iterable[Iterable[Value]],
    weights: Mapping[Value, Tensor],
) -> None:
    for sources in readers:
        alike = defaultdict(list)
        for source in sources:
            if (scheme := schemes.get(source)) and scheme.rotates_inputs and not scheme.same_input:
                (dim,) = scheme.input_dims
                alike[dim, weights[source].shape[dim]].append(source)
        for group in alike.values():
            names = tuple(source.names[0] for source in group) if len(group) > 1 else ()
            schemes.update({source: evolve(schemes[source], same_input=names) for source in group})


def _obstacle(source: Value, tensors: list[Tensor]) -> str:
    first = tensors[0]
    if not any(isinstance(tensor, nn.Parameter) for tensor in tensors):
        return "it is not an nn.Parameter"
    if first.dtype == torch.float64:
        return "XNNPACK does not compute in float64"
    if first.numel() != source.numel or any(
        (tensor.shape, tensor.stride()) != (first.shape, first.stride()) for tensor in tensors
    ):
        return "it shares memory with a tensor of another shape"
    return "" if all(map(math.isfinite, first.aminmax())) else "it holds infinity or NaN"


def _uses(function: Function, weights: Mapping[Value, Tensor]) -> Iterator[Any]:
    """Each layer's source and input, whether it is whole, and its dimensions or a reason."""
    producers = {result: node for node in walk(function.body) for result in node.results}
    for node in walk(function.body):
        if node.op not in (Op.MATMUL, aten.convolution.default) or not node.args[1].is_static:
            continue
        operand = node.args[1]
        source, start = _origin(producers, operand, 0)
        if source not in weights:
            continue
        tensor, plain = weights[source], operand
        while (step := producers.get(plain)) and step.op in (Op.VIEW, aten._to_copy.default):
            plain = step.args[0]
        x, is_whole = _origin_of_view(producers, node.args[0]), plain is source
        is_by_row = node.args[2] if node.op is Op.MATMUL else not node.args[6]
        if not is_by_row and getattr(producers.get(plain), "op", None) is aten.mul.Tensor:
            yield source, x, False, "its layer scales each input's weights, as weight_norm does"
        elif node.op is not Op.MATMUL:
            yield source, x, is_whole, _filter_dims(node, tensor)
        elif math.prod(operand.shape[:-2]) == 1:
            _, second = _origin(producers, operand, 1 if node.args[2] else operand.shape[-1])
            # A tensor that is scattered in memory has a dense copy for its source.
            strides = (tensor.contiguous() if source.shape == tensor.shape else tensor).stride()
            dims = [d for d, step in enumerate(strides) if step == second - start]
            dims = [dim for dim in dims if tensor.shape[dim] > 1]
            use = (dims[0],) if dims else "a product reads it in an irregular order"
            yield source, x, operand.numel == source.numel, use


def _origin_of_view(producers: Mapping[Any, Node], value: Value) -> Value:
    node = producers.get(value)
    return node.args[0] if node is not None and node.op is Op.VIEW else value


def _filter_dims(node: Node, tensor: Tensor) -> tuple[int, ...] | str:
    x, weight, *_, transposed, extra, groups = node.args
    if weight.shape != tensor.shape:
        return "a convolution reads it in another shape"
    if groups == x.shape[1] > 1:
        return "XNNPACK has no fast kernel for a depthwise convolution with quantised weights"
    if transposed and any(extra):
        return "XNNPACK takes no transposed convolution with output padding"
    if transposed and not all(window.is_sliced for window in windows_of(node)):
        return "its transposed convolution has very long windows, or both strides and dilation"
    if x.shape[1] // groups * math.prod(weight.shape[2:]) < 2 * _FEWEST_INPUTS:
        return "each output has few weights"
    return (0 if transposed else 1, *range(2, tensor.dim()))


def _origin(producers: Mapping[Any, Node], value: Value, element: int) -> tuple[Value, int]:
    """The value that an operand is a view, a cast or a multiple of, and an element's place in it.

    A multiple is what `weight_norm` makes.
    """
    while (node := producers.get(value)) and node.op in _FOLLOWED:
        if node.op is aten.mul.Tensor and not _scales_rows(producers, node):
            break
        if node.op is Op.TAKE:
            _, sizes, strides, place = node.args
            if not all(isinstance(number, int) for number in (*sizes, *strides, place)):
                break
            for size, stride in zip(sizes[::-1], strides[::-1], strict=True):
                element, place = element // size, place + element % size * stride
            element = place
        value = node.args[0]
    return value, element


def _scales_rows(producers: Mapping[Any, Node], product: Node) -> bool:
    x, factor = product.args
    is_by_row = factor.shape == (*x.shape[:1], *[1] * (len(x.shape) - 1))
    return is_by_row and constant_cone(producers, factor) is not None
