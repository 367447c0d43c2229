"""Finding out whether a call treats each frame alone, by trying it.

That covers every activation, norm and reshape without a list of them.
"""

from typing import Any

import torch

from multientry.lowering.upstream.pytrees import pytree
from multientry.recipes.common import agree
from multientry.recipes.streams.recording import Call, Ref, tensors_of
from multientry.recipes.streams.stages import Length, filled

FRAMEWISE = "Use layers that work on each frame alone, causal convolutions, or recurrent layers."


def with_lengths(call: Call, twin: Call, lengths: tuple[int, int]) -> Any:
    """The call's arguments, with Length for each that is the number of frames in both runs."""
    # torch.Size is a leaf to pytree, and its entries matter here.
    plain = [
        pytree.tree_map_only(torch.Size, tuple, c.arguments, lambda x: isinstance(x, torch.Size))
        for c in (call, twin)
    ]

    def general(first: Any, second: Any) -> Any:
        if same(first, second):
            return first
        if isinstance(first, int) and (first, second) == lengths:
            return Length()
        raise call.refusal(
            f"an argument of {call.name} depends on the signal's length, or is random", FRAMEWISE
        )

    return pytree.tree_map(general, *plain)


def same(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first is second or agree(first, second)
    return first == second or repr(first) == repr(second)


def is_framewise(
    function: Any, arguments: Any, inputs: dict[Ref, tuple[torch.Tensor, int]], axes: list[int]
) -> bool:
    """Whether the call gives the same on a whole as on its parts.

    `inputs` holds a sample of each tensor with its time axis, and `axes` those of the results.
    """
    generator = torch.Generator().manual_seed(0)
    total = min(sample.shape[axis] for sample, axis in inputs.values())
    # The model's own values could hide mixing, as behind a ReLU that never fires.
    samples = {
        ref: torch.rand(sample.shape, generator=generator, dtype=sample.dtype) * 0.8 + 0.1
        if sample.is_floating_point() or sample.is_complex()
        else sample
        for ref, (sample, _) in inputs.items()
    }

    def run(start: int, stop: int) -> list[torch.Tensor]:
        tensors = {
            ref: samples[ref].narrow(axis, start, stop - start).contiguous().clone()
            for ref, (_, axis) in inputs.items()
        }
        args, kwargs = filled(arguments, tensors, lambda: stop - start)
        return tensors_of(function(*args, **kwargs))

    try:
        parts = zip(run(0, 1), run(1, 3), run(3, total), strict=True)
        return all(
            whole.shape[axis] == total and agree(torch.cat(pieces, axis), whole)
            for whole, pieces, axis in zip(run(0, total), parts, axes, strict=True)
        )
    except (IndexError, RuntimeError, ValueError):
        return False
