"""Small programs for the tests of sessions, snapshots and verify."""

from collections import namedtuple

import torch
from torch import nn
from torch.export import Dim

import multientry

Pair = namedtuple("Pair", ["low", "high"])


def rand(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def saved(builder, path, *options, **keywords):
    builder.export(*options, **keywords, verify=False).save(path)
    return path


def assert_state_is(session, model):
    torch.testing.assert_close(dict(session.state), dict(model.named_buffers()))


class Notebook(nn.Module):
    """Weights, a cache with a cursor, and a buffer that does not start at zero."""

    def __init__(self, seed=0, rows=8):
        super().__init__()
        self.mix = nn.Linear(4, 4).requires_grad_(False)
        self.mix.weight.copy_(rand(4, 4, seed=seed))
        self.mix.bias.copy_(rand(4, seed=seed))
        self.register_buffer("rows", torch.zeros(rows, 4))
        self.register_buffer("length", torch.tensor(0))
        self.register_buffer("level", torch.arange(4.0))

    def append(self, x):
        """Adds rows after the last."""
        self.level.add_(x.sum(0))
        self.rows.index_copy_(0, self.length + torch.arange(x.shape[0]), self.mix(x))
        self.length.add_(x.shape[0])
        return self.rows.sum(0) + self.level

    def put(self, index, row):
        self.level.mul_(2)
        self.rows[index] = row

    def peek(self):
        return self.level

    def drain(self, into):
        into.add_(self.level)
        self.level.zero_()

    def builder(self):
        builder = multientry.Builder(self)
        shapes = ({0: Dim("n", min=2, max=4)},)
        builder.method(self.append, example=(rand(3, 4),), dynamic_shapes=shapes)
        builder.method(self.put, example=(1, rand(4)))
        builder.method(self.peek)
        builder.method(self.drain, example=(rand(2, 4),))
        builder.reset()
        return builder


class Signatures(nn.Module):
    """A method for each way to pass arguments and to return results."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def image(self, x):
        self.calls.add_(1)
        return x.flatten(1).cumsum(1)

    def tied(self, x, y, pairs):
        self.calls.add_(1)
        return x.sum(1) * y + pairs.sum()

    def nested(self, batch, bounds):
        self.calls.add_(1)
        total = batch["x"] + batch["more"][0] - batch["more"][1]
        return {"pair": Pair(total - bounds.low, total + bounds.high), "rest": [None, "done", 3]}

    def numbers(self, x, count, scale=0.5, *, mode="sum"):
        self.calls.add_(1)
        return x * scale + count

    def variadic(self, first, /, *rest):
        self.calls.add_(1)
        return first - sum(rest)

    def accumulate(self, into, x):
        self.calls.add_(1)
        into.add_(x)

    def builder(self):
        builder, n, k = multientry.Builder(self), Dim("n", min=2, max=6), Dim("k", max=4)
        builder.method(self.image, example=(rand(2, 3, 4, 5),))
        builder.method(
            self.tied,
            example=(rand(3, 2), rand(3), rand(4)),
            dynamic_shapes=({0: n}, {0: n}, {0: 2 * k}),
        )
        batch = {"x": rand(2), "more": [rand(2), rand(2)]}
        builder.method(self.nested, example=(batch, Pair(rand(2), rand(2))))
        builder.method(self.numbers, example=(rand(2), 3))
        builder.method(self.variadic, example=(rand(2), rand(2), rand(2)))
        builder.method(self.accumulate, example=(rand(2, 3), rand(2, 3)))
        builder.constant("limits", {"rows": 8, "name": "café"})
        return builder
