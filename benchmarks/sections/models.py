"""A streaming LSTM, causal convolutions, and attention over a cache."""

import math

import numpy as np

from benchmarks import programs, workloads
from benchmarks.figures import Cell, Section, Table, at_least
from benchmarks.settings import Settings
from benchmarks.timing import samples
from multientry import recipes


def run(settings: Settings) -> Section:
    rows: dict[str, dict[str, Cell]] = {}
    speedups = {}
    for name, workload in workloads.models(settings).items():
        ours = {name: programs.ours(workload).bare}
        module = workload.module()
        if hasattr(module, "whole"):
            builder = recipes.streaming(module.whole(), chunk=16)
            ours[f"{name}, by the recipe"] = programs.ours(workload, builder=builder).bare
        stock = programs.stock(workload, settings)
        calls = {**ours, "eager": programs.eager(workload), **stock}
        times = {
            key: 1e6 * np.percentile(taken, [50, 99])
            for key, taken in samples(calls, 3 * settings.rounds, turn=0.015).items()
        }
        best = min(stock, key=lambda key: times[key][0], default="none is right")
        theirs = times.get(best, (math.nan, math.nan))
        for key in ours:
            speedups[key] = theirs[0] / times[key][0]
            rows[key] = {
                "multientry": times[key][0],
                "its p99": times[key][1],
                "eager": times["eager"][0],
                "eager's p99": times["eager"][1],
                "stock best": theirs[0],
                "stock's p99": theirs[1],
                "stock's options": best,
                "eager / ours": times["eager"][0] / times[key][0],
                "best / ours": speedups[key],
            }
    return Section(
        (Table("µs a call, the median and the 99th percentile:", "Model", rows),),
        (at_least("Small models: stock at its best / ours", 1, speedups),),
    )
