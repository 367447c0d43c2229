"""Running the model in transformers, over the cache that `generate` uses."""

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers.modeling_utils  # noqa: F401  (imported here to keep it out of the memory figure)
from transformers import DynamicCache

from benchmarks.racing.course import Course


class Runner:
    def __init__(self, course: Course, folder: Path) -> None:
        self._model = course.pretrained()
        self._cache = DynamicCache()

    @torch.inference_mode()
    def prefill(self, tokens: Sequence[int]) -> torch.Tensor:
        ids = torch.tensor([tokens])
        return self._model(ids, cache=self._cache, use_cache=True, logits_to_keep=1).logits

    def step(self, token: int) -> torch.Tensor:
        return self.prefill([token])

    def rewind(self, position: int) -> None:
        if position == 0:
            self._cache = DynamicCache()
        elif extra := self._cache.get_seq_length() - position:
            self._cache.crop(-extra)
