"""Attention whose mask leaves a band of frames open around each query.

Its calls run as the model wrote them, on the new queries and on a window of keys and values.
Their tensors with two time axes have queries along the first, and keys along the second.
"""

from collections.abc import Callable
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from multientry.lowering.upstream.pytrees import pytree
from multientry.recipes.streams.observe.recording import Call, Operand
from multientry.recipes.streams.observe.trials import FRAMEWISE, REJECTIONS, Trials, Varying
from multientry.recipes.streams.plan.framewise import replayed, sample
from multientry.recipes.streams.plan.tracks import Stages, Track, track_of
from multientry.recipes.streams.runtime.chunks import Length, Positions, Ref, Total
from multientry.recipes.streams.runtime.clocks import slowest
from multientry.recipes.streams.runtime.stages import Apply
from multientry.recipes.streams.trees import leaves_of

FUSED = "scaled_dot_product_attention"
_WINDOW = (
    "Pass a mask that opens the same window around each frame, and leave is_causal false. If "
    "the window is longer than 2,000 frames, also pass an example that is longer than it."
)


@frozen(eq=False)
class _Input:
    """One use of a stream. The same stream may serve as the queries, and as the keys too."""

    track: Track
    is_query: bool


def add_attention(
    calls: list[Call], track: Callable[[Operand], Track], trials: Trials, stages: Stages
) -> Track:
    """The track of the last call's result. The calls before it each make two time axes."""
    last, made = calls[-1], {result for call in calls for result in call.results}
    mixes = last.refusal(f"{last.name} mixes frames", FRAMEWISE)
    if last.name == FUSED and last.named(k=0, v=0, attn_mask=None)["attn_mask"] is None:
        raise _unbounded(last, track(last.operands[0]), trials)
    steps = [(call, _with_inputs(call, made, track, trials)) for call in calls]
    inputs = [each for _, arguments in steps for each in leaves_of(_Input, arguments)]
    queries = [each for each in inputs if each.is_query]
    operands = [operand for _, arguments in steps for operand in leaves_of(Operand, arguments)]
    masks = {operand: trials.time_axes(operand) for operand in operands if operand not in made}
    result, *others = last.results
    axes = trials.time_axes(result)
    if others or len(axes) != 1 or not (queries and leaves_of(_Input, steps[-1][1])):
        raise mixes
    whole = queries[0].track.whole
    if inputs[-1].is_query or any(i.track.whole != whole or i.track.ref.folds > 1 for i in inputs):
        raise mixes
    if not all(_is_by_distance(mask, masks[mask], trials) for mask in masks):
        raise last.refusal("its mask depends on more than the distance of frames", _WINDOW)
    frames = whole.at(trials.long)
    try:
        past, ahead = _band(steps, inputs, list(masks), frames, axes[0], trials)
    except REJECTIONS as error:
        raise mixes from error
    if not masks or past + ahead + 2 > whole.at(trials.length):
        raise _unbounded(last, queries[0].track, trials)

    settled = {each: stages.windowed(each.track) for each in inputs}
    ready = slowest(*(settled[i].timing.ready.padded(0 if i.is_query else -ahead) for i in inputs))
    refs: dict[Any, Ref] = {}
    for each, stream in settled.items():
        span = 1 if each.is_query else past + 1 + ahead
        if not each.is_query:
            stream = stages.resized(stream, past, whole.padded(ahead), 0.0)
        windows = stages.windowed(stream, span, latest=ready)
        refs[each] = windows.ref
        timing = windows.timing
    for mask, mask_axes in masks.items():
        # The mask for each distance from `-ahead` to `past`, and then for a key that is closed.
        rows = trials.later(mask).value.movedim(mask_axes, (-2, -1))
        table = rows[..., : ahead + past + 2, ahead].clone()
        total = Total(settled[inputs[-1]].timing)
        args = (Positions(), total, table, past, ahead, mask_axes)
        refs[mask] = Ref(mask.shape, mask.dtype, mask_axes[0])
        stages.applied(_banded, (args, {}), refs[mask], timing)
    # A reshape of the scores names the number of queries, and then that of keys.
    lengths = Length(), Length(extra=past + ahead)
    for call, arguments in steps:
        refs |= {o: Ref(o.shape, o.dtype, trials.time_axes(o)[0]) for o in call.results}
        sizes = dict(zip(leaves_of(Varying, arguments), lengths, strict=False))
        arguments = pytree.tree_map_only((_Input, Operand, Varying), (refs | sizes).get, arguments)
        stages.add(Apply(replayed(call), arguments, [refs[o] for o in call.results], timing))
    return track_of(refs[result], timing)


