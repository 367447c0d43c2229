"""Refusing the writes that would show an assignment's effect on memory, which a file lacks."""

import networkx

from multientry.lowering.capture.forms.assignments import Assignments
from multientry.lowering.capture.forms.inputs import TraceInputs
from multientry.lowering.capture.tracing.method import CapturedMethod
from multientry.lowering.ir.graph import Value
from multientry.state.errors import Refusal

_Facts = list[tuple[TraceInputs, Assignments]]


def check_assignments(captured: list[CapturedMethod], untied: list[tuple[Value, ...]]) -> None:
    facts = [(m.given, e.assignments) for m in captured for e in m.endings]
    moves = networkx.Graph([move for _, assignments in facts for move in assignments.moves])
    _check_sharing(facts, moves, untied)
    _check_strides(facts, moves)


def _check_sharing(facts: _Facts, moves: networkx.Graph, untied: list[tuple[Value, ...]]) -> None:
    """Refuses a write in place to memory that eager may share and the file does not."""
    groups = untied + [group for _, assignments in facts for group in assignments.sharing]
    groups += [(source,) for given, _ in facts[:1] for source in given.model.sources.entangled]
    shared: dict[Value, tuple[Value, ...]] = {}
    for group in groups:
        moves.add_nodes_from(group)
        for source in group:
            shared |= dict.fromkeys(networkx.node_connected_component(moves, source), group)
    for given, assignments in facts:
        for source, line in assignments.in_place.items():
            if source in shared:
                names = [other.names[0] for other in shared[source] if other.names]
                sharers = " and ".join(names) if names[1:] else f"the elements of {names[0]}"
                raise Refusal(
                    f"writes {source.names[0]} in place, but in eager {sharers} can share memory "
                    "in a way that a file cannot follow.",
                    "Give each buffer its own memory with .clone(), where it is made or assigned.",
                    method=given.method.name,
                    line=line,
                )


def _check_strides(facts: _Facts, moves: networkx.Graph) -> None:
    """Refuses code whose result depends on strides that an assignment changes in eager."""
    restrided = {source for _, assignments in facts for source in assignments.restrided}
    for given, assignments in facts:
        for source, line in assignments.reshaped.items():
            moves.add_node(source)
            if restrided & networkx.node_connected_component(moves, source):
                raise Refusal(
                    f"reshapes {source.names[0]} and then writes in place. In eager that is a "
                    "view or a copy, as the strides last assigned to it decide.",
                    "Assign it a tensor that is .contiguous(), or reshape a .clone().",
                    method=given.method.name,
                    line=line,
                )
