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
    export_options: dict[str, Any] = Factory(dict)
    needs: tuple[str, ...] = ()
    run_options: dict[str, Any] = Factory(dict)

    def missing(self) -> list[str]:
        return [name for name in self.needs if not importlib.util.find_spec(name)]

    def module(self, role: str) -> ModuleType:
        return importlib.import_module(f"benchmarks.racing.{self.family}_{role}")

    def folder(self, course: Course, cache: Path) -> Path:
        race = f"{course.model}-{course.max_length}-{course.chunk}"
        return cache.joinpath(*(re.sub(r"\W+", "-", name).strip("-") for name in (race, self.name)))


_GENAI = ("onnxruntime_genai", "onnx_ir")
_LLAMA = ("gguf", "llama_cpp")
_HALF = {"cache": "float16"}

FLOAT32 = (
    Contestant("eager", "eager"),
    Contestant("stock", "stock", {"wired": False}),
    Contestant("hand-wired", "stock", {"wired": True}),
    Contestant("genai", "genai", {"precision": "fp32"}, _GENAI),
    Contestant("multientry", "ours"),
    Contestant("multientry caller", "ours", {"state": "caller"}),
)
QUANTISED = (
    Contestant("genai int8", "genai", {"precision": "int8"}, _GENAI),
    Contestant("llama.cpp Q8_0", "llama", {"kind": "Q8_0"}, _LLAMA, {"flash": False}),
    Contestant("llama.cpp Q8_0, flash", "llama", {"kind": "Q8_0"}, _LLAMA, {"flash": True}),
    Contestant("multientry int8", "ours", {"quantize": "int8"}),
    Contestant("multientry int8, float16 cache", "ours", {"quantize": "int8", **_HALF}),
    Contestant("multientry int8, int8 cache", "ours", {"quantize": "int8", "cache": "int8"}),
    Contestant("genai int4", "genai", {"precision": "int4"}, _GENAI),
    Contestant("llama.cpp Q4_0", "llama", {"kind": "Q4_0"}, _LLAMA, {"flash": False}),
    Contestant("llama.cpp Q4_0, flash", "llama", {"kind": "Q4_0"}, _LLAMA, {"flash": True}),
    Contestant("multientry int4, float16 cache", "ours", {"quantize": "int4", **_HALF}),
    Contestant(
        "multientry int4, calibrated", "ours", {"quantize": "int4", "calibrates": True, **_HALF}
    ),
)
