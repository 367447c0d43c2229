"""A seeded slice of the sweep over PyTorch's samples, and that the sweep can fail."""

import math
import random

import pytest
import sweep
import sweep_samples
import torch
from sweep_comparison import difference
from sweep_trials import try_entry

from multientry.lowering.capture.rules import RULES

SLICE = random.Random(0).sample(sorted(sweep_samples.OPERATORS | sweep_samples.MODULES), 20)
MUST_MATCH = ("nn.functional.ctc_loss", "nn.functional.grid_sample", "mvlgamma.mvlgamma_p_1")


@pytest.mark.parametrize("name", SLICE)
def test_no_sample_gives_a_wrong_result(name):
    assert [each for each in try_entry(name, count=2) if each.verdict == "wrong"] == []


@pytest.mark.parametrize("name", MUST_MATCH)
def test_an_entry_matches_on_the_portable_backend(name):
    outcomes = try_entry(name, ("fixed", "extreme"), count=3, backend="portable")
    assert {each.verdict for each in outcomes} == {"match"}


def test_a_wrong_rule_is_noticed_in_every_mode(monkeypatch):
    monkeypatch.setitem(RULES, torch.ops.aten.cos.default, lambda recorder, x: x.sin())
    outcomes = try_entry("cos", count=3)
    assert {sweep.verdict(outcomes, mode) for mode in sweep.MODES} == {"wrong"}


@pytest.mark.parametrize("got", [[1.001, math.nan], [1.0, 0.0], [1.0, math.inf], [1.0]])
def test_a_difference_is_noticed(got):
    assert difference(torch.tensor(got), torch.tensor([1.0, math.nan]))
