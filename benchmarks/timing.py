"""Timing calls so that a noisy machine slows all contestants alike."""

import gc
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

Key = TypeVar("Key")
Call = Callable[[], Any]


@torch.inference_mode()
def samples(calls: Mapping[Key, Call], rounds: int, turn: float = 0.004) -> dict[Key, list[float]]:
    """The seconds of each single call. In each round, each contestant runs for `turn` seconds.

    The first call of a turn finds the processor's caches filled by another contestant, so it
    counts only if it is too long for that to matter. A contestant whose calls are longer than a
    turn sits out rounds once it has three samples and has had its share of the time.
    """
    times: dict[Key, list[float]] = {key: [] for key in calls}
    for call in calls.values():
        call()
    gc.disable()
    try:
        for finished in range(rounds):
            for key, call in calls.items():
                if len(times[key]) >= 3 and sum(times[key]) > 2 * turn * (finished + 1):
                    continue
                taken: list[float] = []
                end = time.perf_counter() + turn
                while (start := time.perf_counter()) < end or not taken:
                    call()
                    taken.append(time.perf_counter() - start)
                times[key] += taken[1:] or taken
    finally:
        gc.enable()
    return times


def medians(calls: Mapping[Key, Call], rounds: int, turn: float = 0.004) -> dict[Key, float]:
    return {key: float(np.median(times)) for key, times in samples(calls, rounds, turn).items()}


@torch.inference_mode()
def cpu_seconds(
    calls: Mapping[Key, Call], rounds: int = 5, turn: float = 0.002
) -> dict[Key, float]:
    """The least CPU time of each call, which other processes disturb less than the clock's."""
    times: dict[Key, list[float]] = {key: [] for key in calls}
    for _ in range(rounds):
        for key, call in calls.items():
            end, count = time.process_time() + turn, 0
            while (start := time.process_time()) < end or count < 2:
                call()
                times[key].append(time.process_time() - start)
                count += 1
    return {key: min(taken) for key, taken in times.items()}


def read_bandwidth(nbytes: int, rounds: int) -> float:
    """Bytes a second that one thread reads from memory, with the fastest of three kernels."""
    data = torch.ones(max(nbytes // 4096, 1), 1024)
    row = torch.ones(1024)
    calls: dict[str, Call] = {"sum": data.sum, "mv": lambda: data.mv(row), "max": data.numpy().max}
    return data.nbytes / min(min(times) for times in samples(calls, rounds).values())
