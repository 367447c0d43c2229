"""Exporting with multientry's recipe."""

from pathlib import Path
from typing import Any

from benchmarks.racing.course import Course
from multientry.recipes import causal_lm


def export(course: Course, folder: Path, **options: Any) -> dict[str, float]:
    builder = causal_lm(course.pretrained(), course.max_length, chunk=course.chunk)
    program = builder.export(**options)
    program.save(folder / "model.pte")
    return {"scratch_bytes": program.costs["prefill"].scratch}
