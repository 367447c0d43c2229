"""Running a file from stock_export.py on the bare runtime."""

from collections.abc import Sequence
from pathlib import Path

import torch
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
from executorch.runtime import Runtime

from benchmarks.racing.course import Course


class Runner:
    def __init__(self, course: Course, folder: Path) -> None:
        options = {"XnnpackBackend": {"weight_cache_enabled": True}}
        self._program = Runtime.get().load_program(folder / "model.pte", backend_options=options)
        self._prefill = self._program.load_method("prefill")
        self._step = self._program.load_method("step")
        self._chunk = course.chunk
        self._position = 0

    def prefill(self, tokens: Sequence[int]) -> torch.Tensor:
        for piece in torch.tensor([tokens]).split(self._chunk, dim=1):
            (logits,) = self._prefill.execute([piece, torch.tensor([self._position])])
            self._position += piece.shape[1]
        return logits

    def step(self, token: int) -> torch.Tensor:
        (logits,) = self._step.execute([torch.tensor([[token]]), torch.tensor([self._position])])
        self._position += 1
        return logits

    def rewind(self, position: int) -> None:
        self._position = position
