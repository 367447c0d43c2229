"""PyTorch's `scan` and `map`: unrolled over a short fixed length, and as a loop over any other."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from multientry.lowering.capture.rules.control import loop
from multientry.lowering.capture.rules.recurrent import frame_at
from multientry.lowering.capture.rules.reductions import running
from multientry.lowering.capture.tensors.recorder import Recorder
from multientry.lowering.ir import tuning
from multientry.lowering.ir.regions import gather, scatter
from multientry.lowering.upstream.pytrees import pytree


def scan(
    recorder: Recorder, body: Callable[..., Any], start: Sequence[Any], xs: Any, extra: Any
) -> list[Any]:
    """The last of what `body` carries, then its other results stacked."""
    writer, length, count = recorder.writer, xs[0].shape[0], len(start)

    def advance(carried: Sequence[Any], frames: Any) -> tuple[list[Any], list[Tensor]]:
        results = pytree.tree_leaves(body(*carried, *frames, *extra))
        return results[:count], results[count:]

    # The first step stands apart, as it shows the shapes of the results.
    carried, firsts = advance(start, [x[0] for x in xs])
    if isinstance(length, int) and length <= tuning.LONGEST_UNROLLED:
        rows = [firsts]
        for time in range(1, length):
            carried, row = advance(carried, [x[time] for x in xs])
            rows.append(row)
        return [*carried, *map(torch.stack, zip(*rows, strict=True))]

    def step(time: Tensor, *now: Any) -> list[Any]:
        frames = (gather(writer, recorder.read(x), frame_at(recorder, x, time)) for x in xs)
        carried, row = advance(now[:count], map(recorder.tensor, frames))
        stacks = [
            scatter(writer, recorder.read(stack), frame_at(recorder, stack, time), recorder.read(y))
            for stack, y in zip(now[count:], row, strict=True)
        ]
        return [time + 1, *carried, *map(recorder.tensor, stacks)]

    first = [torch.tensor(1), *carried, *(y.expand(length, *y.shape) for y in firsts)]
    return list(loop(recorder, lambda time, *_: time < length, step, first)[1:])


def map_(recorder: Recorder, body: Callable[..., Any], xs: Any, extra: Any) -> Any:
    """PyTorch leaves it to the operator to nest the results as `body` does."""
    structures = []

    def flat_body(*args: Any) -> list[Any]:
        leaves, structure = pytree.tree_flatten(body(*args))
        structures.append(structure)
        return leaves

    stacks = scan(recorder, flat_body, [], xs, extra)
    return pytree.tree_unflatten(stacks, structures[0])


def associative_scan(recorder: Recorder, body: Callable[..., Any], xs: Any, extra: Any) -> Any:
    def combine(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
        return pytree.tree_leaves(body(*earlier, *later, *extra))

    return running(recorder, combine, xs, 0)


SCANS: dict[str, Callable[..., Any]] = {
    "associative_scan": associative_scan,
    "map_impl": map_,
    "scan": scan,
}
