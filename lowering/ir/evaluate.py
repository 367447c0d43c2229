"""Running nodes in PyTorch."""

from collections.abc import Mapping
from typing import Any

import torch
from attrs import frozen

from multientry.lowering.ir.graph import Node, Op, Value, map_values, operands
from multientry.lowering.upstream.kernels import is_custom
from multientry.lowering.upstream.operators import schema_of

aten = torch.ops.aten


def can_evaluate(node: Node) -> bool:
    own = isinstance(node.op, Op)
    return node.op in (Op.VIEW, Op.TAKE, Op.MATMUL) if own else not is_custom(node.op)


def evaluate(node: Node, args: tuple[Any, ...]) -> list[torch.Tensor]:
    """The node's results, for its arguments with tensors in place of values."""
    if node.op is Op.VIEW:
        return [args[0].reshape(args[1])]
    if node.op is Op.TAKE:
        tensor, sizes, strides, offset = args
        return [tensor.as_strided(sizes, strides, tensor.storage_offset() + offset).contiguous()]
    if node.op is Op.MATMUL:
        left, right, transposed, bias = args
        if transposed and right.dim() == 2:
            return [torch.nn.functional.linear(left, right, bias)]
        product = left @ (right.mT if transposed else right)
        return [product if bias is None else product + bias]
    op = aten.index_put.default if node.op is aten.index_put_.default else node.op
    schema = schema_of(op).arguments
    given = list(zip(schema, args, strict=False))
    keywords = {argument.name: arg for argument, arg in given if argument.kwarg_only}
    if any(argument.name == "layout" for argument in schema):
        keywords["dtype"] = node.result.dtype
    results = op(*(arg for argument, arg in given if not argument.kwarg_only), **keywords)
    return [r.contiguous() for r in (results if isinstance(results, tuple | list) else [results])]


@frozen(eq=False)
class Cone:
    """The nodes, in order, that compute `result` from the constants `leaves`."""

    result: Value
    nodes: list[Node]
    leaves: set[Value]

    def run(self) -> torch.Tensor:
        data: dict[Value, Any] = {leaf: leaf.data for leaf in self.leaves}
        for node in self.nodes:
            results = evaluate(node, map_values(data.__getitem__, node.args))
            data.update(zip(node.results, results, strict=True))
        return data[self.result]


def constant_cone(producers: Mapping[Any, Node], value: Value) -> Cone | None:
    """How a value follows from constants alone, if it does."""
    nodes, leaves, pending = set(), set(), [value]
    while pending:
        item = pending.pop()
        node = producers.get(item)
        if node is None and isinstance(item, Value) and item.data is not None:
            leaves.add(item)
        elif node is None or not can_evaluate(node):
            return None
        elif node not in nodes:
            nodes.add(node)
            pending.extend(operands(node.args))
    return Cone(
        value, [node for node in producers.values() if node in nodes] if nodes else [], leaves
    )
