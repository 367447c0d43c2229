"""A real language model in float32: against eager, stock, the hand-wired kernels and genai."""

import math
from collections import defaultdict
from typing import Any

from benchmarks.figures import Goal, Section, Table, at_least, at_most
from benchmarks.racing.contestants import FLOAT32
from benchmarks.racing.course import SCORED, Course
from benchmarks.racing.heats import Results, entered, time_prefills, time_steps
from benchmarks.racing.lanes import Lane, Racer
from benchmarks.settings import Settings
from benchmarks.timing import read_bandwidth

MB = 1e6
SESSIONS = 8


def run(settings: Settings) -> Section:
    course = Course(settings.model, settings.max_length, settings.chunk)
    weights, state = _sizes(course)
    before = read_bandwidth(weights, settings.rounds)
    with entered(FLOAT32, course, settings) as (lanes, raw, notes):
        _measure(lanes, course.passages(SCORED, 1, course.max_length)[0].tolist(), settings, raw)
    bandwidth = max(before, read_bandwidth(weights, settings.rounds))
    results: Results = {name: _or_nan(figures) for name, figures in raw.items()}
    facts = (
        f"{course.model} has {weights / MB:,.0f} MB of weights in float32, and "
        f"{state / MB:,.0f} MB of state. One thread read {bandwidth / 1e9:.1f} GB/s from memory, "
        f"so reading the weights once takes {1e3 * weights / bandwidth:.1f} ms."
    )
    return Section(
        (_speed(results, settings), _size(results)),
        _goals(defaultdict(lambda: _or_nan({}), results), weights, state, settings),
        (facts, *notes),
    )


def _measure(lanes: dict[str, Lane], text: list[int], settings: Settings, results: Results) -> None:
    prompt = text[: settings.early]
    asked = {n: lane.ask(Racer.greedy, prompt, settings.generated) for n, lane in lanes.items()}
    found: dict[str, dict[str, Any]] = {
        "tokens": {name: tokens.result() for name, tokens in asked.items()},
        "early": time_steps(lanes, text, settings.early, settings.rounds),
        "prefill": time_prefills(lanes, text[: settings.late], settings.rounds),
        "late": time_steps(lanes, text, settings.late, settings.rounds),
    }
    for name, lane in lanes.items():
        results[name] |= {label: figures[name] for label, figures in found.items()}
        results[name]["resident"], results[name]["peak"] = lane.ask(Racer.memory).result()
        if lane.contestant.export_options.get("state") == "caller":
            results[name]["sessions"] = lane.ask(Racer.memory_of_sessions, SESSIONS).result()


def _or_nan(figures: dict[str, Any]) -> dict[str, Any]:
    return defaultdict(lambda: math.nan, figures)


def _sizes(course: Course) -> tuple[int, int]:
    model = course.pretrained()
    layers = model(**model.dummy_inputs, use_cache=True).cache.layers
    row = sum(layer.keys[0, :, 0].nbytes + layer.values[0, :, 0].nbytes for layer in layers)
    return sum(weight.nbytes for weight in model.parameters()), row * course.max_length


def _same_tokens(figures: dict[str, Any], eager: dict[str, Any]) -> float:
    """How many greedy tokens come before the first that is not eager's."""
    if "tokens" not in figures:
        return math.nan
    same = [ours == theirs for ours, theirs in zip(figures["tokens"], eager["tokens"], strict=True)]
    return [*same, False].index(False)


def _speed(results: Results, settings: Settings) -> Table:
    eager = results["eager"]
    rows = {
        name: {
            f"at {settings.early:,}": 1e3 * figures["early"],
            f"at {settings.late:,}": 1e3 * figures["late"],
            "early / eager": figures["early"] / eager["early"],
            "late / eager": figures["late"] / eager["late"],
            f"prefill of {settings.late:,}, s": figures["prefill"],
            f"same tokens, of {settings.generated}": _same_tokens(figures, eager),
        }
        for name, figures in results.items()
    }
    return Table("ms a token, by position:", "Contestant", rows)


def _size(results: Results) -> Table:
    rows = {
        name: {
            "export, CPU-s": figures["export_seconds"],
            "file, MB": figures["file_bytes"] / MB,
            "resident, MB": figures["resident"] / MB,
            "peak, MB": figures["peak"] / MB,
        }
        for name, figures in results.items()
    }
    return Table("Export, and memory over that of the imports:", "Contestant", rows)


def _goals(results: Results, weights: int, state: int, settings: Settings) -> tuple[Goal, ...]:
    ours, caller = results["multientry"], results["multientry caller"]

    def ratios(first: str, second: str) -> dict[str, float]:
        positions = {"early": settings.early, "late": settings.late}
        return {f"at {p:,}": results[first][k] / results[second][k] for k, p in positions.items()}

    tokens = _same_tokens(ours, results["eager"])
    prefill = ours["prefill"] / results["genai"]["prefill"]
    export = ours["export_seconds"] / results["stock"]["export_seconds"]
    return (
        at_least("Race: greedy tokens that are those of transformers", settings.generated, tokens),
        at_least("Time a token: stock / ours", 5, ratios("stock", "multientry")),
        at_least("Time a token: hand-wired / ours", 1, ratios("hand-wired", "multientry")),
        at_least("Time a token: onnxruntime-genai / ours", 1, ratios("genai", "multientry")),
        at_most(
            "Time a token: caller state / shared state",
            1.1,
            ratios("multientry caller", "multientry"),
        ),
        at_most("Prefill: ours / onnxruntime-genai", 1, prefill),
        at_most("Prefill: scratch, MB", 64, ours["scratch_bytes"] / MB),
        at_most("File / weights", 1.05, ours["file_bytes"] / weights),
        at_most("Resident memory / weights and state", 1.2, ours["resident"] / (weights + state)),
        at_most(
            f"Memory of {SESSIONS} sessions / weights and {SESSIONS} states",
            1.2,
            caller["sessions"] / (weights + SESSIONS * state),
        ),
        at_most("Export of the language model: ours / stock", 0.333, export),
    )