def _unbounded(call: Call, queries: Track, trials: Trials) -> Exception:
    error = call.refusal("its attention reaches over the whole signal", _WINDOW)
    return trials.longer(error, queries.whole, 2048)


def _with_inputs(
    call: Call, made: set[Operand], track: Callable[[Operand], Track], trials: Trials
) -> Any:
    """The call's arguments. The queries come first, in a call that reads no scores."""
    is_first = made.isdisjoint(call.operands)

    def marked(operand: Operand) -> Any:
        nonlocal is_first
        if operand in made or (not operand.is_signal and len(trials.time_axes(operand)) == 2):
            return operand
        is_query = is_first
        is_first = False
        return _Input(track(operand), is_query)

    return pytree.tree_map_only(Operand, marked, trials.arguments(call))


def _band(
    steps: list[tuple[Call, Any]],
    inputs: list[_Input],
    masks: list[Operand],
    frames: int,
    axis: int,
    trials: Trials,
) -> tuple[int, int]:
    """How far back and ahead a query sees, from the results that the first and last value reach."""
    generator, values = torch.Generator().manual_seed(0), inputs[-1]
    tensors: dict[Any, Tensor] = {mask: trials.later(mask).value for mask in masks}
    for each in inputs:
        ref = each.track.ref
        is_real = ref.dtype.is_floating_point
        tensors[each] = sample(ref, frames, generator) / 8 if is_real else ref.blank(frames, 1)

    def reached_by(frame: int) -> Tensor:
        # So large a value shows through the smallest weight.
        tensors[values] = values.track.ref.blank(frames)
        tensors[values].select(values.track.ref.axis, frame).fill_(1e30)
        for call, arguments in steps:
            sized = pytree.tree_map_only(Varying, lambda n: n.values[trials.long], arguments)
            args, kwargs = pytree.tree_map_only((_Input, Operand), tensors.__getitem__, sized)
            results = leaves_of(Tensor, replayed(call)(*args, **kwargs))
            tensors.update(zip(call.results, results, strict=True))
        return results[0].movedim(axis, 0).reshape(frames, -1).any(1).nonzero().flatten() - frame

    distances = [0, *reached_by(0).tolist(), *reached_by(frames - 1).tolist()]
    return max(distances), -min(distances)


def _is_by_distance(mask: Operand, axes: list[int], trials: Trials) -> bool:
    short, long = (o.value.movedim(axes, (-2, -1)) for o in (mask, trials.later(mask)))
    is_same = torch.equal(short, long[..., : short.shape[-2], : short.shape[-1]])
    return is_same and torch.equal(long[..., 1:, 1:], long[..., :-1, :-1])


def _banded(
    queries: Tensor, total: Tensor, table: Tensor, past: int, ahead: int, axes: list[int]
) -> Tensor:
    closed = table.shape[-1] - 1
    keys = queries[0] - past + torch.arange(past + queries.shape[0] + ahead)
    places = queries[:, None] - keys + ahead
    is_open = (places >= 0) & (keys >= 0) & (keys < total)
    places = torch.where(is_open, places.clamp(max=closed), closed)
    mask = table.index_select(-1, places.flatten()).unflatten(-1, places.shape)
    return mask.movedim((-2, -1), axes)
