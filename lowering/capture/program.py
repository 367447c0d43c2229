"""Capturing all methods, and finding the state, which is a fact about all of them together."""

from collections.abc import Callable

from attrs import Factory, frozen

from multientry.lowering.capture.declarations import Declarations, MethodDeclaration
from multientry.lowering.capture.dimensions import dynamic_sizes
from multientry.lowering.capture.join import Entry, join
from multientry.lowering.capture.method import CapturedMethod, capture_method
from multientry.lowering.capture.python.assignments import Untie
from multientry.lowering.capture.python.attributes import Attributes
from multientry.lowering.capture.python.caches import Caches
from multientry.lowering.capture.python.sharing import check_assignments
from multientry.lowering.capture.sources import Sources
from multientry.lowering.capture.trace import Subject
from multientry.lowering.capture.trees import check_tensor
from multientry.lowering.ir.graph import Value
from multientry.state.errors import Error, Refusal
from multientry.state.forms import PythonState
from multientry.state.layout import Buffer


@frozen(eq=False)
class CapturedProgram:
    """The graphs still see the sources in `state` as constants, which hold the initial values.

    `weights` are the model's other tensors, and those outside it that a method reads.
    """

    entries: list[Entry]
    sources: Sources
    state: list[Value]
    weights: list[Value]
    python: PythonState = Factory(PythonState)

    def buffers(self) -> tuple[Buffer, ...]:
        buffers = []
        for number, source in enumerate(self.state):
            for name in source.names:
                tensor, at = self.sources.tensors[name], self.sources.named(name)
                check_tensor(tensor, f"The buffer {name}")
                buffers.append(Buffer(name, number, tuple(tensor.shape), at.strides, at.start))
        return tuple(buffers)

    def named_weights(self) -> dict[str, Value]:
        """The source behind each named tensor that is not state."""
        return {name: source for source in self.weights for name in source.names if name}


def capture(
    declarations: Declarations, attributes: Attributes, report: Callable[[str, str], None]
) -> CapturedProgram:
    methods = [e for e in declarations.entry_points if isinstance(e, MethodDeclaration)]
    declared = {buffer.name for buffer in declarations.buffers}
    declared |= {name for p in declarations.shared or () for name in attributes.matching(p)}
    untied: list[tuple[str, ...]] = []
    while True:
        sources = Sources(attributes.tensors)
        try:
            captured = _capture_all(declarations, attributes, sources, methods, declared, report)
            break
        except Untie as untie:
            untied.append(untie.names)
            attributes = attributes.with_copies_of(untie.names)
    state = {sources.named(name).source for name in declared}
    for method in captured:
        for source, line in _written(method).items():
            is_allowed = declarations.shared is None or source in state
            _check_write(method.subject.method.name, source, line, is_allowed)
            state.add(source)
    check_assignments(captured, [tuple(sources.named(n).source for n in names) for names in untied])
    read = {source for method in captured for _, t in method.pieces for source in t.sources}
    weights = (read | set(sources.behind(attributes.own))) - state
    ordered = sources.behind(sources.tensors)
    return CapturedProgram(
        list(map(join, captured)),
        sources,
        [source for source in ordered if source in state],
        [source for source in ordered if source in weights],
    )


def _capture_all(
    declarations: Declarations,
    attributes: Attributes,
    sources: Sources,
    methods: list[MethodDeclaration],
    declared: set[str],
    report: Callable[[str, str], None],
) -> list[CapturedMethod]:
    """Code may branch on a tensor of the model, as long as no method turns out to write it."""
    state, caches = {sources.named(name).source for name in declared}, Caches()

    def run(method: MethodDeclaration) -> CapturedMethod:
        report("capture", method.name)
        setting = (method, dynamic_sizes(method), declarations.model, attributes, sources, caches)
        try:
            return capture_method(Subject(*setting, lambda source: True))
        except Error:
            return capture_method(Subject(*setting, state.__contains__))

    captured = list(map(run, methods))
    while True:
        state.update(source for method in captured for source in _written(method))
        stale = [
            index
            for index, method in enumerate(captured)
            if any(trace.assumed_constant & state for _, trace in method.pieces)
        ]
        if not stale:
            return captured
        for index in stale:
            captured[index] = run(methods[index])


def _written(method: CapturedMethod) -> dict[Value, str]:
    writes = [write for _, trace in method.pieces for write in trace.writes.items()]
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
