"""Capturing all methods, and finding the state, which is a fact about all of them together."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from multientry.lowering.capture.assembly.captured import CapturedProgram
from multientry.lowering.capture.assembly.join import join
from multientry.lowering.capture.assembly.storage import Storage
from multientry.lowering.capture.forms.forms import State
from multientry.lowering.capture.forms.inputs import Model
from multientry.lowering.capture.model.attributes import Attributes
from multientry.lowering.capture.model.declarations import (
    Declarations,
    MethodDeclaration,
    ResetDeclaration,
    select,
)
from multientry.lowering.capture.tracing.driver import explore
from multientry.lowering.capture.tracing.method import CapturedMethod
from multientry.lowering.capture.tracing.sharing import check_assignments
from multientry.lowering.ir.graph import Value
from multientry.state.errors import Error, Refusal


def capture(
    declarations: Declarations, attributes: Attributes, report: Callable[[str, str], None]
) -> CapturedProgram:
    declared = {buffer.name for buffer in declarations.buffers}
    declared |= {name for p in declarations.shared or () for name in attributes.matching(p)}
    model, explored = explore(declarations, attributes, declared, _traced, report)
    sources, covered = model.sources, model.variables.covered_tensors()
    state = {sources.named(name).source for name in declared - covered}
    for method in explored.captured:
        for source, line in _written(method).items():
            is_allowed = declarations.shared is None or source in state
            _check_write(method.given.method.name, source, line, is_allowed)
            _check_arrays(model, method.given.method.name, source, line)
            state.add(source)
    groups = [
        tuple(sources.named(name).source for name in names) for names in model.knowledge.untied
    ]
    check_assignments(explored.captured, groups + _shared_at_first(model, explored.initial))
    storage = Storage(model, explored)
    _check_patterns(declarations, model, storage)
    read = {
        source for method in explored.captured for _, t in method.pieces for source in t.sources
    }
    weights = (read | set(sources.behind(attributes.own))) - state
    ordered = sources.behind(sources.tensors)
    by_method = zip(*explored.methods.values(), strict=True)
    joined = (join(dict(zip(explored.methods, each, strict=True)), storage) for each in by_method)
    return CapturedProgram(
        {entry.function.name: entry for entry in joined},
        sources,
        [source for source in ordered if source in state],
        storage.initial,
        [source for source in ordered if source in weights],
        storage.described(),
    )


def _traced(model: Model) -> Iterator[MethodDeclaration]:
    """The user's methods, and then each reset of a part of the Python state, as a method."""
    declarations = model.declarations
    yield from (e for e in declarations.entry_points if isinstance(e, MethodDeclaration))
    for entry in declarations.entry_points:
        if isinstance(entry, ResetDeclaration) and model.variables.selected(entry.only or ()):
            reset = partial(_reset, model, entry.only or ())
            yield MethodDeclaration(entry.name, reset, False, (), None)


def _reset(model: Model, patterns: tuple[str, ...]) -> None:
    variables = model.variables
    places = variables.selected(patterns)
    variables.assign(places, variables.copies(variables.initial(places), torch.clone))


def _shared_at_first(model: Model, initial: State) -> list[tuple[Value, ...]]:
    """The slots whose initial tensors share memory with another tensor."""
    holders: dict[Value, list[Value]] = defaultdict(list)
    for slot, (_, tensor) in zip(initial.slots, initial.pieces.tensors, strict=True):
        holders[model.sources.locate(tensor).source].append(model.token(slot))
    covered = model.variables.covered_tensors()
    groups = (slots + [s] * (not covered.issuperset(s.names)) for s, slots in holders.items())
    return [tuple(group) for group in groups if len(group) > 1]


def _check_patterns(declarations: Declarations, model: Model, storage: Storage) -> None:
    names = [*model.variables.places.values(), *(slot.name for slot in storage.buffers)]
    for pattern in declarations.bounds.keys() - {"*"}:
        if not select(pattern, [*names, *model.attributes.tensors]):
            raise Error(
                f"In max_length, the pattern {pattern!r} matches no state.",
                f"Use a dotted name or a glob over these: {', '.join(names[:12]) or 'none'}.",
            )


def _written(method: CapturedMethod) -> dict[Value, str]:
    writes = [write for ending in method.endings for write in ending.writes.items()]
    return {target: line for target, (_, line) in writes if target.data is not None}


def _check_write(method: str, source: Value, line: str, is_allowed: bool) -> None:
    name = source.names[0] if source.names else ""
    if not name:
        raise Refusal(
            "writes a tensor that is neither the model's nor an argument.",
            "Declare it with builder.buffer(...), or write to a copy.",
            method=method,
            line=line,
        )
    if not is_allowed:
        raise Refusal(
            f"writes {name}, which is not declared as state.",
            f'Add "{name}" to builder.share(...), or write to a copy.',
            method=method,
            line=line,
        )


def _check_arrays(model: Model, method: str, source: Value, line: str) -> None:
    """A NumPy array over a tensor's memory would keep its first values in the trace."""
    attributes = model.attributes
    for holder in attributes.natives.values():
        name, array = holder.prefix[:-1], holder.container.item
        if not isinstance(array, np.ndarray) or attributes.mentioned.isdisjoint(name.split(".")):
            continue
        low, high = np.lib.array_utils.byte_bounds(array)
        assert source.data is not None
        start = source.data.data_ptr()
        if max(low, start) < min(high, start + source.data.nbytes):
            raise Refusal(
                f"writes {source.names[0]}, which shares its memory with the array {name}.",
                f"Read the tensor in place of {name}, or make that a .copy().",
                method=method,
                line=line,
            )
