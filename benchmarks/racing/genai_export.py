"""Exporting with onnxruntime-genai's model builder."""

import runpy
import sys
import tempfile
from pathlib import Path

import onnxruntime_genai.models
import transformers.modeling_utils  # noqa: F401  (imported here to keep it out of the export time)

from benchmarks.racing.course import Course


def export(course: Course, folder: Path, *, precision: str) -> None:
    from transformers import AutoTokenizer

    (builder,) = onnxruntime_genai.models.__path__
    with tempfile.TemporaryDirectory() as scratch:
        course.pretrained().save_pretrained(scratch)
        AutoTokenizer.from_pretrained(course.model).save_pretrained(scratch)
        sys.path.insert(0, builder)
        sys.argv = ["builder", "-i", scratch, "-o", str(folder), "-c", f"{scratch}/cache"]
        sys.argv += ["-p", precision, "-e", "cpu"]
        sys.argv += ["--extra_options", "hf_token=false", "prune_lm_head=true"]
        runpy.run_path(f"{builder}/builder.py", run_name="__main__")
