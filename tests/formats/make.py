"""Writes the files of the current format version: `python tests/formats/make.py`.

Later releases must open them, so run this only for a version that has not been released.
"""

from pathlib import Path

import torch
from torch import nn
from torch.export import Dim

import multientry
from multientry.state.manifest import FORMAT_VERSION

PROMPT = torch.linspace(-1, 1, 6).view(2, 3)


class Tape(nn.Module):
    """Uses each part of a manifest: weights, sizes, checks, numbers, defaults and groups."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(3, 2).requires_grad_(False)
        self.mix.weight.copy_(torch.tensor([[1, -2, 0.5], [0.25, 3, -1]]))
        self.mix.bias.copy_(torch.tensor([0.5, -0.5]))
        self.register_buffer("rows", torch.ones(6, 2))
        self.register_buffer("length", torch.tensor(0))

    def append(self, x, scale=2.0):
        self.rows.index_copy_(0, self.length + torch.arange(x.shape[0]), self.mix(x) * scale)
        self.length.add_(x.shape[0])
        return {"sum": self.rows.sum(0), "added": (x.shape[0], None)}

    def read(self, into):
        into.copy_(self.rows[0])


def tape_builder():
    model = Tape()
    builder = multientry.Builder(model)
    builder.method(model.append, example=(PROMPT,), dynamic_shapes={"x": {0: Dim("n", max=4)}})
    builder.method(model.read, example=(torch.zeros(2),))
    builder.constant("name", "tape")
    builder.reset()
    return builder


def main():
    folder = Path(__file__).parent / f"version_{FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    for state in ("shared", "caller"):
        tape_builder().export(state=state).save(folder / f"{state}.pte")
    session = multientry.load(folder / "shared.pte")
    session.append(PROMPT)
    session.snapshot().save(folder / "prompt.safetensors")


if __name__ == "__main__":
    main()
