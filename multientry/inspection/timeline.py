"""What lies where in a method's memory, and when. Time counts instructions."""

from typing import Literal

from attrs import frozen

from multientry.lowering.audit.foreign import state_of
from multientry.lowering.audit.reader import Plan
from multientry.lowering.audit.steps import Step, steps_of
from multientry.state.layout import STATE_ARENA
from multientry.state.manifest import Manifest

Kind = Literal["input", "output", "kernel result", "delegate result", "state", "read", "write"]


@frozen
class Span:
    """Bytes `start` to `end` of an arena, in use from step `first` to step `last`.

    The caller writes the inputs at step 0, and reads the outputs after the last instruction.
    """

    arena: int
    start: int
    end: int
    first: int
    last: int
    kind: Kind
    label: str = ""


def timeline(plan: Plan, manifest: Manifest | None) -> list[Span]:
    """A span for each tensor in scratch, and one for each use of state.

    State that the caller owns is shown where shared state would lie.
    """
    state = set() if manifest else set(state_of(plan))
    steps, tensors = steps_of(plan, state), plan.tensors()
    views = {step.view for step in steps}
    places = {
        index: (tensor.arena, tensor.offset, tensor.end)
        for index, tensor in tensors.items()
        if tensor.arena and tensor.nbytes and index not in views
    }
    names = {index: tensor.name for index, tensor in tensors.items() if tensor.name}
    spans = []
    if manifest is None:
        spans += [Span(*places[i], 0, len(steps) - 1, "state", names.get(i, "")) for i in state]
    else:
        for method in manifest.methods:
            if method.name == plan.name:
                arguments = (name for name, _ in method.signature.inputs())
                names.update(zip(plan.inputs, arguments, strict=False))
                passed = method.blocks if manifest.state == "caller" else ()
                for index, number in zip(reversed(plan.inputs), reversed(passed), strict=False):
                    block = manifest.blocks[number]
                    places[index] = (STATE_ARENA, block.offset, block.offset + block.nbytes)
        marker = (STATE_ARENA, manifest.blocks[-1].offset)
        places = {index: place for index, place in places.items() if place[:2] != marker}
        state = {index for index, place in places.items() if place[0] == STATE_ARENA}

    for at, step in enumerate(steps[1:], 1):
        reads = [i for i in step.reads + step.unsure if i in state and i not in step.writes]
        spans += (Span(*places[i], at, at, "read") for i in reads)
        spans += (Span(*places[i], at, at, "write") for i in step.writes if i in state)

    inputs, outputs = set(plan.inputs), set(steps[-1].reads)
    for index, (first, last) in _lifetimes(steps).items():
        if index not in places or index in state:
            continue
        kind: Kind = "input" if index in inputs else "output"
        label = names.get(index, "")
        if 0 < first <= len(plan.instructions):
            maker = plan.instructions[first - 1]
            label = label or maker.name.rpartition("::")[2].removesuffix("Backend")
            if index not in outputs:
                kind = "delegate result" if maker.kind == "delegate" else "kernel result"
        spans.append(Span(*places[index], first, last, kind, label))
    return spans


def _lifetimes(steps: list[Step]) -> dict[int, tuple[int, int]]:
    lifetimes: dict[int, tuple[int, int]] = {}
    for at, step in enumerate(steps):
        for index in step.uses:
            lifetimes[index] = (lifetimes.get(index, (at, at))[0], at)
        if step.target is not None and step.target <= at:
            # What a loop takes from before it, its next round needs again.
            for index in {i for inner in steps[step.target : at] for i in inner.uses}:
                if lifetimes[index][0] < step.target:
                    lifetimes[index] = (lifetimes[index][0], at)
    return lifetimes
