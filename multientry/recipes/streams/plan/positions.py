"""Streams that follow from the signal's length alone, such as `arange(n)` or `table[:n]`."""

import torch
from torch import Tensor

from multientry.recipes.streams.observe.recording import Call, Operand
from multientry.recipes.streams.observe.trials import Trials
from multientry.recipes.streams.plan.tracks import Stages, Track
from multientry.recipes.streams.runtime.chunks import Positions, Ref, require
from multientry.recipes.streams.runtime.clocks import Timing, slowest


def add_positions(
    operand: Operand, reader: Call, tracks: list[Track], trials: Trials, stages: Stages
) -> Track:
    """The track of a tensor that no call made from another stream."""
    refusal = (operand.maker or reader).refusal(
        "it makes a tensor whose frames depend on the signal's length, or are random",
        "Compute each frame from its own position, starting from torch.arange(frames).",
    )
    axis, *others = trials.time_axes(operand)
    sizes = {length: twin.shape[axis] for length, twin in trials.twins(operand).items() if twin}
    # The latest stream of its length is likely the one that it meets, and then neither waits.
    alike = (t for t in tracks[::-1] if all(t.whole.at(n) == size for n, size in sizes.items()))
    peer, later = next(alike, None), trials.later(operand).value
    if (
        others
        or not peer
        or not torch.equal(operand.value, later.narrow(axis, 0, operand.shape[axis]))
    ):
        raise refusal
    timing = Timing(slowest(peer.timing.ready.padded(peer.padding), peer.whole), peer.whole)
    ref = Ref(operand.shape, operand.dtype, axis)
    if operand.maker and operand.maker.name in ("__getitem__", "narrow"):
        table = _whole_table(operand.maker, later, axis)
        if table is None:
            raise refusal
        stages.longest = min(stages.longest, peer.whole.first(table.shape[axis] + 1) - 1)
        return stages.applied(_rows, ((Positions(), table, axis), {}), ref, timing)
    first, second = (later.narrow(axis, at, 1).clone() for at in (0, 1))
    slope = None if torch.equal(first, second) or first.dtype == torch.bool else second - first
    if not torch.allclose(_ramp(torch.arange(later.shape[axis]), first, slope, axis), later):
        raise refusal
    return stages.applied(_ramp, ((Positions(), first, slope, axis), {}), ref, timing)


def _whole_table(call: Call, part: Tensor, axis: int) -> Tensor | None:
    """The slice `part` as it would be for the longest signal that the sliced tensor allows."""
    table = call.operands[0].value
    if part.untyped_storage().data_ptr() != table.untyped_storage().data_ptr():
        return None
    stride, offset = part.stride(axis), part.storage_offset() - table.storage_offset()
    for size, step in zip(table.shape, table.stride(), strict=True):
        if step == stride and size >= part.shape[axis]:
            shape = list(part.shape)
            shape[axis] = size - offset // step % size
            return part.as_strided(shape, part.stride(), part.storage_offset()).clone()
    return None


def _rows(positions: Tensor, table: Tensor, axis: int) -> Tensor:
    message = f"the model's table of positions ends after {table.shape[axis]}. Call reset first"
    require(positions[-1] < table.shape[axis], message)
    return table.index_select(axis, positions)


def _ramp(positions: Tensor, first: Tensor, slope: Tensor | None, axis: int) -> Tensor:
    if slope is None:
        shape = [positions.shape[0] if at == axis else -1 for at in range(first.dim())]
        return first.expand(shape).clone()
    return first + slope * positions.view(-1, *[1] * (first.dim() - axis - 1)).to(first.dtype)
