"""Programs that look like a case that a pass or a rule knows, and are not that case."""

import math

import pytest
import torch
import torch.nn.functional as F
from quantizing import Call, forward_of, loaded, parameter, relative_error
from torch.export import Dim
from twins import BACKENDS, Twins, module

import multientry

LEAST = torch.finfo(torch.float32).min
TWO_MASKS = {
    "filled": lambda x, one, other: x.masked_fill(one, LEAST).masked_fill(other, LEAST),
    "added": lambda x, one, other: x + one * LEAST + other * LEAST,
    "both": lambda x, one, other: x.masked_fill(one, -math.inf).masked_fill(other, LEAST),
}


@pytest.mark.parametrize("name", TWO_MASKS)
def test_a_row_that_an_earlier_mask_closes_attends_over_the_whole_cache(name):
    def attend(s, q, padding, length):
        places = torch.arange(64)
        scores = TWO_MASKS[name](q @ s.keys.T, places < padding, places >= length)
        return scores.softmax(-1) @ s.keys

    example = (torch.randn(2, 8), torch.tensor(2), torch.tensor(5))
    model = module(keys=torch.randn(64, 8))
    pair = Twins(model, attend=(attend, example), clear=lambda s: s.keys.zero_())
    pair.call("attend", *example)
    pair.call("attend", example[0], torch.tensor(5), torch.tensor(5))


def test_a_cache_that_starts_with_nan_gives_nan_as_in_eager():
    def step(s, x, position):
        s.cache[:, position] = x
        mask = torch.arange(64) <= position[:, None]
        return F.scaled_dot_product_attention(x, s.cache, s.cache, mask)

    example = (torch.randn(2, 1, 8), torch.tensor([0]))
    pair = Twins(module(cache=torch.full((2, 64, 8), math.nan)), step=(step, example))
    assert pair.call("step", *example).isnan().all()


def test_chosen_experts_that_are_rounded_on_their_way_stay_rounded():
    def run(s, x, chosen):
        return x @ s.experts[chosen].bfloat16().float()

    example = (torch.randn(2, 1, 64), torch.tensor([3, 1]))
    Twins(module(experts=torch.randn(4, 64, 48)), run=(run, example)).call("run", *example)


@pytest.mark.parametrize(("floor", "gain"), [(0.5, 1), (1e-6, 2)])
def test_only_a_rounding_that_xnnpack_repeats_is_left_to_it(floor, gain, tmp_path):
    def layer(s, x):
        low, high = x.min().clamp(max=0), x.max().clamp(min=0)
        scale = ((high - low) / 255).clamp(min=floor)
        zero = -128 - (low / scale).round()
        levels = ((x * (scale * gain if gain > 1 else scale).reciprocal()).round() + zero).clamp(
            -128, 127
        )
        return F.linear((levels - zero) * scale, s.weight)

    model, x = Call(layer, weight=parameter(32, 64)), torch.randn(4, 64)
    run = loaded(forward_of(model, x).export(quantize="int8", verify=False), tmp_path).run
    assert relative_error(run(x), model(x)) < 0.02


def test_a_write_over_elements_still_to_be_read_is_refused_at_a_dynamic_size():
    def smear(s, x):
        x[:, 1:] += x[:, :-1]

    with pytest.raises(multientry.Error, match="has yet to read"):
        Twins(module(), run=(smear, (torch.ones(2, 5),), ({1: Dim("n", min=2, max=9)},)))


SCORES = torch.tensor([[math.nan, 1, 2], [1, math.nan, 0.5], [0.5, 3, math.nan]])
AS_IN_EAGER = {
    "the sign of a quotient of zero": lambda x: (x * 0 // -3).reciprocal(),
    "margin": lambda x: F.multi_margin_loss(x, torch.tensor([0, 0, 1]), 2, reduction="none"),
    "labels": lambda x: F.multilabel_margin_loss(x, torch.tensor([[0, -1, 1]] * 3)),
    "bags": lambda x: F.embedding_bag(torch.tensor([[0, 1], [1, 2]]), x, mode="max"),
    "empty attention": lambda x: F.scaled_dot_product_attention(
        x[None, :0], *[x.expand(2, 3, 3)] * 2
    ),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", AS_IN_EAGER)
def test_an_unusual_value_gives_what_eager_gives(name, backend):
    Twins(module(), backend, run=(lambda s, x: AS_IN_EAGER[name](x), (SCORES,))).call("run", SCORES)
