"""Running a GGUF file on llama.cpp."""

from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np

from benchmarks.racing.course import Course


class Runner:
    def __init__(self, course: Course, folder: Path, flash: bool) -> None:
        self._model = llama_cpp.Llama(
            str(folder / "model.gguf"),
            n_ctx=course.max_length,
            n_threads=1,
            n_threads_batch=1,
            flash_attn=flash,
            verbose=False,
        )

    def prefill(self, tokens: Sequence[int]) -> np.ndarray:
        self._model.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(self._model.ctx, -1)
        return np.ctypeslib.as_array(logits, (self._model.n_vocab(),)).copy()

    def step(self, token: int) -> np.ndarray:
        return self.prefill([token])

    def rewind(self, position: int) -> None:
        self._model.n_tokens = position

    def use_threads(self, count: int) -> None:
        llama_cpp.llama_set_n_threads(self._model.ctx, count, count)
