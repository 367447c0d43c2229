"""What the audit reports."""

from typing import Literal

from attrs import frozen

from multientry.lowering.audit.reader import Plan, Tensor

Rule = Literal[
    "format",
    "bounds",
    "alignment",
    "overlap",
    "unwritten",
    "scratch over state",
    "state offsets",
    "inputs",
    "read-only",
]


@frozen
class Finding:
    """One broken rule. `method` is empty if the fault is the whole file's."""

    rule: Rule
    method: str
    fault: str

    def __str__(self) -> str:
        return f"In {self.method or 'the file'}, {self.fault}."


def describe(plan: Plan, index: int) -> str:
    """A value's name or number, and its place."""
    value = plan.values[index]
    if not isinstance(value, Tensor):
        return f"value {index}"
    name = value.name or f"tensor {index}"
    if not value.arena:
        return name
    return f"{name} (bytes {value.offset} to {value.end} of arena {value.arena})"
