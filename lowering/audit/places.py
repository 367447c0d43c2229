"""Checking that every tensor lies within its memory, and is aligned."""

from collections.abc import Iterator

from multientry.lowering.audit.findings import Finding, describe
from multientry.lowering.audit.reader import File, Plan
from multientry.lowering.audit.steps import Step
from multientry.state.layout import ALIGNMENT, SCRATCH_ARENA, STATE_ARENA


def check_bounds(file: File, plan: Plan) -> Iterator[Finding]:
    """The rules that hold for any exporter's file."""
    for index, tensor in plan.tensors().items():
        if not tensor.nbytes:
            continue
        if tensor.arena:
            start, size = tensor.offset, plan.arenas.get(tensor.arena, 0)
            memory = f"arena {tensor.arena}"
        elif tensor.constant and file.constant_offsets:
            known = tensor.constant < len(file.constant_offsets)
            size, memory = file.constant_bytes, "the constant segment"
            start = file.constant_offsets[tensor.constant] if known else size
        else:
            continue
        if start + tensor.nbytes > size:
            fault = f"{describe(plan, index)} runs past the {size} bytes of {memory}"
            yield Finding("bounds", plan.name, fault)
        elif start % tensor.itemsize:
            fault = f"{describe(plan, index)} is not aligned to its {tensor.itemsize}-byte elements"
            yield Finding("alignment", plan.name, fault)


def check_places(plan: Plan, steps: list[Step]) -> Iterator[Finding]:
    """The rules that multientry adds."""
    lent = {step.view for step in steps} | set(plan.inputs)
    used = {index for step in steps for index in step.uses}
    written = {index for step in steps[1:] for index in step.writes}
    for index, tensor in plan.tensors().items():
        if not tensor.nbytes:
            continue
        name = describe(plan, index)
        if tensor.arena not in (0, SCRATCH_ARENA, STATE_ARENA):
            yield Finding("bounds", plan.name, f"{name} is in an arena that methods do not share")
        elif tensor.arena == SCRATCH_ARENA and tensor.offset % ALIGNMENT:
            yield Finding("alignment", plan.name, f"{name} is not aligned to {ALIGNMENT} bytes")
        elif tensor.arena and tensor.stored:
            fault = f"{name} has an initial value, which loading the method writes over live memory"
            yield Finding("overlap", plan.name, fault)
        elif tensor.stored and index in written:
            yield Finding("read-only", plan.name, f"{name} is a constant, and is written")
        elif not tensor.arena and not tensor.stored and index in used and index not in lent:
            yield Finding("bounds", plan.name, f"{name} is used, and has no memory")
