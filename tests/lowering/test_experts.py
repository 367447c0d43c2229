"""A product with chosen matrices multiplies by each in place, and copies none."""

import pytest
import torch
from torch.export import Dim
from twins import BACKENDS, Twins, module

EXPERTS, OUTPUTS, INPUTS, ACTIVE = 5, 48, 64, 2
SPELLINGS = {
    "weights first": lambda s, x, e: s.up[e.flatten()] @ x.repeat_interleave(ACTIVE, 0)[..., None],
    "inputs first": lambda s, x, e: x[:, None] @ s.down[e[:, 0]],
    "transposed": lambda s, x, e: x[:, None, None] @ s.up[e].mT,
    "einsum": lambda s, x, e: torch.einsum("ti,taoi->tao", x, s.up[e]),
}


def mixture():
    up, down = torch.randn(EXPERTS, OUTPUTS, INPUTS), torch.randn(EXPERTS, INPUTS, OUTPUTS)
    return module(up=up / 8, down=down / 8)


def tokens(count):
    return torch.randn(count, INPUTS), torch.randint(-1, EXPERTS, (count, ACTIVE))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_experts_cost_no_copy_of_their_weights(name, backend):
    count = Dim("count", min=1, max=32)
    declared = (SPELLINGS[name], tokens(4), ({0: count}, {0: count}))
    pair = Twins(mixture(), backend, run=declared)
    for size in (1, 32, 3):
        pair.call("run", *tokens(size))
    pair.refuse("run", torch.ones(1, INPUTS), torch.full((1, ACTIVE), EXPERTS))
    assert pair.cost("run").scratch < 32 * OUTPUTS * INPUTS * 4 / 3


def test_no_tokens_need_no_expert():
    count = Dim("count", max=4)
    pair = Twins(mixture(), run=(SPELLINGS["inputs first"], tokens(3), ({0: count}, {0: count})))
    pair.call("run", *tokens(0))


def test_experts_that_are_state_stay_alive():
    pair = Twins(mixture(), run=(SPELLINGS["einsum"], tokens(1)), learn=lambda s: s.up.mul_(2))
    pair.call("learn")
    pair.call("run", *tokens(1))
