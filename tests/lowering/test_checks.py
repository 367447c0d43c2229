"""What eager rejects the file rejects, before its first write."""

import pytest
import torch
from torch.export import Dim
from twins import Twins, module


def asserts_not(s, x):
    s.total += x
    assert not x.isnan().any()


def asserts_on_several_lines(s, x):
    s.total += x
    assert (
        torch.isfinite(s.total).all()  # The value that was just written.
        and x.sum() < 100
    )


def raises(s, x):
    s.total += x
    if x.isnan().any() or x.sum().item() > 100:
        raise ValueError("too large")


def raises_unless(s, x):
    s.total += x
    if not x.sum() < 100:
        raise ValueError("too large")


@pytest.mark.parametrize("step", [asserts_not, asserts_on_several_lines, raises, raises_unless])
def test_a_statement_that_only_requires_a_fact_becomes_a_check(step):
    pair = Twins(module(total=torch.zeros(2)), step=(step, (torch.ones(2),)))
    pair.call("step", torch.randn(2))
    pair.refuse("step", torch.tensor([1, torch.nan]))
    pair.call("step", torch.randn(2))


def test_an_assert_that_either_of_two_values_satisfies_takes_both():
    def step(s, x):
        assert x[0] > 0 or x[1] > 0

    pair = Twins(module(), step=(step, (torch.ones(2),)))
    pair.call("step", torch.tensor([1.0, -1]))
    pair.call("step", torch.tensor([-1.0, 1]))
    pair.refuse("step", -torch.ones(2))


def test_an_assert_that_either_of_two_sizes_satisfies_takes_both():
    def step(s, x):
        assert x.shape[0] < 3 or x.shape[0] == 8
        return x + 1

    pair = Twins(module(), step=(step, (torch.ones(2),), ({0: Dim("n", max=8)},)))
    pair.call("step", torch.randn(8))
    pair.call("step", torch.randn(1))
    pair.refuse("step", torch.randn(5))


def test_a_strided_view_stays_within_its_memory():
    def step(s, start):
        s.total += 1
        return s.rows.as_strided((2, 2), (3, 1), start) + 1

    pair = Twins(module(total=torch.zeros(1), rows=torch.randn(8)), step=(step, (1,)))
    pair.call("step", 3)
    pair.refuse("step", 4)
    pair.refuse("step", -1)


def test_a_mask_of_another_length_fills_nothing():
    def step(s, mask):
        s.rows[mask[: s.length.item()]] = 0

    model = module(rows=torch.ones(4), length=torch.tensor(4))
    example = (torch.ones(4, dtype=torch.bool),)
    pair = Twins(model, step=(step, example), shorten=lambda s: s.length.fill_(1))
    pair.call("step", torch.tensor([True, False, False, True]))
    pair.call("shorten")
    pair.refuse("step", *example)
