"""Finding the state in another exporter's file, and whether its methods agree on it."""

from collections.abc import Iterable, Iterator

from multientry.lowering.audit.findings import Finding, describe
from multientry.lowering.audit.reader import Plan, Tensor
from multientry.lowering.audit.steps import steps_of
from multientry.state.layout import SCRATCH_ARENA, STATE_ARENA


def state_of(plan: Plan) -> dict[int, Tensor]:
    """The planned tensors whose contents outlast a call, as far as the instructions show."""
    kept = {i.args[0] for i in plan.instructions if i.name == "aten::copy_" and i.args}
    steps = steps_of(plan)
    seen: set[int] = set()
    for step in steps:
        kept.update(index for index in step.reads if index not in seen)
        seen.update(step.uses)
    kept -= set(plan.inputs)
    views = {step.view for step in steps}
    return {
        index: tensor
        for index, tensor in plan.tensors().items()
        if tensor.arena and tensor.nbytes and index not in views
        if index in kept or tensor.name or tensor.stored
    }


def check_agreement(plans: Iterable[Plan]) -> Iterator[Finding]:
    """Finds why methods would not see each other's state, were they to share their arenas."""
    methods = [plan for plan in plans if plan.instructions]
    if len(methods) < 2:
        return
    named: dict[str, tuple[Plan, Tensor]] = {}
    shared: dict[tuple[int, int, str], tuple[Plan, int]] = {}
    for plan in methods:
        for index, tensor in state_of(plan).items():
            name = describe(plan, index)
            owner, first = named.setdefault(tensor.name, (plan, tensor))
            if tensor.name and (tensor.arena, tensor.offset) != (first.arena, first.offset):
                place = f"byte {first.offset} of arena {first.arena}"
                fault = f"{name} is state that {owner.name} keeps at {place}"
                yield Finding("state offsets", plan.name, fault)
            elif tensor.arena == SCRATCH_ARENA:
                fault = f"{name} is state, in the arena where other methods keep their scratch"
                yield Finding("scratch over state", plan.name, fault)
            elif tensor.arena != STATE_ARENA:
                fault = f"{name} is state, in an arena that methods do not share"
                yield Finding("state offsets", plan.name, fault)
            else:
                shared.setdefault((tensor.offset, tensor.end, tensor.name), (plan, index))
                if tensor.stored:
                    fault = f"{name} is set anew when the method loads, whatever others wrote to it"
                    yield Finding("overlap", plan.name, fault)

    reach, furthest = 0, ""
    for (start, end, _), (plan, index) in sorted(shared.items(), key=lambda item: item[0]):
        if start < reach:
            yield Finding(
                "state offsets", plan.name, f"{describe(plan, index)} overlaps {furthest}"
            )
        if end > reach:
            reach, furthest = end, f"{describe(plan, index)} of {plan.name}"
