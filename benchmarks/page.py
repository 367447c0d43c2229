"""Figures as Markdown, and their places in the manual's page."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from benchmarks.figures import Cell, Section, Table

_PLACE = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def update(record: Mapping[str, Section], path: Path) -> None:
    """Rewrites what lies between the page's markers, and leaves its prose alone."""
    texts = {name: tables(section) for name, section in record.items()}
    machines = dict.fromkeys(section.conditions for section in record.values())
    texts = {"machine": "\n\n".join(machines)} | texts
    page = path.read_text(encoding="utf-8") if path.exists() else "# Performance\n"
    placed = {match[2] for match in _PLACE.finditer(page)}
    page += "".join(f"\n<!-- figures: {n} -->\n<!-- end -->\n" for n in texts if n not in placed)
    page = _PLACE.sub(lambda m: f"{m[1]}\n{texts.get(m[2], 'Not measured.')}\n\n{m[3]}", page)
    path.write_text(page, encoding="utf-8")


def tables(section: Section) -> str:
    return "\n\n".join([*(f"{t.title}\n\n{_grid(t)}" for t in section.tables), *section.notes])


def goals(sections: Iterable[Section]) -> str:
    """For the terminal, where a contributor looks for a figure that has got worse."""
    rows: dict[str, dict[str, Cell]] = {
        goal.what: {
            "Goal": f"{goal.side} {goal.bound:g}",
            "Measured": goal.value,
            "Worst case": "" if math.isnan(goal.value) else goal.where,
            "Met": "not run" if math.isnan(goal.value) else "yes" if goal.met else "**no**",
        }
        for section in sections
        for goal in section.goals
    }
    return _grid(Table("", "Figure", rows))


def _grid(table: Table) -> str:
    columns = table.columns
    words = {c for row in table.rows.values() for c, cell in row.items() if isinstance(cell, str)}
    lines = [
        [table.corner, *columns],
        ["---", *("---" if column in words else "---:" for column in columns)],
        *([name, *(text(row.get(c, "")) for c in columns)] for name, row in table.rows.items()),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def text(cell: Cell) -> str:
    """Three significant digits, or the whole number."""
    if isinstance(cell, str):
        return cell
    if math.isnan(cell):
        return ""
    if isinstance(cell, int) or cell == 0 or abs(cell) >= 99.95:
        return f"{cell:,.0f}"
    return f"{cell:#.3g}"
