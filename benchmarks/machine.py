"""The machine and this process: threads, clocks and memory. It reads Linux's /proc."""

import logging
import os
import re
import warnings
from importlib.metadata import version
from pathlib import Path


def prepare_process() -> None:
    """One thread for every library, and no chatter. Call it before any program is loaded."""
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TOKENIZERS_PARALLELISM="false")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    import torch

    import multientry

    torch.set_num_threads(1)
    multientry.set_num_threads(1)


def conditions() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = found[1].strip() if found else os.uname().machine
    libraries = ", ".join(f"{n} {version(n)}" for n in ("executorch", "torch", "transformers"))
    return f"One thread of {processor} ({os.cpu_count()} cores); {libraries}."


def cpu_seconds() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def resident_bytes(*, peak: bool = False) -> int:
    field = "VmHWM" if peak else "VmRSS"
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
