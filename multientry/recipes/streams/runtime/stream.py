"""A model as stages, with the methods that the program gets."""

from typing import Any

import torch
from attrs import frozen
from torch import nn

from multientry.lowering.upstream.pytrees import pytree
from multientry.recipes.streams.runtime.chunks import Chunk, Ref, require
from multientry.recipes.streams.runtime.clocks import Clock, Timing
from multientry.recipes.streams.runtime.stages import Stage
from multientry.recipes.streams.trees import leaves_of


@frozen
class Output:
    """A signal that the model returns. `path` leads to it in the model's own result."""

    ref: Ref
    timing: Timing
    path: tuple[Any, ...]


class Stream(nn.Module):
    """`seen` counts the frames of signal so far, and a step takes at most `longest` more.

    `flush` needs a signal of `shortest` frames, at whose length each pair in `equal` agrees.
    PyTorch's reflect padding needs `reflected` frames. No signal may pass `limit` frames.
    """

    seen: torch.Tensor

    def __init__(
        self,
        stages: dict[str, Stage],
        signal: Ref,
        outputs: Any,
        *,
        shortest: int,
        reflected: int,
        equal: tuple[tuple[Clock, Clock], ...],
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleDict(stages)
        self.shortest = shortest
        self.reflected = reflected
        self.equal = equal
        self.signal = signal
        self.outputs = outputs
        self.longest = 1
        self.limit: int | None = None
        self.latency = max(output.timing.latency() for output in leaves_of(Output, outputs))
        self.register_buffer("seen", torch.tensor(0))

    def step(self, signal: torch.Tensor) -> Any:
        if self.limit is not None:
            fits = self.seen + signal.shape[self.signal.axis] <= self.limit
            require(
                fits, f"a signal may have up to {self.limit:,} frames. Call flush or reset first"
            )
        chunk = Chunk(self.seen.clone(), signal.shape[self.signal.axis], self.longest)
        # A model that starts with an in-place layer would otherwise write to the caller's tensor.
        chunk.tensors[self.signal] = signal.clone()
        for stage in self._in_order():
            stage(chunk)
        self.seen.add_(signal.shape[self.signal.axis])
        return pytree.tree_map_only(Output, lambda output: _fresh(output, chunk), self.outputs)

    def flush(self) -> Any:
        chunk = Chunk(self.seen.clone(), None, self.longest)
        self._check_length()
        if self.latency:
            for stage in self._in_order():
                if stage.timing.has_tail:
                    stage(chunk)
        tails = pytree.tree_map_only(Output, lambda output: _fresh(output, chunk), self.outputs)
        self.restart()
        return tails

    def restart(self) -> None:
        for stage in self._in_order():
            stage.restart()
        self.seen.zero_()

    def _in_order(self) -> list[Stage]:
        return list(self.stages.values())  # type: ignore[arg-type]

    def _check_length(self) -> None:
        remedy = "Give step more frames, such as silence, or call reset to drop the signal"
        if self.shortest > 1:
            is_enough = (self.seen == 0) | (self.seen >= self.shortest)
            require(is_enough, f"flush needs a signal of at least {self.shortest} frames. {remedy}")
        for first, second in self.equal:
            fits = first.frames(self.seen) == second.frames(self.seen)
            require(fits, f"the model takes no signal of this length. {remedy}")


def _fresh(output: Output, chunk: Chunk) -> torch.Tensor:
    frames, count = chunk.frames(output.ref, output.timing), chunk.count(output.timing)
    torch._check(count <= frames.shape[output.ref.axis])
    return frames.narrow(output.ref.axis, 0, count)
