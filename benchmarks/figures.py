"""What a section found. A figure that could not be measured is NaN, and null in the JSON."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import attrs
from attrs import frozen

Cell = float | str


@frozen
class Table:
    """`rows` maps a row's name to its cells, by column. `corner` heads the names."""

    title: str
    corner: str
    rows: Mapping[str, Mapping[str, Cell]]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows.values() for column in row))


@frozen
class Goal:
    """`where` names the worst case, when the goal covers several."""

    what: str
    side: Literal["at most", "at least"]
    bound: float
    value: float
    where: str = ""

    @property
    def met(self) -> bool:
        return self.value <= self.bound if self.side == "at most" else self.value >= self.bound


@frozen
class Section:
    tables: tuple[Table, ...]
    goals: tuple[Goal, ...]
    notes: tuple[str, ...] = ()
    conditions: str = ""
    seconds: float = 0.0


def at_most(what: str, bound: float, values: float | Mapping[str, float]) -> Goal:
    return Goal(what, "at most", bound, *_worst(values, 1))


def at_least(what: str, bound: float, values: float | Mapping[str, float]) -> Goal:
    return Goal(what, "at least", bound, *_worst(values, -1))


def _worst(values: float | Mapping[str, float], sign: int) -> tuple[float, str]:
    cases = values if isinstance(values, Mapping) else {"": values}
    where = max(cases, key=lambda case: (math.isnan(cases[case]), sign * cases[case]), default="")
    return cases.get(where, math.nan), where


def least(values: Iterable[float]) -> float:
    return min(values, default=math.nan)


def write(record: Mapping[str, Section], path: Path) -> None:
    plain = {name: attrs.asdict(section) for name, section in record.items()}
    rounded = json.loads(
        json.dumps(plain),
        parse_float=lambda text: float(f"{float(text):.5g}"),
        parse_constant=lambda _: None,
    )
    path.write_text(json.dumps(rounded, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def read(path: Path) -> dict[str, Section]:
    if not path.exists():
        return {}
    plain = json.loads(path.read_text(encoding="utf-8"), object_hook=_with_nans)
    return {
        name: Section(
            tuple(Table(**table) for table in section["tables"]),
            tuple(Goal(**goal) for goal in section["goals"]),
            tuple(section["notes"]),
            section["conditions"],
            section["seconds"],
        )
        for name, section in plain.items()
    }


def _with_nans(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: math.nan if value is None else value for name, value in fields.items()}
