"""Timing llama.cpp with its own llama-bench, as it has no Python binding here to take turns."""

import json
import statistics
import subprocess
from pathlib import Path

from benchmarks.settings import Settings


def times(folder: Path, settings: Settings) -> dict[str, float]:
    """Seconds a token early and late, and for the prefill."""
    depths = f"{settings.early},{settings.late}"
    early, late = _bench(folder, "-p", "0", "-n", "8", "-d", depths, "-r", "7")
    (prefill,) = _bench(folder, "-p", str(settings.late), "-n", "0", "-r", "1", "--no-warmup")
    return {"early": early / 8, "late": late / 8, "prefill": prefill}


def _bench(folder: Path, *options: str) -> list[float]:
    command = ["llama-bench", "-m", str(folder / "model.gguf"), "-t", "1", "-o", "json", *options]
    # Flash attention is its faster way on a CPU.
    result = subprocess.run([*command, "-fa", "1"], check=True, capture_output=True)
    return [statistics.median(test["samples_ns"]) / 1e9 for test in json.loads(result.stdout)]
