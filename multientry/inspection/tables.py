"""A report, for a person at a terminal."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from multientry.inspection.report import Report, delegated_share
from multientry.sessions.notation import item_text, items_with_forms
from multientry.state.manifest import RESERVED_PREFIX, Manifest
from multientry.state.reports import Cost
from multientry.terminal import bytes_text, printable

# A language model has hundreds of constants, and --json lists them all.
MOST_CONSTANTS = 12
_NUMERIC = {"size", "offset", "arena", "written", "copied", "scratch", "kernels", "delegates"}

Facts = dict[str, Any]


def show_report(report: Report) -> None:
    facts, console = report.facts(), _console()
    console.print(_text(_headline(facts), "bold"))
    _section(console, "Methods")
    for method in facts["methods"]:
        console.print(Padding.indent(_text(method["text"]), 2))
    _show_state(console, facts)
    if report.manifest:
        _show_python_state(console, report.manifest)
    _show_constants(console, facts["constants"])
    if report.manifest:
        _section(console, "Cost of one call, at most")
        show_costs({method.name: method.cost for method in report.manifest.methods})
    else:
        _show_calls(console, facts["methods"])
    _section(console, "To link")
    for kind, names in (("delegates", report.delegates()), ("kernels", report.kernels())):
        console.print(Padding.indent(_text(f"{kind}: {', '.join(names) or 'none'}"), 2))
    _show_verdict(console, report, has_state=bool(facts["buffers"]))


def show_costs(costs: Mapping[str, Cost]) -> None:
    """Each method's costs, and the reason for each copy that a write needed."""
    console = _console()
    rows = [
        (name, *map(bytes_text, (cost.written, cost.copied, cost.scratch)), _share(cost))
        for name, cost in costs.items()
        if not name.startswith(RESERVED_PREFIX)
    ]
    _table(console, ("method", "written", "copied", "scratch", "operators delegated"), rows)
    for name, cost in costs.items():
        for line in cost.slow.note(name).split("\n") if cost.slow else ():
            console.print(Padding.indent(_text(line, "yellow"), 2))
        for copy in cost.copies:
            line = f"{name} copies {bytes_text(copy.nbytes)} for {copy.buffer}: {copy.reason}"
            console.print(Padding.indent(_text(line, "yellow"), 2))
            if copy.line:
                console.print(Padding.indent(_text(f"at {copy.line}"), 4))


def _headline(facts: Facts) -> str:
    start = f"{facts['file']}: {bytes_text(facts['bytes'])}"
    if facts["exporter"] != "multientry":
        return f"{start}, from another exporter"
    weights = f", {facts['quantize']} weights" if facts["quantize"] else ""
    layout = f"{facts['state']} state"
    runtime = f", for ExecuTorch {facts['runtime']} or newer" if facts["runtime"] else ""
    return f"{start}, format {facts['version']}, {facts['backend']}{weights}, {layout}{runtime}"


def _show_state(console: Console, facts: Facts) -> None:
    buffers = facts["buffers"]
    _section(console, "State" if buffers else "No state")
    places = [key for key in ("arena", "offset") if buffers and buffers[0].get(key) is not None]
    rows = [
        (
            buffer["name"] or "(unnamed)",
            *_tensor(buffer),
            *(str(buffer[key]) for key in places),
            _names(buffer["read_by"]),
            _names(buffer["written_by"]),
        )
        for buffer in buffers
    ]
    _table(console, ("buffer", "tensor", "size", *places, "read by", "written by"), rows)


def _show_python_state(console: Console, manifest: Manifest) -> None:
    rows = [
        (item.name, item_text(item, manifest), forms, _names(item.buffers()))
        for item, forms in items_with_forms(manifest)
    ]
    if rows:
        count = len(manifest.python.forms)
        forms = f", in {count} forms, starting in the first" if count > 1 else ""
        _section(console, f"State kept in Python{forms}")
        _table(console, ("attribute", "value", "in forms", "stored in"), rows)


def _show_constants(console: Console, constants: list[Facts]) -> None:
    largest = sorted(constants, key=lambda constant: -constant["nbytes"])
    total = bytes_text(sum(constant["nbytes"] for constant in constants))
    _section(console, f"Constants, {total}" if constants else "No constants")
    rows = [
        (_names(each["names"]), *_tensor(each), _names(each["places"]), _names(each["methods"]))
        for each in largest[:MOST_CONSTANTS]
    ]
    _table(console, ("constant", "tensor", "size", "placed in", "used by"), rows)
    if rest := largest[MOST_CONSTANTS:]:
        size = bytes_text(sum(constant["nbytes"] for constant in rest))
        console.print(_text(f"  and {len(rest)} more, {size} in all. --json lists them.", "dim"))
    if left := [each for each in largest if each.get("left_because")][:MOST_CONSTANTS]:
        _section(console, "Not quantised")
        reasons = [(_names(each["names"]), each["left_because"]) for each in left]
        _table(console, ("constant", "reason"), reasons)


def _show_calls(console: Console, methods: list[Facts]) -> None:
    _section(console, "Calls and arenas")
    rows = [
        (
            method["name"],
            str(sum(method["kernels"].values())),
            str(sum(method["delegates"].values())),
            _names(f"{arena}: {bytes_text(size)}" for arena, size in method["arenas"].items()),
        )
        for method in methods
    ]
    _table(console, ("method", "kernels", "delegates", "arenas"), rows)


def _show_verdict(console: Console, report: Report, has_state: bool) -> None:
    about_state = any(finding.rule not in ("bounds", "alignment") for finding in report.findings)
    if about_state and not report.manifest:
        verdict = "Audit: the methods' state does not line up"
    elif report.findings:
        verdict = "Audit: failed"
    elif report.manifest:
        verdict = "Audit: passed"
    elif has_state and sum(bool(plan.instructions) for plan in report.plans) > 1:
        verdict = "Audit: tensors are in bounds, and the state that the file shows lines up"
    else:
        verdict = "Audit: tensors are in bounds, and no state is shared between methods"
    _section(console, verdict, "bold red" if report.findings else "bold green")
    for finding in report.findings:
        console.print(Padding.indent(_text(str(finding)), 2))


def _share(cost: Cost) -> str:
    share = delegated_share(cost)
    operators = cost.delegated_operators + cost.kernel_operators
    return "-" if share is None else f"{cost.delegated_operators} of {operators} ({share:.0%})"


def _tensor(facts: Facts) -> tuple[str, str]:
    return f"{facts['dtype']}{list(facts['shape'])}", bytes_text(facts["nbytes"])


def _names(names: Iterable[str]) -> str:
    return ", ".join(names) or "-"


def _console() -> Console:
    # In a pipe, a row stays on one line, for grep.
    return Console(width=None if sys.stdout.isatty() else 10_000)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _section(console: Console, title: str, style: str = "bold") -> None:
    console.print()
    console.print(_text(title, style))


def _table(console: Console, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if not rows:
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(column, justify="right" if column in _NUMERIC else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    console.print(Padding.indent(table, 2))
