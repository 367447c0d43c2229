"""An XNNPACK graph under construction."""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any

import torch
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as xnn
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import (
    serialize_xnnpack_binary,
)

from multientry.lowering.ir.constants import digest
from multientry.lowering.ir.graph import Value
from multientry.lowering.ir.sizes import Ranges, Shape

NO_VALUE = 2**32 - 1
FLOAT = xnn.XNNDatatype.xnn_datatype_fp32
LARGEST_RANK = 6
_IS_INPUT, _IS_OUTPUT = 1, 2


class Unsupported(Exception):
    """XNNPACK cannot run a node."""


def need(condition: object) -> None:
    if not condition:
        raise Unsupported


class Subgraph:
    """Gives each tensor a number. `read_once` are the values that only one node needs.

    A value may be held with its channels last, as convolutions want it, until it is needed plain.
    """

    def __init__(self, ranges: Ranges, read_once: Collection[Value] = ()) -> None:
        self.ranges, self.read_once = ranges, read_once
        self.inputs: list[Value] = []
        self.plain: dict[Value, int] = {}
        self.channels_last: dict[Value, int] = {}
        self.makers: dict[int, xnn.XNode] = {}
        self.made_for: dict[int, Value] = {}
        self._shapes: list[Shape] = []
        self._tensors: list[xnn.XNNTensorValue] = []
        self._quantization: dict[int, Any] = {}
        self._weights: list[tuple[Value, tuple[Any, ...]]] = []

    def tensor(self, shape: Shape, datatype: Any = FLOAT, quantization: Any = None) -> int:
        need(len(shape) <= LARGEST_RANK and 0 not in shape)
        number, dims = len(self._tensors), list(self.ranges.largest(shape))
        self._tensors.append(xnn.XNNTensorValue(datatype, len(dims), dims, 0, NO_VALUE, 0, number))
        self._shapes.append(shape)
        if quantization is not None:
            self._quantization[number] = quantization
        return number

    def shape(self, number: int) -> Shape:
        return self._shapes[number]

    def data(self, constant: Value, *use: Any) -> int:
        """The number of a constant's bytes. `use` is all else that its packed form depends on.

        XNNPACK's cache is shared by every program in a process, and knows a weight by key alone.
        """
        self._weights.append((constant, use))
        return len(self._weights)

    def weight(self, constant: Value, shape: Shape, *use: Any, **kind: Any) -> int:
        number = self.tensor(shape, **kind)
        self._tensors[number].constant_buffer_idx = self.data(constant, shape, *use)
        return number

    def add(
        self, kind: Any, shape: Shape, output: int | None = None, flags: int = 0, **fields: Any
    ) -> int:
        output = self.tensor(shape) if output is None else output
        self.makers[output] = xnn.XNode(kind(output_id=output, flags=flags, **fields), 0)
        return output

    def read(self, value: Value) -> int:
        need(value.dtype == torch.float32)
        if value not in self.plain and value in self.channels_last:
            held = self.channels_last[value]
            batch, channels, *space = value.shape
            held = self.reshape(held, (batch, *space, channels))
            self.plain[value] = self.transpose(held, [0, len(space) + 1, *range(1, len(space) + 1)])
        elif value not in self.plain:
            self.plain[value] = self.tensor(value.shape)
            self.inputs.append(value)
        return self.plain[value]

    def read_channels_last(self, value: Value, rank: int) -> int:
        """The value, taken to have `rank` dimensions, as (batch, height, width, channels)."""
        if len(value.shape) == rank and value in self.channels_last:
            return self.channels_last[value]
        shape = (1,) * (rank - len(value.shape)) + value.shape
        moved = self.transpose(self.reshape(self.read(value), shape), [0, *range(2, rank), 1])
        return self.reshape(moved, with_channels_last(shape))

    def reshape(self, number: int, shape: Shape) -> int:
        if self._shapes[number] == shape:
            return number
        # XNNPACK works out one size, which is marked with 0.
        dims = [size if isinstance(size, int) else 0 for size in shape]
        need(dims.count(0) <= 1)
        return self.add(
            xnn.XNNStaticReshape, shape, num_dims=len(dims), new_shape=dims, input_id=number
        )

    def transpose(self, number: int, order: list[int]) -> int:
        shape = tuple(self._shapes[number][dim] for dim in order)
        if order == sorted(order):
            return number
        return self.add(
            xnn.XNNStaticTranspose, shape, num_dims=len(order), perm=order, input_id=number
        )

    def serialize(self, outputs: Sequence[Value]) -> tuple[bytes, dict[str, Value]]:
        """The delegate's blob, and the weights that it looks up."""
        results = [self.read(output) for output in outputs]
        given = [self.plain[value] for value in self.inputs]
        for place, number in enumerate(results):
            if number in given + results[:place]:
                results[place] = self.add(xnn.XNNCopy, self._shapes[number], input_id=number)
        for place, number in enumerate(given + results):
            self._tensors[number].external_id = place
            self._tensors[number].flags = _IS_INPUT if place < len(given) else _IS_OUTPUT
        keys = [
            hashlib.sha256(repr((digest(weight), weight.dtype, use)).encode()).hexdigest()
            for weight, use in self._weights
        ]
        named = [
            xnn.ConstantDataOffset(2**64 - 1, self.ranges.nbytes(weight), key)
            for key, (weight, _) in zip(keys, self._weights, strict=True)
        ]
        tensors = [
            xnn.XNNQuantizedTensorValue(tensor, self._quantization[number])
            if number in self._quantization
            else tensor
            for number, tensor in enumerate(self._tensors)
        ]
        graph = xnn.XNNGraph(
            version="0",
            xnodes=list(self.makers.values()),
            xvalues=list(map(xnn.XValue, tensors)),
            num_externs=len(given + results),
            input_ids=given,
            output_ids=results,
            constant_data=[xnn.ConstantDataOffset(0, 0), *named],
        )
        weights = {key: weight for key, (weight, _) in zip(keys, self._weights, strict=True)}
        return serialize_xnnpack_binary(graph, bytearray()), weights


def with_channels_last(shape: Shape) -> Shape:
    batch, channels, *space = shape
    return (batch, *[1] * (2 - len(space)), *space, channels)
