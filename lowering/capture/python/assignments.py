"""`self.h = new`, as a write.

In eager an assignment also changes a buffer's strides and what shares its memory, and a file's
layout is fixed. Only a write in place can show that, so the facts needed to rule one out are kept.
"""

from collections import Counter
from typing import Any

import torch
from attrs import frozen

from multientry.lowering.capture.python.attributes import ABSENT
from multientry.lowering.capture.recorder import Recorder
from multientry.lowering.ir.graph import Value
from multientry.lowering.ir.sizes import Ranges, magnitude, plain, shape_of
from multientry.lowering.ir.strides import Axis, merged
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


class Untie(Exception):
    """One of these names is assigned alone, so they cannot stay in one block."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names


class BadAssignment(Refusal):
    """An assignment that a file cannot mirror. It knows its attribute but not its line."""

    def __init__(self, name: str, cause: str = "", remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.name = name


def apply_assignments(
    recorder: Recorder, changes: dict[str, Any], reshaped: dict[Value, str]
) -> Assignments:
    sources = recorder.sources
    in_place = {
        s: recorder.write_lines[m] for s, m in recorder.memories.items() if m in recorder.versions
    }
    for name, tensor in sources.tensors.items():
        if id(tensor) in recorder.repointed:
            changes.setdefault(name, recorder.repointed[id(tensor)])
    for name, new in changes.items():
        _check(name, sources.tensors.get(name), new)
    assigned, restrided, overlapping = {}, set(), []
    for name, new in changes.items():
        source = sources.named(name).source
        same = all(changes.get(n) is new for n in source.names)
        if not same or len({id(sources.tensors[n]) for n in source.names}) > 1:
            raise Untie(source.names)
        old, view = sources.tensors[name], recorder.view_of(new)
        assigned[source] = (old, view.memory, recorder.read(new))
        if merged(view.axes) != merged(zip(old.shape, old.stride(), strict=True)):
            restrided.add(source)
        if _repeats_elements(view.axes, recorder.writer.ranges):
            overlapping.append((source,))

    owners = {memory: source for source, memory in recorder.memories.items()}
    moves = [
        (source, owners[memory]) for source, (_, memory, _) in assigned.items() if memory in owners
    ]
    holders = {source: memory for memory, source in owners.items()}
    holders |= {source: memory for source, (_, memory, _) in assigned.items()}
    sharing = [
        tuple(source for source in holders if holders[source] is memory)
        for memory, count in Counter(holders.values()).items()
        if count > 1
    ]
    for old, _, value in assigned.values():
        recorder.fakes.pop(id(old), None)  # An assignment to .data has pointed it elsewhere.
        recorder.write(old, recorder.writer.view(value, old.shape))
    return Assignments(in_place, moves, sharing + overlapping, restrided, reshaped)


def _repeats_elements(axes: tuple[Axis, ...], ranges: Ranges) -> bool:
    """As the results of `expand` and `unfold` may."""
    reach = 0
    for size, stride in sorted(axes, key=lambda axis: magnitude(axis[1])):
        if size > 1 and ranges.at_most(stride, reach):
            return True
        reach += (size - 1) * stride
    return False


def _check(name: str, old: torch.Tensor | None, new: Any) -> None:
    if old is None:
        raise BadAssignment(
            name,
            f"changes {name}, which is not a tensor at export, so the file cannot keep it.",
            "Make it a buffer with an initial value and write to that, or pass its values in.",
        )
    if isinstance(new, torch.Tensor) and (new.dtype, shape_of(new.shape)) == (old.dtype, old.shape):
        return
    raise BadAssignment(
        name,
        f"changes {name} from {_kind(old)} to {_kind(new)}, but a buffer keeps its shape and "
        "dtype.",
        "Give it its full size from the start and write to a part, or convert the value.",
    )


def _kind(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} of shape {tuple(map(plain, value.shape))}"
    return "nothing" if value is ABSENT or value is None else f"a {type(value).__name__}"
