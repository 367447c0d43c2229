"""Giving each operator that ran its name, its line and a verdict on its speed."""

import difflib
import functools
import io
import math
import mmap
import zlib
from collections.abc import Iterator, Sequence

from attrs import evolve, frozen

from multientry.lowering.audit.reader import Group, Instruction, Plan, Tensor, read
from multientry.profiling.events import Event, RecordedCall
from multientry.sessions.loading import ProgramFile
from multientry.state.advice import FALLBACK, advice_for
from multientry.state.lines import DelegatedStep, MethodLines, unpack_lines
from multientry.state.manifest import LINES

# A vectorised operator takes about a tenth of this for an element, and for a multiplication.
_SLOW_ELEMENT, _SLOW_PRODUCT = 1e-9, 2e-10
# With fewer elements, an operator's time goes into starting it.
_FEWEST_ELEMENTS = 1024
# Recording an event never takes longer, so any more is noise and stays.
_LONGEST_RECORDING = 3e-6
_READ_A_PART = ("as_strided_copy", "index_select", "gather", "index", "embedding")
# How XNNPACK starts the names of operators that the file calls otherwise.
_RUNTIME_NAMES = {
    "Conv2d": "Convolution",
    "ConvTranspose2d": "Deconvolution",
    "GlobalAvgPooling2d": "Mean",
    "AvgPooling2d": "Average",
    "StaticTranspose": "Transpose",
    "StaticSlice": "Slice",
    "StaticConstantPad": "Constant",
    "StaticResizeBilinear2D": "Resize",
}


@frozen
class Step:
    """One run of an operator. It has `advice` if it was slow for its size."""

    operator: str
    line: str
    seconds: float
    is_delegated: bool
    advice: str = ""


def steps_of(
    file: ProgramFile, method: str, call: RecordedCall, seconds: float
) -> tuple[tuple[Step, ...], bool]:
    """The steps, and whether the file has lines. Unrecorded, they took `seconds`."""
    plans = _plans(file)
    table = MethodLines(("",) * len(plans[method].instructions), {}, ())
    if about := plans.get(LINES):
        try:
            table = unpack_lines(str(about.values[about.outputs[0]]), method)
        except (LookupError, TypeError, ValueError, zlib.error) as error:
            raise file.damaged("its table of lines cannot be read") from error
    steps = [step for event in call.events for step in _steps(plans[method], table, event)]
    return _without_recording(steps, seconds), about is not None


def _plans(file: ProgramFile) -> dict[str, Plan]:
    if isinstance(file.source, bytes):
        return {plan.name: plan for plan in read(file.source).plans}
    with io.FileIO(file.source) as opened:
        mapped = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    return {plan.name: plan for plan in read(mapped).plans}


def _steps(plan: Plan, table: MethodLines, event: Event) -> Iterator[Step]:
    instruction, line = plan.instructions[event.instruction], table.lines[event.instruction]
    name = instruction.name.rpartition("::")[2] or instruction.kind
    if instruction.kind != "delegate":
        elements = _elements(plan, instruction, name)
        is_slow = elements >= _FEWEST_ELEMENTS and event.seconds > elements * _SLOW_ELEMENT
        is_fallback = any(start <= event.instruction < end for start, end in table.fallbacks)
        advice = FALLBACK if is_fallback else advice_for(name) if is_slow else ""
        yield Step(name, line, event.seconds, False, advice)
        return
    if not event.parts:
        yield Step(name, line, event.seconds, True)
        return
    # XNNPACK rounds down to whole microseconds, and leaves out the time to set each operator up.
    rest = (event.seconds - sum(seconds for _, seconds in event.parts)) / len(event.parts)
    names = tuple(name for name, _ in event.parts)
    written = _matched(names, table.steps.get(event.instruction, ()))
    for (name, seconds), step in zip(event.parts, written, strict=True):
        usual = step.elements * _SLOW_ELEMENT * 2 + step.products * _SLOW_PRODUCT
        is_slow = step.elements >= _FEWEST_ELEMENTS and seconds > usual
        advice = "XNNPACK is slow with few channels, or short rows." if is_slow else ""
        yield Step(name.partition(" (")[0], step.line, max(seconds + rest, 0), True, advice)


def _elements(plan: Plan, instruction: Instruction, name: str) -> int:
    """How many elements a kernel goes through, at most."""
    args = [plan.values[index] for index in instruction.args]
    if not instruction.name.startswith("aten::"):
        return 0
    if name in _READ_A_PART or name == "index_put_":
        args = [args[2 if name == "index_put_" else -1]]
    args += [plan.values[i] for arg in args if isinstance(arg, Group) for i in arg.items]
    return max((math.prod(arg.shape) for arg in args if isinstance(arg, Tensor)), default=0)


@functools.lru_cache(maxsize=256)
def _matched(names: tuple[str, ...], written: tuple[DelegatedStep, ...]) -> list[DelegatedStep]:
    """The step of the file for each operator that ran. XNNPACK merges some, and splits others."""
    if not written:
        return [DelegatedStep("", "", 0, 0)] * len(names)
    ours = [_RUNTIME_NAMES.get(step.kind, step.kind).lower()[:3] for step in written]
    theirs = [name.lower()[:3] for name in names]
    found = []
    for _, start, end, first, last in difflib.SequenceMatcher(
        None, ours, theirs, False
    ).get_opcodes():
        # An operator that XNNPACK added goes with the one before it.
        found += [written[max(min(start + place, end - 1), 0)] for place in range(last - first)]
    return found


def _without_recording(steps: Sequence[Step], seconds: float) -> tuple[Step, ...]:
    """Takes the time that recording added off all steps alike, as far as each has any."""
    excess, cut = sum(step.seconds for step in steps) - seconds, 0.0
    for done, own in enumerate(sorted(step.seconds for step in steps)):
        cut = min(max(excess, 0) / (len(steps) - done), _LONGEST_RECORDING)
        if own >= cut:
            break
        excess -= own
    return tuple(evolve(step, seconds=max(step.seconds - cut, 0)) for step in steps)
