"""A slice of the sweep over PyTorch's samples, and that the sweep can fail."""

import math

import pytest
import sweep
import torch
from sweep_comparison import difference
from sweep_trials import try_entry

from multientry.lowering.capture.rules import RULES

# Each matches in every mode that applies to it, as does each of `WRITE_IN_PLACE` on state.
MATCH = (
    *("argsort", "fft.ihfft", "fft.ihfft2", "linalg.householder_product", "linalg.vander"),
    *("masked.amin", "nn.CELU", "nn.Hardtanh", "nn.LeakyReLU", "nn.NLLLoss"),
    *(f"nn.functional.{name}" for name in ("cosine_similarity", "interpolate.nearest")),
    *("nn.functional.linear", "nn.functional.nll_loss"),
)
WRITE_IN_PLACE = (
    *("cumprod", "nn.functional.feature_alpha_dropout.with_train", "polygamma.polygamma_n_0"),
    "scatter_reduce.prod",
)
MUST_MATCH = ("nn.functional.ctc_loss", "nn.functional.grid_sample", "mvlgamma.mvlgamma_p_1")


@pytest.mark.parametrize("name", MATCH + WRITE_IN_PLACE)
def test_an_entry_matches_in_every_mode(name):
    outcomes = try_entry(name, count=2)
    assert [each for each in outcomes if each.verdict != "match"] == []
    left_out = set() if name in WRITE_IN_PLACE else {"state"}
    assert {each.mode for each in outcomes} == set(sweep.MODES) - left_out


def test_an_entry_with_no_kernel_counts_as_refused():
    assert sweep.verdict(try_entry("matrix_exp", ("fixed",), count=1), "fixed") == "refused"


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
