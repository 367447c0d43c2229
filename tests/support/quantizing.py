"""Small models of one method, for the tests of quantisation."""

import torch
from torch import nn
from twins import module

import multientry


def relative_error(ours, exact):
    return float((ours - exact).norm() / exact.norm())


def forward_of(model, x, shapes=None):
    builder = multientry.Builder(model.eval().requires_grad_(False))
    builder.method(lambda s, x: s(x), example=(x,), dynamic_shapes=shapes, name="run")
    return builder


def loaded(program, tmp_path):
    program.save(tmp_path / "model.pte")
    return multientry.load(tmp_path / "model.pte")


def stored_bytes(program):
    return sum(constant.nbytes for constant in program.constants)


class Call(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function, self.members = function, module(**members)

    def forward(self, x):
        return self.function(self.members, x)


def parameter(*shape):
    return nn.Parameter(torch.randn(shape))
