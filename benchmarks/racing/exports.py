"""Exporting a contestant in a process of its own, and keeping the result."""

import json
import os
import shutil
from pathlib import Path

from benchmarks.racing.contestants import Contestant
from benchmarks.racing.course import Course

RECORD = "export.json"


def export(contestant: Contestant, course: Course, folder: Path) -> None:
    """Fills the folder. The record is written last, so a folder that has one is complete."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    exporter = contestant.module("export")
    start = _cpu_seconds()
    exporter.export(course, folder, **contestant.export_options)
    record = {
        "export_seconds": _cpu_seconds() - start,
        "file_bytes": sum(file.stat().st_size for file in folder.glob("model.*")),
    }
    (folder / RECORD).write_text(json.dumps(record))


def _cpu_seconds() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system
