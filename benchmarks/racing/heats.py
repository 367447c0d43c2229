"""The order of events in the race. What is timed runs alone; the rest runs on every core."""

import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.racing import exports
from benchmarks.racing.contestants import CONTESTANTS, Contestant
from benchmarks.racing.course import Course
from benchmarks.racing.lanes import Lane, Racer, worker
from benchmarks.settings import Settings

SESSIONS = 8
_TURN = 4

Results = dict[str, dict[str, Any]]


def race(course: Course, settings: Settings) -> tuple[Results, list[str]]:
    """Each contestant's raw figures, and why the absent ones are absent."""
    entrants = [contestant for contestant in CONTESTANTS if settings.keeps(contestant.name)]
    notes = [f"{c.name} needs {', '.join(c.missing())}." for c in entrants if c.missing()]
    results = _exported([c for c in entrants if not c.missing()], course, settings, notes)
    entrants = [contestant for contestant in entrants if contestant.name in results]
    with ExitStack() as stack:
        lanes = {}
        for c in entrants:
            lanes[c.name] = Lane(c, course, c.folder(course, settings.cache), settings.isolated)
            stack.callback(lanes[c.name].close)
        text = _text(course, settings.late + settings.scored + _TURN)
        for lane in lanes.values():
            lane.loaded.result()
        _time(lanes, text, settings, results)
        _weigh(lanes, results)
        _score(lanes, text[: settings.scored + 1], results)
    return results, notes


def _exported(
    entrants: Sequence[Contestant], course: Course, settings: Settings, notes: list[str]
) -> Results:
    def record(contestant: Contestant) -> dict[str, float]:
        folder = contestant.folder(course, settings.cache)
        if (kept := exports.kept(contestant, folder)) is not None:
            return kept
        with worker(settings.isolated) as process:
            return process.submit(exports.export, contestant, course, folder).result()

    results: Results = {}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 2) if settings.isolated else 1) as pool:
        for name, future in [(c.name, pool.submit(record, c)) for c in entrants]:
            if error := future.exception():
                notes.append(f"{name} did not export: `{repr(error)[:300]}`")
            else:
                results[name] = future.result()
    return results


def _text(course: Course, count: int) -> list[int]:
    """Prose that every Python has: its language reference, on objects and types."""
    prose = " ".join(f"{topics['objects']} {topics['types']}".split())
    return AutoTokenizer.from_pretrained(course.model).encode(prose[: 12 * count])[:count]


def _time(lanes: dict[str, Lane], text: list[int], settings: Settings, results: Results) -> None:
    prompt = text[: settings.early]
    asked = {n: lane.ask(Racer.greedy, prompt, settings.generated) for n, lane in lanes.items()}
    for name, tokens in asked.items():
        results[name]["tokens"] = tokens.result()
    _steps(lanes, "early", settings.early, text, settings.rounds, results)
    prefills: dict[str, list[float]] = {name: [] for name in lanes}
    for repeat in range(min(settings.rounds, 3)):
        for name, lane in lanes.items():
            if repeat == 0 or name in ("multientry", "genai", "hand-wired"):
                prefills[name].append(lane.ask(Racer.prefill, text[: settings.late]).result())
    for name, times in prefills.items():
        results[name]["prefill"] = statistics.median(times)
    _steps(lanes, "late", settings.late, text, settings.rounds, results)


def _steps(
    lanes: dict[str, Lane],
    label: str,
    position: int,
    text: list[int],
    rounds: int,
    results: Results,
) -> None:
    times: dict[str, list[float]] = {name: [] for name in lanes}
    for _ in range(rounds):
        for name, lane in lanes.items():
            # The first token of a turn may also pay for the rewind.
            times[name] += lane.ask(Racer.steps, position, text[position:][:_TURN]).result()[1:]
    for name in lanes:
        results[name][label] = statistics.median(times[name])


def _weigh(lanes: dict[str, Lane], results: Results) -> None:
    for name, lane in lanes.items():
        results[name]["resident"], results[name]["peak"] = lane.ask(Racer.memory).result()
        if lane.contestant.export_options.get("state") == "caller":
            results[name]["sessions"] = lane.ask(Racer.memory_of_sessions, SESSIONS).result()


def _score(lanes: dict[str, Lane], text: list[int], results: Results) -> None:
    """How far the next-token distributions are from eager's in float32."""
    asked = {
        name: lane.ask(Racer.logits, text[:-1])
        for name, lane in lanes.items()
        if name in ("eager", "multientry") or lane.contestant.bits < 32
    }
    reference = torch.from_numpy(asked["eager"].result()).double().log_softmax(1)
    for name, logits in asked.items():
        logs = torch.from_numpy(logits.result()).double().log_softmax(1)
        results[name] |= {
            "perplexity": (-logs[torch.arange(len(logs)), text[1:]]).mean().exp().item(),
            "divergence": (reference.exp() * (reference - logs)).sum(1).mean().item(),
            "agreement": (logs.argmax(1) == reference.argmax(1)).double().mean().item(),
        }
