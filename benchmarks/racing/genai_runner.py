"""Running an export of onnxruntime-genai's."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai

from benchmarks.racing.course import Course


class Runner:
    def __init__(self, course: Course, folder: Path) -> None:
        self._course, self._folder = course, folder
        self._load(1)

    def _load(self, threads: int) -> None:
        config = genai.Config(str(self._folder))
        options = {"intra_op_num_threads": threads, "inter_op_num_threads": 1}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
        self._threads, self._model = threads, genai.Model(config)
        parameters = genai.GeneratorParams(self._model)
        parameters.set_search_options(max_length=self._course.max_length, do_sample=False)
        self._generator = genai.Generator(self._model, parameters)

    def prefill(self, tokens: Sequence[int]) -> np.ndarray:
        self._generator.append_tokens(np.array(tokens, dtype=np.int32))
        return self._generator.get_logits()

    def step(self, token: int) -> np.ndarray:
        return self.prefill([token])

    def rewind(self, position: int) -> None:
        self._generator.rewind_to(position)

    def use_threads(self, count: int) -> None:
        """The count is fixed at loading, so this loads the model again and refills the cache."""
        if count != self._threads:
            tokens = self._generator.get_sequence(0).tolist()
            self._load(count)
            if tokens:
                self.prefill(tokens)
