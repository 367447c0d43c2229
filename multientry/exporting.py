"""The two forms of `multientry export`, and what they print."""

import math
import os
import shlex
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from multientry.notes import Note
from multientry.state.errors import Error
from multientry.state.files import open_regular
from multientry.terminal import bytes_text, printable


def names_a_model(target: str) -> bool:
    """A name on the Hub has no colon. A Python file with none lacks its builder's name."""
    return os.path.isdir(target) or not (":" in target or target.endswith(".py"))


def export_builder(target: str, output: Path, options: dict[str, Any]) -> None:
    from multientry.inspection.tables import show_costs
    from multientry.targets import find_builder

    builder = find_builder(target)
    start = time.perf_counter()
    with _saying_notes():
        program = builder.export(**options)
    program.save(output)
    show_costs(program.costs)
    _say_written(output, start)


def export_model(
    source: str, output: Path, options: dict[str, Any], model_options: dict[str, Any]
) -> bool:
    """Returns whether the file passed its check."""
    from multientry.lowering.ir.options import Options

    # Bad options are refused before the model takes minutes to load.
    Options(options["backend"], options["state"], options["quantize"])
    calibration = _calibration_text(model_options.pop("calibration", None), options["quantize"])
    from multientry.recipes.commands.export import export_pretrained

    start = time.perf_counter()
    with _saying_notes():
        done = export_pretrained(source, output, model_options, options, calibration, _say_stage)
    _say_written(output, start)
    for path in done.beside:
        _say(f"Wrote {path}.")
    _say_memory(output)
    is_rounded = options["quantize"] or "cache" in model_options
    if not is_rounded:
        verdict = "equal" if done.agrees else "differ from"
        _say(f"Its logits {verdict} eager PyTorch's at {done.positions} positions.")
    else:
        _say(
            f"Its KL divergence from eager PyTorch in float32 is {done.divergence:.2g}, as a mean "
            f"over {done.positions} positions."
        )
    if not (done.agrees or (is_rounded and math.isfinite(done.divergence))):
        return False
    if done.recipe == "encoder_decoder" or not done.beside:
        encode = ", call its encode," * (done.recipe == "encoder_decoder")
        _say(f"Next: open it with multientry.load{encode} and pass it to recipes.generate.")
    else:
        _say(f"Next: multientry chat {shlex.quote(str(output))}")
        if options["state"] == "shared":
            runner = "MultimodalRunner" if done.recipe == "vision_language" else "LLM runner"
            _say(f"In an app, give it and {done.beside[0].name} to ExecuTorch's {runner}.")
    return True


@contextmanager
def _saying_notes() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", Note)
        yield
    for note in dict.fromkeys(str(each.message) for each in caught if each.category is Note):
        _say(f"Note: {' '.join(note.split())}")


def _calibration_text(path: Path | None, quantize: str | None) -> str | None:
    if path is None:
        return None
    if not quantize:
        raise Error("--calibration guides quantisation.", "Add --quantize int8 or int4.")
    with open_regular(path) as file:
        try:
            return file.read().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise Error(f"{path} is not text in UTF-8.", "Save it in that encoding.") from error


def _say_memory(output: Path) -> None:
    from multientry.sessions.loading import read_manifest

    manifest = read_manifest(output)
    # A delegate widens the weights that the file stores in 16 bits.
    widened = sum(
        constant.nbytes
        for constant in manifest.constants
        if constant.dtype in ("float16", "bfloat16")
        and constant.places != ("constant segment",)
        and not manifest.quantize
    )
    parts = {
        "weights": output.stat().st_size + widened,
        "state": sum(block.nbytes for block in manifest.blocks),
        "scratch": max(method.cost.scratch for method in manifest.methods),
    }
    listed = ", ".join(f"{bytes_text(count)} of {name}" for name, count in parts.items())
    _say(f"It needs about {bytes_text(sum(parts.values()))} of memory: {listed}.")


def _say_written(output: Path, start: float) -> None:
    seconds = time.perf_counter() - start
    _say(f"Wrote {output} ({bytes_text(output.stat().st_size)}) in {seconds:.1f} s.")


def _say_stage(stage: str) -> None:
    _say(f"{stage}...")


def _say(line: str) -> None:
    print(printable(line), flush=True)
