"""The events of a race. What is timed runs alone; the rest runs on every core."""

import os
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from benchmarks.racing import exports
from benchmarks.racing.contestants import Contestant
from benchmarks.racing.course import Course
from benchmarks.racing.lanes import Lane, Racer, worker
from benchmarks.settings import Settings

_TURN = 4

Results = dict[str, dict[str, Any]]


@contextmanager
def entered(
    contestants: Sequence[Contestant], course: Course, settings: Settings
) -> Iterator[tuple[dict[str, Lane], Results, list[str]]]:
    """Each contestant's lane and the figures of its export, and why the absent ones are absent."""
    entrants = [contestant for contestant in contestants if settings.keeps(contestant.name)]
    notes = [f"{c.name} needs {', '.join(c.missing())}." for c in entrants if c.missing()]
    results = _exported([c for c in entrants if not c.missing()], course, settings, notes)
    with ExitStack() as stack:
        lanes = {}
        for c in (contestant for contestant in entrants if contestant.name in results):
            lanes[c.name] = Lane(c, course, c.folder(course, settings.cache), settings.isolated)
            stack.callback(lanes[c.name].close)
        for lane in lanes.values():
            lane.loaded.result()
        yield lanes, results, notes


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


def time_steps(
    lanes: dict[str, Lane], text: list[int], position: int, rounds: int
) -> dict[str, float]:
    """The median seconds of a token, at a position that every cache has reached."""
    times: dict[str, list[float]] = {name: [] for name in lanes}
    for _ in range(rounds):
        for name, lane in lanes.items():
            # The first token of a turn may also pay for the rewind.
            times[name] += lane.ask(Racer.steps, position, text[position:][:_TURN]).result()[1:]
    return {name: statistics.median(each) for name, each in times.items()}


def time_prefills(lanes: dict[str, Lane], tokens: list[int], rounds: int) -> dict[str, float]:
    """The least seconds to fill an empty cache, in up to two tries."""
    tries = [
        {name: lane.ask(Racer.prefill, tokens).result() for name, lane in lanes.items()}
        for _ in range(min(rounds, 2))
    ]
    return {name: min(each[name] for each in tries) for name in lanes}
