"""Exporting with multientry's recipe."""

from pathlib import Path
from typing import Any

from benchmarks.racing.course import CALIBRATION, Course
from multientry.recipes import causal_lm


def export(
    course: Course, folder: Path, cache: Any = "float32", calibrates: bool = False, **options: Any
) -> dict[str, float]:
    builder = causal_lm(course.pretrained(), course.max_length, chunk=course.chunk, cache=cache)
    program = builder.export(**options, calibration=_calls(course) if calibrates else None)
    program.save(folder / "model.pte")
    return {"scratch_bytes": program.costs["prefill"].scratch}


def _calls(course: Course) -> list[Any]:
    calls: list[Any] = []
    for passage in course.passages(CALIBRATION, 8, course.max_length // 8):
        calls += [("reset",), *(("prefill", part[None]) for part in passage.split(course.chunk))]
    return calls
