"""What the rules refuse, and that each remedy works when it is followed."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from twins import Twins, module

import multientry

COUNTS, IMAGES = torch.tensor([1, 3, 0, 2]), torch.randn(2, 1, 6, 6)
ANY_BATCH = ({0: Dim("batch", min=1, max=3)},)


def twins(function, example, shapes=None, model=None):
    return Twins(model or module(), run=(function, (example,), shapes))


def attend(x, chance):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=chance)


def shrink(x, antialias):
    return F.interpolate(x, (4, 4), mode="bilinear", antialias=antialias)


def repeat_and_bound(s, counts):
    repeated = counts.repeat_interleave(counts)
    torch._check(repeated.shape[0] <= 20)
    return repeated


def bound_and_repeat(s, counts):
    torch._check(counts.sum().item() <= 20)
    return counts.repeat_interleave(counts)


# The refused method, words of its remedy, the method that follows the remedy, and the example.
REMEDIES = {
    "one_hot": (lambda s, x: F.one_hot(x), "num_classes", lambda s, x: F.one_hot(x, 4), COUNTS),
    "repeat_interleave": (
        lambda s, x: x.repeat_interleave(x),
        "torch._check",
        bound_and_repeat,
        COUNTS,
    ),
    "dropout": (
        lambda s, x: F.dropout(x),
        "training=False",
        lambda s, x: F.dropout(x, training=False),
        IMAGES,
    ),
    "attention": (lambda s, x: attend(x, 0.1), "dropout_p=0", lambda s, x: attend(x, 0), IMAGES),
    "noise": (lambda s, x: torch.randn_like(x), "as an argument", lambda s, x: x, IMAGES),
    "antialias": (
        lambda s, x: shrink(x.repeat(1, 1, 12, 12), True),
        "antialias=False",
        lambda s, x: shrink(x.repeat(1, 1, 12, 12), False),
        IMAGES,
        ANY_BATCH,
    ),
}


@pytest.mark.parametrize("name", REMEDIES)
def test_a_remedy_works(name):
    refused, words, followed, example, *shapes = REMEDIES[name]
    with pytest.raises(multientry.Error) as caught:
        twins(refused, example, *shapes)
    assert words in caught.value.remedy
    assert "eval()" not in caught.value.remedy
    twins(followed, example, *shapes).call("run", example.flip(0))


@pytest.mark.parametrize("kind", [nn.Dropout, nn.Dropout2d, nn.AlphaDropout, nn.RReLU])
def test_a_random_layer_exports_in_evaluation_mode(kind):
    model = module(layer=kind())
    with pytest.raises(multientry.Error, match="evaluation mode"):
        twins(lambda s, x: s.layer(x), IMAGES, model=model.train())
    twins(lambda s, x: s.layer(x), IMAGES, model=model.eval()).call("run", IMAGES)


@pytest.mark.parametrize("function", [repeat_and_bound, bound_and_repeat])
def test_repeats_may_vary_within_a_bound(function):
    pair = twins(function, COUNTS)
    for counts in (COUNTS * 3, COUNTS * 0, COUNTS):
        pair.call("run", counts)
    pair.refuse("run", COUNTS * 4, match="State is unchanged")
    pair.refuse("run", COUNTS - 1)


def test_bincount_grows_to_its_limit_and_minlength_raises_that():
    pair = twins(lambda s, x: x.bincount(minlength=2), COUNTS)
    for values in (COUNTS * 0, COUNTS, COUNTS + 65_532):
        pair.call("run", values)
    pair.refuse("run", COUNTS - 1)
    with pytest.raises(multientry.Error, match="greater minlength"):
        pair.session.run(COUNTS + 65_533)
    twins(lambda s, x: x.bincount(minlength=70_000), COUNTS).call("run", COUNTS + 65_533)


def test_a_count_of_chosen_experts_has_a_fixed_size():
    def route(s, scores):
        return scores.topk(2).indices.flatten().bincount(minlength=6).tolist()

    twins(route, torch.randn(3, 6)).call("run", torch.randn(3, 6))


def test_a_buffer_keeps_a_transposition_in_place():
    pair = twins(lambda s, x: s.table.t_() + x, COUNTS, model=module(table=torch.randn(4, 4)))
    for _ in range(3):
        pair.call("run", COUNTS)


def test_a_buffer_may_change_its_rank_in_place_only_for_a_while():
    def borrow(s, x):
        total = s.table.unsqueeze_(0) + x
        s.table.squeeze_(0)
        return total

    twins(borrow, COUNTS, model=module(table=torch.randn(4))).call("run", COUNTS)
    with pytest.raises(multientry.Error, match="table"):
        twins(lambda s, x: s.table.unsqueeze_(0) + x, COUNTS, model=module(table=torch.randn(4)))
