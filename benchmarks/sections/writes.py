"""One row of a cache, in every spelling, at three sizes."""

import math

from benchmarks import programs
from benchmarks.figures import Section, Table, at_least, at_most, least
from benchmarks.settings import Settings
from benchmarks.spellings import SPELLINGS, empty, on_cache
from benchmarks.timing import medians
from benchmarks.workloads import cache_size

Rows = dict[str, dict[str, float]]


def run(settings: Settings) -> Section:
    sizes = settings.cache_rows
    nothing = programs.ours(on_cache(empty, sizes[0])).bare
    rows: dict[int, Rows] = {size: {} for size in sizes}
    scratch, file_bytes = {}, {}
    for name in filter(settings.keeps, SPELLINGS):
        calls = {(0, "empty"): nothing}
        for size in sizes:
            workload = on_cache(SPELLINGS[name], size)
            ours = programs.ours(workload)
            calls[size, "multientry"] = ours.bare
            calls[size, "eager"] = programs.eager(workload)
            calls |= {(size, key): call for key, call in programs.stock(workload, settings).items()}
            scratch[size, name] = max(ours.scratch.values())
            file_bytes[size, name] = ours.file_bytes
        times = medians(calls, settings.rounds)
        for size in sizes:
            own = {key: 1e6 * seconds for (at, key), seconds in times.items() if at in (0, size)}
            rows[size][name] = _row(own) | {"scratch, bytes": scratch[size, name]}
    small, middle, _ = (rows[size] for size in sizes)
    at = cache_size(sizes[1])
    return Section(
        tuple(
            Table(f"A cache of {cache_size(size)}, µs a call:", cache_size(size), rows[size])
            for size in sizes
        ),
        (
            at_most(
                f"Write: time at {at} / at {cache_size(sizes[0])}",
                1.5,
                {
                    name: row["multientry"] / small[name]["multientry"]
                    for name, row in middle.items()
                },
            ),
            at_least(
                f"Write at {at}: stock's default / ours",
                100,
                _column(middle, "default / ours", without="read of a row"),
            ),
            at_most(f"Write at {at}: ours / an empty method", 2, _column(middle, "ours / empty")),
            at_least(
                "Write: stock at its best / ours",
                1,
                {
                    f"{name}, {cache_size(size)}": ratio
                    for size in sizes
                    for name, ratio in _column(rows[size], "best / ours").items()
                },
            ),
            at_most(
                "Write and reset_state: scratch, KiB",
                64,
                {name: nbytes / 1024 for (_, name), nbytes in scratch.items()},
            ),
            at_most(
                f"File with a {at} cache of zeros, KiB",
                256,
                {name: file_bytes[sizes[1], name] / 1024 for name in middle},
            ),
        ),
    )


def _row(times: dict[str, float]) -> dict[str, float]:
    ours, default = times["multientry"], times.get("default", math.nan)
    best = least(times[key] for key in programs.STOCK_OPTIONS if key in times)
    return {
        "multientry": ours,
        "eager": times["eager"],
        "stock default": default,
        "stock best": best,
        "default / ours": default / ours,
        "best / ours": best / ours,
        "ours / empty": ours / times["empty"],
    }


def _column(rows: Rows, column: str, without: str = "") -> dict[str, float]:
    """Leaves out the spellings that stock cannot run."""
    return {n: row[column] for n, row in rows.items() if n != without and row[column] > 0}
