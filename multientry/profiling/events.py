"""Reading an ETDump, the runtime's record of its instructions. Fields go by their position."""

from attrs import Factory, frozen

from multientry.lowering.upstream.flatbuffer import Table
from multientry.state.errors import Error

MOST_EVENTS = 500_000
_INSTRUCTIONS = ("OPERATOR_CALL", "DELEGATE_CALL", "JF_CALL", "MOVE_CALL", "FREE_CALL")


@frozen
class Event:
    """One run of an instruction. A delegate may add its own operators, with their seconds."""

    instruction: int
    seconds: float
    parts: list[tuple[str, float]] = Factory(list)


@frozen
class RecordedCall:
    seconds: float
    events: list[Event]


def recorded_call(dump: bytes) -> RecordedCall:
    """The last call in a dump."""
    # The dump starts with its own length.
    calls = Table.root(dump, 4).tables(1) if dump else []
    entries = calls[-1].tables(3) if calls else []
    if len(entries) > MOST_EVENTS:
        raise Error(
            f"The call ran {len(entries):,} operators, and a profile takes {MOST_EVENTS:,}.",
            "Pass arguments with which its loops end sooner.",
        )
    total, events = None, []
    parts: list[tuple[str, float]] = []
    for entry in filter(None, (each.table(0) for each in entries)):
        name = entry.text(0)
        seconds = (entry.number(7, "uint64") - entry.number(6, "uint64")) * 1e-9
        if name in _INSTRUCTIONS:
            events.append(Event(entry.number(2, "int32"), seconds, parts))
            parts = []
        elif name == "Method::execute":
            total = seconds
        elif delegated := entry.text(4):
            parts.append((delegated.rpartition(" #")[0] or delegated, seconds))
    if total is None:
        raise Error(
            "This build of ExecuTorch records no events.",
            "Install the executorch wheel of version 1.6 or newer.",
        )
    return RecordedCall(total, events)
