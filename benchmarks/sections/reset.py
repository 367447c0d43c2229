"""Setting a cache back to zeros."""

from typing import Any

import multientry
from benchmarks import programs
from benchmarks.figures import Section, Table, at_least, at_most, least
from benchmarks.settings import Settings
from benchmarks.timing import medians
from benchmarks.workloads import Cache, Workload, cache_size


def run(settings: Settings) -> Section:
    rows = {cache_size(size): _row(size, settings) for size in settings.cache_rows}
    return Section(
        (Table("µs a call:", "Cache", rows),),
        (
            at_most(
                "Reset: ours / eager's `zero_()`",
                1.5,
                {size: row["ours / eager"] for size, row in rows.items()},
            ),
            at_least(
                "Reset: stock at its best / ours",
                1,
                {size: row["best / ours"] for size, row in rows.items()},
            ),
        ),
    )


def _zero(s: Any) -> None:
    s.cache.zero_()


def _row(size: int, settings: Settings) -> dict[str, float]:
    workload = Workload(f"reset-{size}", lambda: Cache(size, _zero), ())
    builder = multientry.Builder(workload.module())
    builder.share("cache")
    builder.reset("step")
    ours = programs.ours(workload, builder=builder)
    stock = programs.stock(workload, settings)
    calls = {"multientry": ours.bare, "eager": workload.module().cache.zero_, **stock}
    times = {key: 1e6 * t for key, t in medians(calls, settings.rounds, turn=0.03).items()}
    best = least(times[key] for key in stock)
    return {
        "multientry": times["multientry"],
        "eager": times["eager"],
        "stock best": best,
        "ours / eager": times["multientry"] / times["eager"],
        "best / ours": best / times["multientry"],
        "scratch, bytes": ours.scratch["step"],
    }
