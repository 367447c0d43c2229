"""The language model as people ship it, quantised and long, against llama.cpp."""

import math
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.figures import Cell, Goal, Section, Table, at_least, at_most, least
from benchmarks.racing.contestants import QUANTISED
from benchmarks.racing.course import SCORED, Course
from benchmarks.racing.heats import Results, entered, time_prefills, time_steps
from benchmarks.racing.lanes import Lane, Racer
from benchmarks.settings import Settings

MB = 1e6
_THREADS = {1: "one thread", 2: "two threads"}
_PEERS = {"int8": "llama.cpp Q8_0", "int4": "llama.cpp Q4_0"}


def run(settings: Settings) -> Section:
    course = Course(settings.model, 2 * settings.max_length, settings.chunk)
    positions = (settings.early, settings.late, settings.last)
    with entered(QUANTISED, course, settings) as (lanes, results, notes):
        _time(lanes, course, positions, settings, results)
        _score(lanes, course.passages(SCORED, 4, settings.scored), results)
    labels = [*(f"at {position:,}" for position in positions), "prefill"]
    tables = [_speed(results, labels, threads, settings) for threads in _THREADS]
    return Section((_sizes(results, settings), *tables), _goals(results, labels), tuple(notes))


def _time(
    lanes: dict[str, Lane],
    course: Course,
    positions: tuple[int, ...],
    settings: Settings,
    results: Results,
) -> None:
    (text,) = course.passages(SCORED, 1, course.max_length).tolist()
    for asked in [lane.ask(Racer.prefill, text[: settings.last]) for lane in lanes.values()]:
        asked.result()
    for name, lane in lanes.items():
        results[name]["resident"], _ = lane.ask(Racer.memory).result()

    def note(label: str, threads: int, times: dict[str, float]) -> None:
        for name, seconds in times.items():
            results[name][f"{label}, {threads}"] = seconds

    # A cache can go back but not forward, so the last position comes first.
    for position in reversed(positions):
        for threads in _THREADS:
            for lane in lanes.values():
                lane.ask(Racer.use_threads, threads, position).result()
            note(f"at {position:,}", threads, time_steps(lanes, text, position, settings.rounds))
    for threads in reversed(_THREADS):
        for lane in lanes.values():
            lane.ask(Racer.use_threads, threads, 0).result()
        note("prefill", threads, time_prefills(lanes, text[: settings.late], settings.rounds))


@torch.no_grad()
def _score(lanes: dict[str, Lane], passages: torch.Tensor, results: Results) -> None:
    model = next(iter(lanes.values())).course.pretrained()
    with tempfile.TemporaryDirectory() as folder:
        np.save(exact := Path(folder, "exact.npy"), model(passages).logits.log_softmax(-1).numpy())
        asked = {n: lane.ask(Racer.loss, passages.tolist(), exact) for n, lane in lanes.items()}
        for name, loss in asked.items():
            results[name]["divergence"], results[name]["agreement"] = loss.result()


def _sizes(results: Results, settings: Settings) -> Table:
    rows: dict[str, dict[str, Cell]] = {
        name: {
            "KL divergence, nats": figures["divergence"],
            "same top token, %": 100 * figures["agreement"],
            "file, MB": figures["file_bytes"] / MB,
            f"resident at {settings.last:,}, MB": figures["resident"] / MB,
            "export, CPU-s": figures["export_seconds"],
        }
        for name, figures in results.items()
    }
    return Table(f"Loss on {4 * settings.scored:,} tokens, and size:", "Contestant", rows)


def _speed(results: Results, labels: list[str], threads: int, settings: Settings) -> Table:
    rows: dict[str, dict[str, Cell]] = {
        name: {label: 1e3 * figures[f"{label}, {threads}"] for label in labels[:-1]}
        | {f"prefill of {settings.late:,}, s": figures[f"prefill, {threads}"]}
        for name, figures in results.items()
    }
    return Table(f"ms a token on {_THREADS[threads]}, by position:", "Contestant", rows)


def _goals(results: Results, labels: list[str]) -> tuple[Goal, ...]:
    def best(prefix: str, key: str) -> float:
        return least(figures[key] for name, figures in results.items() if name.startswith(prefix))

    def ratio(ours: str, peer: str, key: str) -> float:
        return results.get(f"multientry {ours}", {}).get(key, math.nan) / best(peer, key)

    goals = []
    for bits, peer in _PEERS.items():
        ours = f"{bits}, float16 cache"
        goals += [
            at_most(f"{bits}: {key}, ours / llama.cpp", 1, ratio(ours, peer, key))
            for key in ("divergence", "file_bytes", "resident")
        ]
        for label, bound in zip(labels, (1.5, 1.2, 1, 2), strict=True):
            gains = {words: 1 / ratio(ours, peer, f"{label}, {n}") for n, words in _THREADS.items()}
            goals.append(at_least(f"{bits}: time {label}, llama.cpp / ours", bound, gains))
    calibrated = ratio("int4, calibrated", _PEERS["int4"], "divergence")
    return (*goals, at_most("int4, calibrated: divergence, ours / llama.cpp", 0.65, calibrated))
