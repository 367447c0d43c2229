"""Running our file through a session, with all its checks."""

from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.racing.course import Course
from multientry import load, set_num_threads


class Runner:
    def __init__(self, course: Course, folder: Path) -> None:
        self.session = load(folder / "model.pte")
        self._chunk = course.chunk

    def prefill(self, tokens: Sequence[int]) -> torch.Tensor:
        for piece in torch.tensor([tokens]).split(self._chunk, dim=1):
            logits = self.session.prefill(piece)
        return logits

    def step(self, token: int) -> torch.Tensor:
        return self.session.step(torch.tensor([[token]]))

    def rewind(self, position: int) -> None:
        self.session.rewind(position)

    def use_threads(self, count: int) -> None:
        set_num_threads(count)
