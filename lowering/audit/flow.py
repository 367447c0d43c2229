"""Following every path through a method, to see that each read finds what was written.

Sets of values are the bits of an integer, so that a step costs a few operations.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from operator import or_

from multientry.lowering.audit.findings import Finding, describe
from multientry.lowering.audit.reader import Plan, Tensor
from multientry.lowering.audit.steps import Step
from multientry.state.layout import SCRATCH_ARENA

# The values that every path so far has written, and those of them that none has overwritten.
Known = tuple[int, int]


def check_flow(plan: Plan, steps: list[Step], has_checks: bool) -> Iterator[Finding]:
    """Finds reads of values that some path leaves unwritten, or covers with another tensor."""
    views = {step.view for step in steps if step.view is not None}
    tensors = plan.tensors()
    scratch = {
        index: tensor
        for index, tensor in tensors.items()
        if tensor.arena == SCRATCH_ARENA and tensor.nbytes and index not in views
    }
    numbers = {index for step in steps for index in step.writes if index not in tensors}
    bits = {index: 1 << bit for bit, index in enumerate([*scratch, *views, *numbers])}
    neighbours = _neighbours(scratch, bits)
    marker = _marker(steps, scratch) if has_checks else None

    effects = [_effect(step, bits, neighbours) for step in steps]
    before = _solve(steps, effects)

    reported: set[int] = set()
    for at, (step, known) in enumerate(zip(steps, before, strict=True)):
        if known is None:
            continue
        written, intact = known
        used, covered = effects[at]
        for index in dict.fromkeys(step.uses):
            bit = bits.get(index, 0)
            if not bit or index in reported:
                continue
            needed = index in step.reads or (index in views and index not in step.resizes)
            name = describe(plan, index)
            if needed and not bit & written:
                fault = f"{step.label} uses {name}, which some path has not written"
                yield Finding("unwritten", plan.name, fault)
            elif bit & covered:
                other = next(i for i in step.uses if bits.get(i, 0) & neighbours[index])
                fault = f"{step.label} uses {name} and {describe(plan, other)}, which overlap"
                reported.add(other)
                yield Finding("overlap", plan.name, fault)
            elif (needed or index in step.unsure) and bit & written & ~intact:
                # In a loop the culprit may come later.
                earlier = (i for s in reversed(steps[at:] + steps[:at]) for i in s.uses)
                other = next(i for i in earlier if bits.get(i, 0) & neighbours[index])
                fault = f"{step.label} reads {name} after {describe(plan, other)} overwrote it"
                yield Finding("overlap", plan.name, fault)
            else:
                continue
            reported.add(index)
        if (
            marker is not None
            and marker not in reported
            and bits[marker] & intact & covered & ~used
        ):
            reported.add(marker)
            fault = f"{step.label} overwrites the number of the failed check"
            yield Finding("overlap", plan.name, fault)


def _neighbours(scratch: dict[int, Tensor], bits: dict[int, int]) -> dict[int, int]:
    """For each tensor, the others that share a byte with it."""
    starting: dict[int, int] = {}
    ending: dict[int, int] = {}
    for index, tensor in scratch.items():
        starting[tensor.offset] = starting.get(tensor.offset, 0) | bits[index]
        ending[tensor.end] = ending.get(tensor.end, 0) | bits[index]
    starts, ends = sorted(starting), sorted(ending)
    begun = [0, *accumulate((starting[start] for start in starts), or_)]
    over = [0, *accumulate((ending[end] for end in ends), or_)]
    return {
        index: begun[bisect_left(starts, tensor.end)]
        & ~(over[bisect_right(ends, tensor.offset)] | bits[index])
        for index, tensor in scratch.items()
    }


def _marker(steps: list[Step], scratch: dict[int, Tensor]) -> int | None:
    """The tensor that `multientry_failed_check` reads, whenever the method may stop."""
    for step in steps[1:]:
        for index in step.writes:
            tensor = scratch.get(index)
            if tensor and (tensor.offset, tensor.dtype, tensor.nbytes) == (0, "int32", 4):
                return index
    return None


def _effect(step: Step, bits: dict[int, int], neighbours: dict[int, int]) -> tuple[int, int]:
    """The values that hold good after a step, and those that lie under them.

    A read counts as a write: either the value was intact, or that has been reported.
    """
    used = 0 if step.view is None else bits[step.view]
    covered = 0
    for index in step.uses:
        used |= bits.get(index, 0)
        covered |= neighbours.get(index, 0)
    return used, covered


def _solve(steps: list[Step], effects: list[tuple[int, int]]) -> list[Known | None]:
    """What is known before each step, or None if no path reaches it."""
    arrivals: dict[int, Known] = {0: (0, 0)}
    while True:
        before: list[Known | None] = []
        known: Known | None = None
        settled = True
        for at, (step, (used, covered)) in enumerate(zip(steps, effects, strict=True)):
            known = _meet(arrivals[at], known) if at in arrivals else known
            before.append(known)
            if known is None:
                continue
            known = (known[0] | used, known[1] & ~covered | used)
            if step.target is not None:
                merged = _meet(known, arrivals.get(step.target))
                settled &= step.target > at or merged == arrivals.get(step.target)
                arrivals[step.target] = merged
            if not step.continues:
                known = None
        if settled:
            return before


def _meet(one: Known, other: Known | None) -> Known:
    return one if other is None else (one[0] & other[0], one[1] & other[1])
