"""Who races. A family is a pair of modules: FAMILY_export.py and FAMILY_runner.py."""

import importlib
import importlib.util
import re
from pathlib import Path
from types import ModuleType
from typing import Any

from attrs import Factory, frozen

from benchmarks.racing.course import Course


@frozen(eq=False)
class Contestant:
    """`needs` names the modules that it cannot race without."""

    name: str
    family: str
    bits: int = 32
    export_options: dict[str, Any] = Factory(dict)
    needs: tuple[str, ...] = ()

    def missing(self) -> list[str]:
        return [name for name in self.needs if not importlib.util.find_spec(name)]

    def module(self, role: str) -> ModuleType:
        return importlib.import_module(f"benchmarks.racing.{self.family}_{role}")

    def folder(self, course: Course, cache: Path) -> Path:
        race = f"{course.model}-{course.max_length}-{course.chunk}"
        return cache.joinpath(*(re.sub(r"\W+", "-", name).strip("-") for name in (race, self.name)))


_GENAI = ("onnxruntime_genai", "onnx_ir")
_LLAMA = ("gguf", "llama_cpp")

CONTESTANTS = (
    Contestant("eager", "eager"),
    Contestant("stock", "stock", 32, {"wired": False}),
    Contestant("hand-wired", "stock", 32, {"wired": True}),
    Contestant("genai", "genai", 32, {"precision": "fp32"}, _GENAI),
    Contestant("multientry", "ours"),
    Contestant("multientry caller", "ours", 32, {"state": "caller"}),
    Contestant("genai int8", "genai", 8, {"precision": "int8"}, _GENAI),
    Contestant("llama.cpp Q8_0", "llama", 8, {"kind": "Q8_0"}, _LLAMA),
    Contestant("multientry int8", "ours", 8, {"quantize": "int8"}),
    Contestant("genai int4", "genai", 4, {"precision": "int4"}, _GENAI),
    Contestant("llama.cpp Q4_0", "llama", 4, {"kind": "Q4_0"}, _LLAMA),
    Contestant("multientry int4", "ours", 4, {"quantize": "int4"}),
)
