"""Running an export of onnxruntime-genai's."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai

from benchmarks.racing.course import Course

_ONE_THREAD = {"intra_op_num_threads": 1, "inter_op_num_threads": 1}


class Runner:
    def __init__(self, course: Course, folder: Path) -> None:
        config = genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": _ONE_THREAD}}}))
        self._model = genai.Model(config)
        parameters = genai.GeneratorParams(self._model)
        parameters.set_search_options(max_length=course.max_length, do_sample=False)
        self._generator = genai.Generator(self._model, parameters)

    def prefill(self, tokens: Sequence[int]) -> np.ndarray:
        self._generator.append_tokens(np.array(tokens, dtype=np.int32))
        return self._generator.get_logits()

    def step(self, token: int) -> np.ndarray:
        return self.prefill([token])

    def rewind(self, position: int) -> None:
        self._generator.rewind_to(position)
