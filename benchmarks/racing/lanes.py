"""A contestant in a process of its own, where its memory can be told from the others'."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

from benchmarks.machine import prepare_process, resident_bytes
from benchmarks.racing.contestants import Contestant
from benchmarks.racing.course import Course, Runner


def worker(isolated: bool) -> Executor:
    if not isolated:
        return ThreadPoolExecutor(1)
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare_process)


class Lane:
    """The handle on a `Racer` in its worker."""

    def __init__(self, contestant: Contestant, course: Course, folder: Path, isolated: bool):
        self.contestant, self.course = contestant, course
        self._worker = worker(isolated)
        self.loaded = self._worker.submit(_enter, contestant, course, folder)

    def ask(self, task: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Starts a method of `Racer`."""
        return self._worker.submit(_run, self.contestant.name, task, *arguments)

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)


class Racer:
    def __init__(self, contestant: Contestant, course: Course, folder: Path) -> None:
        module = contestant.module("runner")
        self._imports = resident_bytes()
        self._runner: Runner = module.Runner(course, folder, **contestant.run_options)

    def prefill(self, tokens: Sequence[int]) -> float:
        """The seconds to fill an empty cache."""
        self._runner.rewind(0)
        start = time.perf_counter()
        self._runner.prefill(tokens)
        return time.perf_counter() - start

    def steps(self, position: int, tokens: Sequence[int]) -> list[float]:
        """The seconds for each token, from a position that the cache has reached."""
        self._runner.rewind(position)
        times = []
        for token in tokens:
            start = time.perf_counter()
            self._runner.step(token)
            times.append(time.perf_counter() - start)
        return times

    def greedy(self, prompt: Sequence[int], count: int) -> list[int]:
        self._runner.rewind(0)
        tokens = [int(np.asarray(self._runner.prefill(prompt)).argmax())]
        while len(tokens) < count:
            tokens.append(int(np.asarray(self._runner.step(tokens[-1])).argmax()))
        return tokens

    def use_threads(self, count: int, position: int) -> None:
        runner: Any = self._runner
        runner.rewind(position)
        runner.use_threads(count)
        # Anything that a runner puts off until the next call is done before the timing.
        runner.prefill([0, 0])

    def loss(self, passages: list[list[int]], exact: Path) -> tuple[float, float]:
        """The mean KL divergence from these log probabilities, and the share of same top tokens."""
        losses = []
        for tokens, expected in zip(passages, np.load(exact, mmap_mode="r"), strict=True):
            self._runner.rewind(0)
            for token, logs in zip(tokens, expected, strict=True):
                own = log_softmax(np.asarray(self._runner.step(token), np.float64).flatten())
                losses.append((np.exp(logs) @ (logs - own), logs.argmax() == own.argmax()))
        divergence, agreement = np.mean(losses, 0).tolist()
        return divergence, agreement

    def memory(self) -> tuple[int, int]:
        """The bytes resident now and at their peak, over those of the imports."""
        return resident_bytes() - self._imports, resident_bytes(peak=True) - self._imports

    def memory_of_sessions(self, count: int) -> int:
        """The bytes resident with this many sessions of ours, each of which has run."""
        import torch

        runner: Any = self._runner
        forks = [runner.session.fork() for _ in range(count - 1)]
        for fork in forks:
            fork.step(torch.tensor([[0]]))
        return self.memory()[0]


_RACERS: dict[str, Racer] = {}


def _enter(contestant: Contestant, course: Course, folder: Path) -> None:
    _RACERS[contestant.name] = Racer(contestant, course, folder)


def _run(name: str, task: Callable[..., Any], *arguments: Any) -> Any:
    return task(_RACERS[name], *arguments)
