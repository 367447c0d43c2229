"""Export time, against the number of layers and of methods."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import multientry
from benchmarks import programs
from benchmarks.figures import Section, Table, at_least, at_most
from benchmarks.settings import Settings
from benchmarks.workloads import Attention, noise

_WIDTH = 64
_ARGUMENTS = noise(1, _WIDTH), torch.tensor([3])


class Stack(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Attention(_WIDTH, 64) for _ in range(layers))

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        for layer in self.layers:
            token = layer(token, position)
        return token


def run(settings: Settings) -> Section:
    fewest, *_, most = settings.counts
    before = settings.counts[-2]
    shapes = [(n, fewest) for n in settings.counts] + [(fewest, n) for n in settings.counts[1:]]
    _ours(1, 1)
    rounds = [{shape: _seconds(_ours, *shape) for shape in shapes} for _ in range(3)]
    ours = {shape: statistics.median(times[shape] for times in rounds) for shape in shapes}
    rows = {}
    for shape in shapes:
        stock = _stock_seconds(*shape, settings)
        rows["{} x {}".format(*shape)] = {
            "multientry": ours[shape],
            "stock": stock,
            "stock / ours": stock / ours[shape],
        }
    growth = {
        "layers": ours[most, fewest] / ours[before, fewest] / (most / before),
        "methods": ours[fewest, most] / ours[fewest, before] / (most / before),
    }
    return Section(
        (Table("CPU-seconds to export:", "Layers x methods", rows),),
        (
            at_most(f"Export: time a layer or method, at {most} / at {before}", 1.25, growth),
            at_least(
                "Export: stock / ours", 1, {name: row["stock / ours"] for name, row in rows.items()}
            ),
        ),
    )


def _seconds(export: Callable[[int, int], Any], layers: int, methods: int) -> float:
    start = time.process_time()
    export(layers, methods)
    return time.process_time() - start


def _ours(layers: int, methods: int) -> None:
    model = Stack(layers).eval()
    builder = multientry.Builder(model)
    for number in range(methods):
        builder.method(model.forward, example=_ARGUMENTS, name=f"step_{number}")
    builder.export()


@torch.no_grad()
def _stock(layers: int, methods: int) -> bytes:
    model = Stack(layers).eval()
    exported = {f"step_{n}": torch.export.export(model, _ARGUMENTS) for n in range(methods)}
    return programs.stock_lowered(exported, xnnpack=True, reinplace=False).buffer


@functools.cache
def _warm_stock() -> None:
    """The first export in a process also imports much of the exporter."""
    _stock(1, 1)


def _stock_seconds(layers: int, methods: int, settings: Settings) -> float:
    path = programs.stock_folder(settings) / f"export-{layers}-{methods}.txt"
    if not path.exists():
        _warm_stock()
        path.write_text(str(_seconds(_stock, layers, methods)))
    return float(path.read_text())
