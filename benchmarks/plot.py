"""The picture at the top of the manual's page."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.figures import Section, Table
from benchmarks.page import text

_OURS, _OURS_LIGHT, _PEER, _PEER_LIGHT = "#1565c0", "#90caf9", "#616161", "#c7c7c7"
_COLOURS = {"multientry": _OURS, "eager": "#ef6c00", "stock best": _PEER}


def draw(record: Mapping[str, Section], path: Path) -> None:
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    panels = figure.subplots(1, 2)
    for axes, name, panel in zip(panels, ("writes", "race"), (_writes, _race), strict=True):
        axes.spines[["top", "right"]].set_visible(False)
        if name in record:
            panel(axes, record[name].tables)
        else:
            axes.set_axis_off()
    figure.savefig(path, dpi=110)


def _writes(axes: Any, tables: tuple[Table, ...]) -> None:
    """A dot for each spelling, and a line through their medians."""
    by_size = tables[:3]
    for shift, (contestant, colour) in zip((0, -0.06, 0.06), _COLOURS.items(), strict=True):
        times = np.array([[row[contestant] for row in table.rows.values()] for table in by_size])
        places = np.arange(len(by_size)) + shift
        axes.plot(places, times, "o", color=colour, alpha=0.35, markersize=4)
        axes.plot(places, np.nanmedian(times, axis=1), color=colour, label=contestant)
    axes.set_xticks(range(len(by_size)), [table.corner for table in by_size])
    axes.set(yscale="log", ylabel="µs a call", title="One row of a cache: a dot for each spelling")
    axes.legend(frameon=False)


def _race(axes: Any, tables: tuple[Table, ...]) -> None:
    table = tables[0]
    early, late = table.columns[:2]
    names = [name for name, row in table.rows.items() if not math.isnan(float(row[late]))]
    for shift, column, ours, peer in (
        (-0.2, early, _OURS_LIGHT, _PEER_LIGHT),
        (0.2, late, _OURS, _PEER),
    ):
        times = [table.rows[name][column] for name in names]
        colours = [ours if name.startswith("multientry") else peer for name in names]
        bars = axes.barh(np.arange(len(names)) + shift, times, 0.4, color=colours, label=column)
        axes.bar_label(bars, list(map(text, times)), padding=2, fontsize=7)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set(xlabel="ms a token", title="A language model, decoding")
    axes.legend(frameon=False, loc="lower right")
