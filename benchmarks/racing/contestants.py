"""Who races. Each is a pair of modules: NAME_export.py and NAME_runner.py."""

import importlib
import re
from pathlib import Path
from types import ModuleType
from typing import Any

from attrs import Factory, frozen

from benchmarks.racing.course import Course


@frozen
class Contestant:
    name: str
    family: str
    precision: str = "fp32"
    export_options: dict[str, Any] = Factory(dict)
    needs: tuple[str, ...] = ()

    @property
    def is_peer(self) -> bool:
        """A peer's export is kept between races. Ours is made anew, since it is under test."""
        return self.family != "ours"

    def module(self, role: str) -> ModuleType:
        return importlib.import_module(f"benchmarks.racing.{self.family}_{role}")

    def folder(self, course: Course, cache: Path) -> Path:
        model = re.sub(r"\W+", "-", course.model).strip("-")
        return cache / f"{model}-{course.max_length}-{course.chunk}" / self.name


_GENAI = ("onnxruntime_genai", "onnx_ir")
_LLAMA = ("gguf", "llama-quantize")

CONTESTANTS = {
    contestant.name: contestant
    for contestant in (
        Contestant("eager", "eager"),
        Contestant("multientry", "ours"),
        Contestant("stock", "stock", export_options={"wired": False}),
        Contestant("hand-wired", "stock", export_options={"wired": True}),
        Contestant("genai", "genai", "fp32", {"precision": "fp32"}, _GENAI),
        Contestant("llama.cpp", "llama", "fp32", {"kind": "F32"}, _LLAMA),
        Contestant("multientry-int8", "ours", "8-bit", {"quantize": "int8"}),
        Contestant("genai-int8", "genai", "8-bit", {"precision": "int8"}, _GENAI),
        Contestant("llama.cpp-q8", "llama", "8-bit", {"kind": "Q8_0"}, _LLAMA),
        Contestant("multientry-int4", "ours", "4-bit", {"quantize": "int4"}),
        Contestant("genai-int4", "genai", "4-bit", {"precision": "int4"}, _GENAI),
        Contestant("llama.cpp-q4", "llama", "4-bit", {"kind": "Q4_0"}, _LLAMA),
        Contestant("multientry-caller", "ours", "fp32", {"state": "caller"}),
    )
}
