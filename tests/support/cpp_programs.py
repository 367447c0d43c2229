"""The programs that the C++ tests export. Each is a module, so that eager can run it too."""

import math
import mmap
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim

import multientry


def ramp(*shape, start=0):
    return torch.arange(math.prod(shape), dtype=torch.float32).reshape(shape) + start


class Counter(nn.Module):
    def __init__(self, size=4, initial=10.0):
        super().__init__()
        self.register_buffer("total", torch.full((size,), initial))

    def init(self):
        self.total.fill_(0)

    def tick(self):
        self.total.add_(1)

    def step(self, x):
        return self.total.add_(x)

    def peek(self):
        return self.total

    def builder(self):
        builder = multientry.Builder(self)
        for method in (self.init, self.tick, self.peek):
            builder.method(method)
        builder.method(self.step, example=(torch.ones_like(self.total),))
        return builder


CONSTANTS = {
    "rate": 16000,
    "gain": 0.1,
    "causal": True,
    "title": "Notes",
    "window": ramp(3, start=1),
    "stops": [2, 7, 2**40],
}


class Notebook(nn.Module):
    """A cache with a position, a buffer that is a view of another, and every kind of signature."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.project = nn.Linear(4, 4)
        self.register_buffer("rows", torch.zeros(8, 4))
        self.register_buffer("position", torch.tensor(0))
        self.register_buffer("écrit", torch.tensor(False))
        self.register_buffer("grid", ramp(3, 4))
        self.register_buffer("column", self.grid[:, 1])

    def append(self, x):
        self.rows.index_copy_(0, self.position + torch.arange(x.shape[0]), self.project(x))
        self.position.add_(x.shape[0])
        self.écrit.fill_(True)
        return self.rows.sum(0)

    def blend(self, x, gain=0.5, offset=-2, flip=False):
        self.column.add_(x)
        return self.grid.sum(1) * gain + offset + flip

    def peek(self):
        return self.rows

    def edge(self):
        return self.grid[0, :3]

    def summary(self, x):
        ends = (x[0] + self.position, x[-1])
        return {"total": x.sum(), "length": x.shape[0], "none": None, "unit": "m", "ends": ends}

    def nested(self, pair, options):
        return (pair[0] - pair[1]) * options["gain"]

    def tied(self, short, double):
        return short.sum() - double.sum()

    def branch(self, x, negate):
        return -x if negate else x

    def cross(self, a, b):
        return a * 2 - b, b * 3 + a

    def shift(self, x):
        x.add_(1)
        return x * 2, x

    def add_to(self, target, source):
        target.add_(source)

    def builder(self):
        builder = multientry.Builder(self)
        x, y, n = ramp(3), ramp(3), Dim("n", min=2, max=4)
        builder.method(self.append, example=(ramp(3, 4),), dynamic_shapes=({0: n},))
        builder.method(self.blend, example=(x,))
        builder.method(self.peek)
        builder.method(self.edge)
        builder.method(self.summary, example=(x,), dynamic_shapes=({0: Dim("m", min=2, max=9)},))
        builder.method(self.nested, example=((x, y), {"mode": "fast", "gain": 2.0, "mask": None}))
        builder.method(self.tied, example=(x, ramp(6)), dynamic_shapes=({0: n}, {0: 2 * n}))
        builder.method(self.branch, example=(x, True))
        builder.method(self.cross, example=(x, y))
        builder.method(self.shift, example=(x,))
        builder.method(self.add_to, example=(x, y))
        builder.reset()
        for name, value in CONSTANTS.items():
            builder.constant(name, value)
        return builder


class Heavy(nn.Module):
    """Three methods over one 4 MiB weight."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(1024, 1024, bias=False)
        self.register_buffer("hidden", torch.zeros(1, 1024))

    def first(self, x):
        self.hidden.copy_(self.layer(x / 1024))

    def second(self):
        return self.layer(self.hidden)[0, :4]

    def third(self):
        return self.layer(self.hidden + 1)

    def builder(self):
        builder = multientry.Builder(self)
        builder.method(self.first, example=(ramp(1, 1024),))
        builder.method(self.second)
        builder.method(self.third)
        return builder


class Cache(nn.Module):
    """Large buffers that fill from the start, in different dimensions and over different values."""

    def __init__(self):
        super().__init__()
        self.register_buffer("values", torch.zeros(4, 2048, 64))
        self.register_buffer("places", torch.full((3, 2048), -1, dtype=torch.int16))
        self.register_buffer("row", self.places[1])
        self.register_buffer("spectrum", torch.zeros(2048, dtype=torch.complex64))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def step(self):
        self.values.index_copy_(1, self.position, (self.position + 0.5).expand(4, 1, 64))
        self.places.index_copy_(1, self.position, self.position.short().expand(3, 1))
        phase = torch.complex(self.position.float(), self.position + 1.0)
        self.spectrum.index_copy_(0, self.position, phase)
        self.position.add_(1)

    def builder(self):
        builder = multientry.Builder(self)
        builder.method(self.step)
        return builder

    def after(self, steps):
        for _ in range(steps):
            self.step()
        return self


class Remembering(nn.Module):
    """State in Python: an attribute that starts as None, a number and a tensor that grows."""

    def __init__(self):
        super().__init__()
        self.hidden, self.count, self.seen = None, 0, {"row é": torch.zeros(0, 3)}

    def step(self, x):
        self.hidden = x if self.hidden is None else self.hidden / 2 + x
        self.count += 1
        self.seen["row é"] = torch.cat([self.seen["row é"], x[None]])
        return self.hidden * self.count + self.seen["row é"].sum(0)

    def builder(self):
        builder = multientry.Builder(self, max_length=200)
        builder.method(self.step, example=(ramp(3),))
        return builder


class Learning(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(ramp(3))
        self.optimiser = torch.optim.Adam([self.weight], lr=0.1)

    def learn(self, x):
        self.optimiser.zero_grad()
        loss = (self.weight @ x).square()
        loss.backward()
        self.optimiser.step()
        return loss.detach()

    def builder(self):
        builder = multientry.Builder(self)
        builder.method(self.learn, example=(ramp(3),))
        return builder


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


AWKWARD_METHODS = [
    *["class", "class_", "café", "cafe", "load", "errno", "EOF", "linux", "assert", "Awkward"],
    *["Tensor", "std", "步", "2 b", "__LINE__", "signals", '*/ #define INJECTED "??/\\'],
]
AWKWARD_TEXT = (
    'ends */ \\\n#define INJECTED\r#define INJECTED ??/\n%s %n "\u202e \u2028 é1 \U0001f600\\'
)


def awkward_builder():
    builder = multientry.Builder()
    builder.buffer(AWKWARD_TEXT, torch.zeros(1))
    for number, name in enumerate(AWKWARD_METHODS):
        builder.constant(name, number)
    builder.constant("text", AWKWARD_TEXT)

    def mix(s, this, MixResult, std, multientry_call, mode=AWKWARD_TEXT):
        total = getattr(s, AWKWARD_TEXT).add_(this + MixResult)
        return {"new": total * std, "a b": total * multientry_call, "a-b": total + 5}

    mix.__doc__ = AWKWARD_TEXT
    builder.method(mix, example=(torch.ones(1), torch.ones(1), 5, 1.5))
    return builder
