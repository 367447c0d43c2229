"""Describing each tensor of a method: its type, its bounds and its address."""

from collections.abc import Mapping, Sequence

import torch
from executorch.exir import schema
from executorch.exir.tensor import scalar_type_enum

from multientry.lowering.emit.code import Code
from multientry.lowering.emit.segments import Segments
from multientry.lowering.ir.graph import Value, values
from multientry.lowering.ir.placed import Placed, Plan
from multientry.state.layout import SCRATCH_ARENA, STATE_ARENA, Block


class Tensors:
    """Gives the index of each tensor among a method's values."""

    def __init__(
        self,
        code: Code,
        placed: Placed,
        plan: Plan,
        blocks: Mapping[Value, Block],
        segments: Segments,
    ) -> None:
        self._code, self._placed, self._plan = code, placed, plan
        self._blocks, self._segments = blocks, segments
        self._outputs = set(values(placed.body.results))
        self._indices: dict[Value, int] = {}

    def index(self, tensor: Value) -> int:
        if tensor not in self._indices:
            self._indices[tensor] = self._code.add(self._describe(tensor))
        return self._indices[tensor]

    def _describe(self, tensor: Value) -> schema.Tensor:
        placed, owner = self._placed, self._placed.owner(tensor)
        described = describe(tensor.dtype, placed.ranges.largest(tensor.shape), tensor.is_static)
        alias = placed.aliases.get(tensor)
        if owner in placed.lent or (alias and alias.is_view and tensor not in self._outputs):
            return described
        if owner.data is not None:
            described.data_buffer_idx = self._segments.constant(owner, placed.name)
        elif owner in self._blocks:
            block = self._blocks[owner]
            described.allocation_info = at(
                STATE_ARENA, block.offset + (alias.offset if alias else 0)
            )
            if alias is None:
                described.extra_tensor_info = schema.ExtraTensorInfo(0, block.name)
        else:
            described.allocation_info = at(SCRATCH_ARENA, self._plan.offsets[owner])
        return described


def describe(dtype: torch.dtype, sizes: Sequence[int], is_static: bool = True) -> schema.Tensor:
    """A tensor with no memory."""
    kinds = schema.TensorShapeDynamism
    return schema.Tensor(
        scalar_type=scalar_type_enum(dtype),
        storage_offset=0,
        sizes=list(sizes),
        dim_order=list(range(len(sizes))),
        requires_grad=False,
        layout=0,
        data_buffer_idx=0,
        allocation_info=None,
        shape_dynamism=kinds.STATIC if is_static else kinds.DYNAMIC_BOUND,
    )


def failed_check() -> schema.Tensor:
    """The number of the check that is running, which outlasts a failed call."""
    tensor = describe(torch.int32, ())
    tensor.allocation_info = at(SCRATCH_ARENA, 0)
    return tensor


def at(arena: int, offset: int) -> schema.AllocationDetails:
    return schema.AllocationDetails(arena, offset % 2**32, offset >> 32)
