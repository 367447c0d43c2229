"""Finding out whether a call treats each frame alone, by trying it.

That covers every activation, norm and reshape without a list of them. A call may also turn each
block of a few frames into another number of frames, as a pixel shuffle does.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from attrs import evolve

from multientry.lowering.upstream.pytrees import pytree
from multientry.recipes.streams.observe.recording import Call, Operand
from multientry.recipes.streams.observe.trials import FRAMEWISE, REJECTIONS, Trials, Varying, same
from multientry.recipes.streams.plan.tracks import Stages, Track, track_of
from multientry.recipes.streams.runtime.chunks import Length, Ref
from multientry.recipes.streams.runtime.stages import Apply
from multientry.recipes.streams.trees import leaves_of

# A window may leave its frames with other strides than the model gave them.
_ANY_STRIDES = {
    torch.Tensor.view: torch.Tensor.reshape,
    torch.Tensor.view_as: torch.Tensor.reshape_as,
}
_MOST_BLOCKS = 24
# A call may mix frames only once a total is large, as a norm with a floor or a ceiling does. No
# short sample reaches that total, but these values do.
_EXTREMES = (math.nan, 1e18, -1e18)


def replayed(call: Call) -> Any:
    """The function that does the call's work in a stage."""
    if leaves_of(torch.dtype, call.arguments):
        return call.function
    return _ANY_STRIDES.get(call.function, call.function)


def add_framewise(
    call: Call, track: Callable[[Operand], Track], trials: Trials, stages: Stages
) -> list[Track]:
    """The tracks of the call's results."""
    mixes = call.refusal(f"{call.name} mixes frames", FRAMEWISE)
    arguments = trials.arguments(call)
    tracks = {operand: track(operand) for operand in leaves_of(Operand, arguments)}
    axes = [trials.time_axes(result) for result in call.results]
    if not tracks or any(len(found) != 1 for found in axes):
        raise mixes
    whole, *others = (each.whole for each in tracks.values())
    if not all(trials.always_equal(whole, other) for other in others):
        raise mixes

    # Each size that varies has to be a fixed amount for each block of the input's frames.
    sizes = [
        {length: twin.shape[axis] for length, twin in trials.twins(result).items() if twin}
        for result, (axis,) in zip(call.results, axes, strict=True)
    ]
    sizes += [number.values for number in leaves_of(Varying, arguments)]
    frames = whole.at(trials.long)
    block = frames // math.gcd(frames, *(size[trials.long] for size in sizes))
    blocks = whole.windowed(block, block)

    def per_block(size: dict[int, int]) -> int:
        amount = size[trials.long] * block // frames
        if any(value != amount * blocks.at(length) for length, value in size.items()):
            raise mixes
        return amount

    arguments = pytree.tree_map_only(Varying, lambda n: Length(per_block(n.values)), arguments)
    results = [
        (Ref(result.shape, result.dtype, axis), per_block(size))
        for result, (axis,), size in zip(call.results, axes, sizes, strict=False)
    ]
    trials.need_frames(call, blocks)
    takes_whole_blocks = trials.always_equal(whole, blocks.times(block))
    count = min(blocks.at(trials.length) - 1, _MOST_BLOCKS)
    frames = count * block + (0 if takes_whole_blocks else block - 1)
    refs = {operand: each.ref for operand, each in tracks.items()}
    folds = _folds(replayed(call), arguments, refs, block, frames, results)
    if folds is None:
        raise mixes

    inputs = stages.aligned(tracks.values())
    timing = inputs[0].timing
    if timing.grain % block:
        if takes_whole_blocks:
            stages.equal[whole, blocks.times(block)] = None
        inputs = [stages.windowed(each, block, block) for each in inputs]
        timing = inputs[0].timing
    else:
        timing = timing.over(block)
    refs = {operand: each.ref for operand, each in zip(tracks, inputs, strict=True)}
    made = [
        track_of(evolve(ref, folds=runs), timing.times(amount // runs))
        for (ref, amount), runs in zip(results, folds, strict=True)
    ]
    arguments = pytree.tree_map_only(Operand, refs.__getitem__, arguments)
    stages.add(Apply(replayed(call), arguments, [each.ref for each in made], timing))
    return made


def sample(ref: Ref, frames: int, generator: torch.Generator) -> torch.Tensor:
    """The model's own values could hide mixing, as behind a ReLU that never fires."""
    return torch.rand(ref.blank(frames).shape, generator=generator, dtype=ref.dtype) * 0.8 + 0.1


def _folds(
    function: Any,
    arguments: Any,
    inputs: dict[Operand, Ref],
    block: int,
    frames: int,
    results: list[tuple[Ref, int]],
) -> list[int] | None:
    """How each result is folded, or None unless the call gives the same on a whole as on parts."""
    generator, count = torch.Generator().manual_seed(0), frames // block
    samples = {
        operand: sample(ref, frames, generator)
        if ref.dtype.is_floating_point or ref.dtype.is_complex
        else operand.value
        for operand, ref in inputs.items()
    }

    def run(start: int, stop: int, extra: int = 0) -> list[torch.Tensor]:
        def part(operand: Operand) -> torch.Tensor:
            axis, runs = inputs[operand].axis, inputs[operand].folds
            piece = samples[operand].unflatten(axis, (runs, -1))
            piece = piece.narrow(axis + 1, start * block, (stop - start) * block + extra)
            return piece.flatten(axis, axis + 1).clone(memory_format=torch.contiguous_format)

        sized = pytree.tree_map_only(Length, lambda n: n.scale * (stop - start), arguments)
        args, kwargs = pytree.tree_map_only(Operand, part, sized)
        return leaves_of(torch.Tensor, function(*args, **kwargs))

    def runs_of(result: tuple[Ref, int], whole: torch.Tensor, *parts: torch.Tensor) -> int:
        axis, amount = result[0].axis, result[1]
        for runs in range(1, amount + 1):
            if amount % runs == 0 and whole.shape[axis] == amount * count:
                joined = torch.cat([part.unflatten(axis, (runs, -1)) for part in parts], axis + 1)
                if same(joined.flatten(axis, axis + 1), whole):
                    return runs
        return 0

    try:
        whole = run(0, count, frames % block)
        tried = zip(results, whole, run(0, 1), run(1, 3), run(3, count), strict=True)
        folds = [runs_of(*each) for each in tried]
    except REJECTIONS:
        return None
    if not all(folds):
        return None

    def later_blocks(made: list[torch.Tensor]) -> Iterator[torch.Tensor]:
        for (ref, _), runs, tensor in zip(results, folds, made, strict=True):
            by_block = tensor.unflatten(ref.axis, (runs, count, -1))
            yield by_block.narrow(ref.axis + 1, 1, count - 1)

    for extreme in _EXTREMES:
        for operand, ref in inputs.items():
            if ref.dtype.is_floating_point or ref.dtype.is_complex:
                by_run = samples[operand].unflatten(ref.axis, (ref.folds, -1))
                by_run.narrow(ref.axis + 1, 0, 1).copy_(torch.tensor(extreme))
        with contextlib.suppress(*REJECTIONS):
            disturbed = run(0, count, frames % block)
            if not all(map(same, later_blocks(disturbed), later_blocks(whole))):
                return None
    return folds
