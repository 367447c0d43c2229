"""State is found wherever Python can keep it, and export leaves each such place as it was."""

import dataclasses
import functools
import gc
import random
import types
from collections import namedtuple

import attrs
import numpy as np
import pytest
import torch
from torch import nn
from twins import Twins, assert_same, module

import multientry

Pair = namedtuple("Pair", "h c")
total = torch.zeros(2)
table = torch.ones(2)


@dataclasses.dataclass(slots=True)
class Slotted:
    h: torch.Tensor
    c: torch.Tensor


@attrs.frozen
class Frozen:
    h: torch.Tensor
    c: torch.Tensor


def built(model, *steps):
    builder = multientry.Builder(model)
    for step in steps:
        builder.method(step, example=(torch.ones(2),))
    return builder


def verified(builder, folder):
    builder.export().save(folder / "model.pte")
    assert multientry.verify(builder, folder / "model.pte", sequences=2).compared["step"] > 2
    return multientry.load(folder / "model.pte")


def counts(session):
    return [session.step(torch.ones(2))[0].item() for _ in range(3)]


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda h, c: (h, c), tuple),
        (lambda h, c: [h, c], tuple),
        (Pair, tuple),
        (lambda h, c: {"h": h, "c": c}, dict.values),
        (lambda h, c: [(h,), {"c": c}], lambda kept: (kept[0][0], kept[1]["c"])),
        (lambda h, c: types.SimpleNamespace(h=h, c=c), lambda kept: (kept.h, kept.c)),
        (Slotted, lambda kept: (kept.h, kept.c)),
        (Frozen, lambda kept: (kept.h, kept.c)),
    ],
)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_group_of_tensors_is_written_or_assigned_whole(pack, unpack, in_place, tmp_path):
    def step(s, x):
        h, c = unpack(s.kept)
        if in_place:
            return c.add_(h.add_(x))
        s.kept = pack(h + x, c + h + x)
        return c + h + x

    kept = pack(torch.zeros(2), torch.zeros(2))
    model = module(kept=kept)
    assert counts(verified(built(model, step), tmp_path)) == [1, 3, 6]
    assert model.kept is kept
    assert [tensor.tolist() for tensor in unpack(kept)] == [[0, 0]] * 2


def test_an_lstm_keeps_its_state_in_a_tuple(tmp_path):
    def step(s, x):
        y, s.hidden = s.lstm(x[None], s.hidden)
        return y

    model = module(lstm=nn.LSTM(2, 3), hidden=(torch.zeros(1, 3), torch.zeros(1, 3)))
    assert list(verified(built(model, step), tmp_path).state) == ["hidden.0", "hidden.1"]


def test_a_slot_is_assigned(tmp_path):
    def step(s, x):
        s.kept.h = s.kept.h + x
        return s.kept.h

    model = module(kept=Slotted(torch.zeros(2), torch.zeros(2)))
    assert counts(verified(built(model, step), tmp_path)) == [1, 2, 3]
    assert model.kept.h.tolist() == [0, 0]


def add_to_total(x):
    global total
    total = total + x
    return total


def test_a_helper_assigns_a_global_that_is_named_like_a_buffer(tmp_path):
    def step(s, x):
        return add_to_total(x) + s.total

    builder = built(module(total=torch.full((2,), 10.0)), step)
    assert counts(verified(builder, tmp_path)) == [11, 12, 13]
    assert total.tolist() == [0, 0]


class Counting(nn.Module):
    calls, total = 0, torch.zeros(2)

    def step(self, x):
        Counting.total = Counting.total + x
        return Counting.total

    def forward(self, x):
        type(self).calls += 1
        return x * self.calls


def test_a_class_attribute_is_state(tmp_path):
    model = Counting()
    assert counts(verified(built(model, model.step), tmp_path)) == [1, 2, 3]
    assert counts(verified(built(module(inner=model), step), tmp_path)) == [1, 2, 3]
    assert (Counting.calls, Counting.total.tolist()) == (0, [0, 0])


def step(s, x):
    return s.inner(x)


def grows(s, x):
    s.first = [*s.first[-2:], x]


def takes_the_others_list(s, x):
    s.first = s.second


def gives_both_one_list(s, x):
    s.first = s.second = [x + 1]


def leaves_a_second_name_behind(s, x):
    s.third = [x + 1]


@pytest.mark.parametrize(
    "step", [grows, takes_the_others_list, gives_both_one_list, leaves_a_second_name_behind]
)
def test_a_new_list_may_change_what_the_names_reach(step):
    def bump(s):
        s.first[0], s.third[0] = s.first[0] + 1, s.third[0] + 2
        return s.first[0], s.first[-1], s.second[0], s.third[0], s.fourth[0]

    third = [torch.zeros(2)]
    model = module(first=[torch.zeros(2)], second=[torch.zeros(2)], third=third, fourth=third)
    names = ["first", "second", "third", "fourth"]
    pair = Twins(model, notes=names, step=(step, (torch.ones(2),)), bump=bump)
    for _ in range(3):
        assert_same(pair.session.bump(), pair.functions["bump"]())
        pair.session.step(x := torch.randn(2)), pair.functions["step"](x)


def test_only_tensors_that_are_the_models_or_are_read_count_as_its_weights(tmp_path, monkeypatch):
    def step(s, x):
        return x + s.table if s.training else x * table

    def digest(training):
        built(module(table=torch.ones(2)).train(training), step).export().save(tmp_path / "a.pte")
        return multientry.load(tmp_path / "a.pte").snapshot().weights

    unread, read = digest(True), digest(False)
    monkeypatch.setitem(globals(), "table", torch.zeros(2))
    assert digest(True) == unread
    assert digest(False) != read


@functools.cache
def ramp(count):
    return torch.arange(count) * 0.5


@pytest.fixture
def _frozen_heap():
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("_frozen_heap")
def test_no_fake_tensor_stays_in_a_functions_cache(tmp_path):
    def step(s, x):
        return x + ramp(2)

    def again(s, x):
        return x * ramp(2)

    verified(built(module(), step, again), tmp_path)
    assert (type(ramp(2)), ramp(2).tolist()) == (torch.Tensor, [0, 0.5])


@pytest.mark.parametrize(
    "draw",
    [
        lambda s: random.random(),
        lambda s: np.random.rand(),
        lambda s: s.ours.random(),
        lambda s: s.numpys.random(),
    ],
)
def test_a_random_number_from_python_is_refused_and_not_drawn(draw):
    def step(s, x):
        return x * draw(s)

    def model():
        random.seed(0), np.random.seed(0)
        return module(ours=random.Random(1), numpys=np.random.default_rng(2))

    first, fresh = draw(model()), model()
    with pytest.raises(multientry.Error, match=r"drawing a random number(.|\n)*seed="):
        built(fresh, step).export()
    assert draw(fresh) == first


def test_a_glob_takes_the_models_tensors_before_those_of_globals(tmp_path):
    def step(s, x):
        return s.count.add_(x * table)

    builder = built(module(count=torch.zeros(2)), step)
    builder.share("*")
    assert list(verified(builder, tmp_path).state) == ["count"]
