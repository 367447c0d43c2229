"""What a session's checks cost, and what it costs for the caller to own the state."""

from benchmarks import programs, workloads
from benchmarks.figures import Section, Table, at_most
from benchmarks.settings import Settings
from benchmarks.spellings import index_copy, on_cache
from benchmarks.timing import medians


def run(settings: Settings) -> Section:
    chosen = {"cache write": on_cache(index_copy, settings.cache_rows[1])}
    rows = {}
    for name, workload in (chosen | workloads.models(settings)).items():
        shared, caller = programs.ours(workload), programs.ours(workload, "caller")
        calls = {"bare": shared.bare, "session": shared.checked, "caller state": caller.checked}
        times = {key: 1e6 * t for key, t in medians(calls, 5 * settings.rounds).items()}
        rows[name] = times | {
            "session / bare": times["session"] / times["bare"],
            "caller / shared": times["caller state"] / times["session"],
        }
    return Section(
        (Table("µs a call:", "Method", rows),),
        (
            at_most(
                "A session's checked call / the bare call",
                1.5,
                {name: row["session / bare"] for name, row in rows.items()},
            ),
            at_most(
                "Small models: caller state / shared state",
                1.1,
                {name: row["caller / shared"] for name, row in rows.items()},
            ),
        ),
    )
