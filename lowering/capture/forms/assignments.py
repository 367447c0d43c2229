"""`self.h = new`, as a write.

In eager an assignment also changes a buffer's strides and what shares its memory, and a file's
layout is fixed. Only a write in place can show that, so the facts needed to rule one out are kept.
"""

from collections import defaultdict
from typing import Any

import torch
from attrs import frozen

from multientry.lowering.capture.model.interrupts import Outdated, Restart
from multientry.lowering.capture.model.knowledge import Knowledge
from multientry.lowering.capture.tensors.recorder import Memory, Recorder
from multientry.lowering.ir.graph import Value
from multientry.lowering.ir.sizes import Ranges, magnitude, shape_of
from multientry.lowering.ir.strides import Axis, is_contiguous, merged
from multientry.state.errors import Refusal


@frozen(eq=False)
class Assignments:
    """What a method does to the sources' memory.

    `in_place` has the line of each source that it writes in place. `moves` pairs a source with
    another whose memory it takes. `sharing` lists sources that end up in one memory, or alone if
    their own elements do. `restrided` get other strides, and `reshaped` has a line for each source
    whose strides matter.
    """

    in_place: dict[Value, str]
    moves: list[tuple[Value, Value]]
    sharing: list[tuple[Value, ...]]
    restrided: set[Value]
    reshaped: dict[Value, str]


class BadAssignment(Refusal):
    """An assignment that a file cannot mirror. It knows its attribute but not its line."""

    def __init__(self, name: str, cause: str = "", remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.name = name


def apply_assignments(
    recorder: Recorder,
    knowledge: Knowledge,
    changes: dict[str, Any],
    reshapes: dict[Memory, str],
    slots_before: dict[Value, Memory],
    slots_after: dict[Value, torch.Tensor],
) -> Assignments:
    """Writes the tensors in `changes`. The slots of the Python state are stored elsewhere."""
    sources, memories = recorder.sources, recorder.memories
    for name, tensor in sources.tensors.items():
        if id(tensor) in recorder.repointed:
            changes.setdefault(name, _checked(name, tensor, recorder.repointed[id(tensor)]))
    assigned, held = {}, {slot: recorder.view_of(x) for slot, x in slots_after.items()}
    restrided = {slot for slot, view in held.items() if not is_contiguous(view.axes)}
    for name, new in changes.items():
        source = sources.named(name).source
        same = all(changes.get(n) is new for n in source.names)
        if not same or len({id(sources.tensors[n]) for n in source.names}) > 1:
            knowledge.untied.append(source.names)
            reason = f"{name} is assigned alone, so it gets memory of its own"
            raise Restart(reason, outdated=Outdated.MODEL)
        old, held[source] = sources.tensors[name], recorder.view_of(new)
        assigned[source] = (old, recorder.read(new))
        if merged(held[source].axes) != merged(zip(old.shape, old.stride(), strict=True)):
            restrided.add(source)

    owners = {memory: owner for owner, memory in (memories | slots_before).items()}
    written = recorder.versions.keys() | recorder.copies.stale
    in_place = {owner: recorder.write_lines[m] for m, owner in owners.items() if m in written}
    reached = {holder: recorder.copies.possible(view.memory) for holder, view in held.items()}
    moves = [(holder, owners[m]) for holder in held for m in reached[holder] if m in owners]
    holders = defaultdict(list)
    for holder, own in (
        {source: {memory} for source, memory in memories.items()} | reached
    ).items():
        for memory in own:
            holders[memory].append(holder)
    sharing = [tuple(group) for group in holders.values() if len(group) > 1]
    sharing += [
        (h,)
        for h, view in held.items()
        if _repeats_elements(view.axes, recorder.writer.ranges)
        or recorder.copies.may_repeat(view.memory)
    ]
    reshaped = {owners[memory]: line for memory, line in reshapes.items() if memory in owners}
    for old, value in assigned.values():
        recorder.fakes.pop(id(old), None)  # An assignment to .data has pointed it elsewhere.
        recorder.copies.stale -= {recorder.view_of(old).memory}
        recorder.write(old, recorder.writer.view(value, old.shape))
    return Assignments(in_place, moves, sharing, restrided, reshaped)


def _repeats_elements(axes: tuple[Axis, ...], ranges: Ranges) -> bool:
    """As the results of `expand` and `unfold` may."""
    reach = 0
    for size, stride in sorted(axes, key=lambda axis: magnitude(axis[1])):
        if not ranges.at_most(size, 1) and ranges.at_most(stride, reach):
            return True
        reach += (size - 1) * stride
    return False


def _checked(name: str, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    if (new.dtype, shape_of(new.shape)) != (old.dtype, old.shape):
        raise Refusal(
            f"gives {name}.data another shape or dtype.",
            f"Assign {name} itself, and not its .data.",
        )
    return new
