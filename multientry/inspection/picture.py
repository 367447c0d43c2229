"""Drawing the arenas: a column for each method, with offset against time."""

import io
import math
import warnings
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, MultipleLocator

from multientry.inspection.report import Report
from multientry.inspection.timeline import Span, timeline
from multientry.lowering.audit.reader import Plan
from multientry.state.errors import Error
from multientry.state.files import write_atomically
from multientry.state.layout import SCRATCH_ARENA, STATE_ARENA
from multientry.state.manifest import RESERVED_PREFIX, RESET_STATE, Manifest
from multientry.terminal import bytes_text, printable

FORMATS = ("png", "svg", "pdf")
USUAL_METHODS, MOST_METHODS = 4, 12
MOST_ARENAS = 4
MOST_LABELS = 24
# In inches.
PANEL_WIDTH, PANEL_HEIGHT, ROW_HEIGHT = 3.4, 2.3, 0.2
COLOURS = {
    "input": "#8fd0b5",
    "output": "#f2cf66",
    "kernel result": "#c9ced6",
    "delegate result": "#c3b1e1",
    "state": "#f0e6d8",
    "read": "#2f7fc1",
    "write": "#d9541e",
}
# Names come from the file, so a dollar sign must not start a formula.
STYLE = {"font.size": 8, "text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "0"}


def draw(report: Report, path: Path, methods: Sequence[str] = ()) -> None:
    """Draws the named methods, or else the few with the most instructions."""
    suffix = path.suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        raise Error(f"Cannot draw {path}.", "Give it one of the suffixes .png, .svg and .pdf.")
    image = io.BytesIO()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        _figure(report, methods).savefig(image, format=suffix, dpi=130, metadata={"Date": None})
    write_atomically(path, [image.getbuffer()])


def _choose(report: Report, names: Sequence[str]) -> tuple[list[Plan], str]:
    """The methods to draw, and a remark if some were left out."""
    plans = {plan.name: plan for plan in report.plans}
    for name in names:
        if name not in plans:
            raise Error(f"{report.path} has no method {name}.", f"It has {', '.join(plans)}.")
    if len(set(names)) > MOST_METHODS:
        raise Error(
            f"A picture holds at most {MOST_METHODS} methods.", "Draw the others in a second."
        )
    if names:
        return [plans[name] for name in dict.fromkeys(names)], ""
    busy = [plan for plan in report.plans if plan.instructions] or list(report.plans)
    busy = [p for p in busy if not p.name.startswith((RESERVED_PREFIX, RESET_STATE))] or busy
    if not busy:
        raise Error(f"{report.path} has no methods to draw.")
    longest = sorted(range(len(busy)), key=lambda i: -len(busy[i].instructions))[:USUAL_METHODS]
    remark = f": the {USUAL_METHODS} longest of {len(busy)} methods" * (len(busy) > USUAL_METHODS)
    return [busy[i] for i in sorted(longest)], remark


def _figure(report: Report, names: Sequence[str]) -> Figure:
    plans, remark = _choose(report, names)
    manifest = report.manifest
    rows = _state_rows(manifest) if manifest else []
    used = {arena for plan in plans for arena, size in plan.arenas.items() if size}
    arenas = [SCRATCH_ARENA] if manifest else sorted(used)[:MOST_ARENAS] or [SCRATCH_ARENA]
    heights = [PANEL_HEIGHT] * len(arenas)
    heights += [ROW_HEIGHT * min(max(len(rows), 6), MOST_LABELS)] if rows else []
    size = (2.4 + PANEL_WIDTH * max(len(plans), 1.5), 1.3 + sum(heights))
    figure = Figure(size, layout="constrained")
    grid = figure.subplots(
        len(heights), len(plans), sharex="col", squeeze=False, height_ratios=heights
    )
    kinds: set[str] = set()
    for column, plan in zip(grid.T, plans, strict=True):
        spans, steps = timeline(plan, manifest), len(plan.instructions) + 2
        kinds.update(span.kind for span in spans)
        for axes, arena in zip(column, arenas, strict=False):
            _draw_arena(axes, [s for s in spans if s.arena == arena], plan.arenas.get(arena), steps)
        if rows:
            _draw_state(column[-1], [s for s in spans if s.arena == STATE_ARENA], rows, steps)
        column[0].set_title(_short(plan.name, 36), fontweight="bold", fontsize=10)
        column[-1].set(xlim=(-1.5, steps - 1.5), xlabel="instruction")
        ticks = MaxNLocator(6, integer=True).tick_values(0, max(steps - 3, 1))
        column[-1].set_xticks([tick for tick in ticks if 0 <= tick <= steps - 3])
    for axes, arena in zip(grid[:, 0], arenas, strict=False):
        axes.set_ylabel("scratch (arena 1)" if manifest else f"arena {arena}", fontweight="bold")
    if manifest and rows:
        _label_state(grid[-1, 0], grid[-1, -1], rows, manifest.state == "shared")
    figure.align_ylabels(grid[:, 0])
    keys = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items() if kind in kinds]
    if keys:
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.suptitle(_short(report.path.name, 60) + remark, fontsize=10)
    return figure


