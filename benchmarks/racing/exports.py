"""Exporting a contestant, and keeping the result."""

import io
import json
import shutil
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from benchmarks.machine import cpu_seconds
from benchmarks.racing.contestants import Contestant
from benchmarks.racing.course import Course

_RECORD = "export.json"


def kept(contestant: Contestant, folder: Path) -> dict[str, float] | None:
    """The record of a peer's earlier export. Ours is always made anew, since it is under test."""
    if contestant.family == "ours" or not (folder / _RECORD).exists():
        return None
    return json.loads((folder / _RECORD).read_text())


def export(contestant: Contestant, course: Course, folder: Path) -> dict[str, float]:
    """Fills the folder. The record is written last, so a folder that has one is complete."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    record: dict[str, float] = {}
    if contestant.family != "eager":
        exporter = contestant.module("export")
        start = cpu_seconds()
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            record = exporter.export(course, folder, **contestant.export_options) or {}
        record["export_seconds"] = cpu_seconds() - start
        record["file_bytes"] = sum(file.stat().st_size for file in folder.glob("model.*"))
    (folder / _RECORD).write_text(json.dumps(record))
    return record