def _draw_arena(axes: Axes, spans: list[Span], size: int | None, steps: int) -> None:
    if not size or size < 0:
        axes.set_yticks([])
        axes.text(0.5, 0.5, "not used", transform=axes.transAxes, ha="center", color="grey")
        return
    _fill(axes, spans, [(span.start, span.end) for span in spans], steps)
    axes.set_ylim(0, size)
    axes.yaxis.set_major_locator(MultipleLocator(2 ** max(math.ceil(math.log2(size / 5)), 2)))
    axes.yaxis.set_major_formatter(lambda offset, _: bytes_text(offset))
    for span in spans:
        width = PANEL_WIDTH * (span.last - span.first + 1) / steps
        height = PANEL_HEIGHT * (span.end - span.start) / size
        label = _short(span.label, 20)
        length = 0.065 * len(label)
        upright = width < length
        if label and max(width, height) > length and min(width, height) > 0.13:
            middle = ((span.first + span.last) / 2 - 1, (span.start + span.end) / 2)
            turn = 90 * upright
            axes.text(*middle, label, ha="center", va="center", rotation=turn, size=7, clip_on=True)


def _state_rows(manifest: Manifest) -> list[tuple[int, int, str]]:
    """Each block's first byte, size and name, by offset. A block that holds no buffer has none."""
    names: dict[int, str] = {}
    for buffer in manifest.buffers:
        names[buffer.block] = ", ".join(filter(None, (names.get(buffer.block), buffer.name)))
    blocks = manifest.blocks
    rows = [(blocks[number].offset, blocks[number].nbytes, name) for number, name in names.items()]
    return sorted(row for row in rows if row[1])


def _draw_state(
    axes: Axes, spans: list[Span], rows: list[tuple[int, int, str]], steps: int
) -> None:
    """Every block gets a row of one height: to scale, a counter would vanish beside a cache."""
    shown, extents = [], []
    for span in spans:
        row = max(bisect_right(rows, span.start, key=lambda row: row[0]) - 1, 0)
        offset, size, _ = rows[row]
        if offset <= span.start < offset + size:
            shown.append(span)
            extents.append((row + (span.start - offset) / size, row + (span.end - offset) / size))
    for row in range(0, len(rows), 2 * _stride(rows)):
        axes.axhspan(row, row + _stride(rows), color=COLOURS["state"], alpha=0.6, lw=0, zorder=0)
    _fill(axes, shown, extents, steps)
    axes.set(ylim=(0, len(rows)), yticks=[])


def _label_state(left: Axes, right: Axes, rows: list[tuple[int, int, str]], shared: bool) -> None:
    numbers = range(0, len(rows), _stride(rows))
    left.set_yticks([n + 0.5 for n in numbers], [_short(rows[n][2], 30) for n in numbers])
    left.set_ylabel("state (arena 2)" if shared else "state (caller's)", fontweight="bold")
    if shared:
        offsets = right.secondary_yaxis("right")
        offsets.set_yticks(list(numbers), [bytes_text(rows[n][0]) for n in numbers])


def _stride(rows: list[tuple[int, int, str]]) -> int:
    """How many rows share a label. It is odd, so that keys and values are both named."""
    return math.ceil(len(rows) / MOST_LABELS) | 1


def _fill(axes: Axes, spans: list[Span], extents: list[tuple[float, float]], steps: int) -> None:
    crowded = steps > 150
    for kind, colour in COLOURS.items():
        boxes = []
        for span, (low, high) in zip(spans, extents, strict=True):
            if span.kind == kind:
                left, right = span.first - 1.5, span.last - 0.5
                boxes.append([(left, low), (left, high), (right, high), (right, low)])
        # An outline in its own colour keeps a box that is under a pixel wide in sight.
        mark = kind in ("read", "write")
        edge = colour if mark or crowded else "#555555"
        width = 1.2 if mark else 0.5
        axes.add_collection(PolyCollection(boxes, facecolor=colour, edgecolor=edge, lw=width))


def _short(text: str, length: int) -> str:
    """Names differ most at their ends, so the start is what goes."""
    text = printable(text)
    return text if len(text) <= length else "…" + text[1 - length :]
