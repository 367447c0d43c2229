"""Attention over state reads the filled part of the cache, wherever that gives the same result."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from twins import BACKENDS, Twins, module

import multientry

HEADS, GROUPS, CAPACITY, WIDTH = 6, 2, 64, 8
LEAST = torch.finfo(torch.float32).min


def causal(p):
    return torch.arange(CAPACITY) <= p[:, None]


def repeated(cache):
    return cache.repeat_interleave(HEADS // GROUPS, 1)


def scores(s, q):
    return q @ repeated(s.keys).transpose(-1, -2) / math.sqrt(WIDTH)


def fused(s, q, p):
    return F.scaled_dot_product_attention(q, s.keys, s.values, causal(p), enable_gqa=True)


def fused_additive(s, q, p):
    mask = torch.where(causal(p), 0.0, LEAST)[None, None]
    return F.scaled_dot_product_attention(q, repeated(s.keys), repeated(s.values), mask)


def fused_from_a_table(s, q, p):
    return F.scaled_dot_product_attention(
        q, s.keys, s.values, s.table[None, None, p], enable_gqa=True
    )


def sliding(s, q, p):
    mask = causal(p) & (torch.arange(CAPACITY) > p[:, None] - 4)
    return F.scaled_dot_product_attention(q, s.keys, s.values, mask, enable_gqa=True)


def filled(s, q, p):
    masked = scores(s, q).masked_fill(torch.arange(CAPACITY) > p[:, None], -math.inf)
    return masked.softmax(-1) @ repeated(s.values)


def added(s, q, p):
    mask = (~causal(p)).float() * LEAST
    return (torch.tanh(scores(s, q)) + mask).softmax(-1) @ repeated(s.values)


def by_einsum(s, q, p):
    grouped = q.unflatten(1, (GROUPS, -1))
    masked = torch.einsum("bgrnd,bgtd->bgrnt", grouped, s.keys).masked_fill(~causal(p), LEAST)
    return torch.einsum("bgrnt,bgtd->bgrnd", masked.softmax(-1), s.values)


def by_broadcast(s, q, p):
    grouped = q.unflatten(1, (GROUPS, -1))
    masked = torch.where(causal(p), grouped @ s.keys[:, :, None].mT, -math.inf)
    return masked.softmax(-1) @ s.values[:, :, None]


CUT = [fused, fused_additive, fused_from_a_table, sliding, filled, added, by_einsum, by_broadcast]


def twins(attend, dynamic=False, dtype=torch.float32, **options):
    def step(s, q, k, p):
        s.keys[:, :, p] = k.to(dtype)
        s.values[:, :, p] = -k.to(dtype)
        return attend(s, q, p)

    keys, values = torch.randn(2, 1, GROUPS, CAPACITY, WIDTH).to(dtype)
    table = torch.ones(CAPACITY, CAPACITY, dtype=torch.bool).tril()
    count = Dim("count", max=8)
    shapes = ({2: count}, {2: count}, {0: count}) if dynamic else None
    model = module(keys=keys.clone(), values=values.clone(), table=table)
    return Twins(model, step=(step, tokens(0, 3 if dynamic else 1), shapes), **options)


def tokens(start, count):
    q, k = torch.randn(1, HEADS, count, WIDTH), torch.randn(1, GROUPS, count, WIDTH)
    return q, k, torch.arange(start, start + count)


def reads_the_end(pair):
    """Whether a NaN in the last row, which the mask closes, reaches the result."""
    values = pair.session.state["values"].clone()
    values[:, :, -1] = math.nan
    pair.session.state["values"] = values
    result = pair.session.step(*tokens(3, 1))
    return bool((result[0] if isinstance(result, tuple) else result).isnan().any())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("attend", CUT)
def test_attention_stops_at_the_last_open_position(attend, dynamic, backend):
    pair = twins(attend, dynamic, backend=backend)
    for start, count in [(0, 1), (1, 8), (CAPACITY - 2, 2), (20, 0), (CAPACITY - 1, 1), (5, 3)]:
        # einsum infers a size, which it cannot do for an empty tensor.
        if count or attend is not by_einsum:
            pair.call("step", *tokens(start, count if dynamic else 1))
    assert not reads_the_end(pair)


@pytest.mark.parametrize("attend", CUT)
def test_grouped_heads_need_no_copy_of_the_cache(attend):
    cache = GROUPS * CAPACITY * WIDTH * 4
    assert twins(attend, state="caller").cost("step").copied <= 2 * cache + 1024


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("state", ["shared", "caller"])
@pytest.mark.parametrize(("heads", "groups"), [(6, 2), (7, 7)])
def test_decoding_reads_a_large_cache_head_by_head(heads, groups, state, backend):
    def step(s, q, p):
        s.cache[1, :, :, p] = q[:, :groups]
        mask = torch.arange(512) <= p[:, None]
        return F.scaled_dot_product_attention(q, s.cache[1], s.cache[0], mask, enable_gqa=True)

    declared = (step, (torch.ones(1, heads, 1, 32), torch.tensor([0])))
    pair = Twins(module(cache=torch.randn(2, 1, groups, 512, 32)), backend, state, step=declared)
    for position in (0, 1, 300, 511):
        pair.call("step", torch.randn(1, heads, 1, 32), torch.tensor([position]))
    assert state == "caller" or pair.cost("step").copied < 1024


def test_a_cache_in_half_precision_is_converted_only_as_far_as_it_is_filled():
    def attend(s, q, p):
        return F.scaled_dot_product_attention(
            q, s.keys.float(), s.values.float(), causal(p), enable_gqa=True
        )

    pair = twins(attend, dtype=torch.float16)
    pair.call("step", *tokens(9, 1))
    assert not reads_the_end(pair)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("attend", [fused, fused_additive, filled, added, by_einsum])
def test_a_row_with_nothing_open_gives_what_eager_gives(attend, backend):
    pair = twins(lambda s, q, p: attend(s, q, p - 2), True, backend=backend)
    pair.call("step", *tokens(0, 1))
    pair.call("step", *tokens(0, 5))


def softly_masked(s, q, p):
    return scores(s, q).masked_fill(~causal(p), -3.0).softmax(-1) @ repeated(s.values)


def softly_biased(s, q, p):
    return (scores(s, q) - 2.0 * ~causal(p)).softmax(-1) @ repeated(s.values)


def looking_ahead(s, q, p):
    mask = torch.arange(CAPACITY) >= p[:, None]
    return F.scaled_dot_product_attention(q, s.keys, s.values, mask, enable_gqa=True)


def or_the_last(s, q, p):
    mask = causal(p) | (torch.arange(CAPACITY) == CAPACITY - 1)
    return F.scaled_dot_product_attention(q, s.keys, s.values, mask, enable_gqa=True)


def over_the_heads(s, q, p):
    return scores(s, q).masked_fill(~causal(p), LEAST).softmax(1) @ repeated(s.values)


def smoothed(s, q, p):
    return (scores(s, q).masked_fill(~causal(p), LEAST).softmax(-1) + 0.1) @ repeated(s.values)


def squashed_after_the_mask(s, q, p):
    return scores(s, q).masked_fill(~causal(p), LEAST).tanh().softmax(-1) @ repeated(s.values)


@pytest.mark.parametrize(
    "attend",
    [
        softly_masked,
        softly_biased,
        looking_ahead,
        or_the_last,
        over_the_heads,
        smoothed,
        squashed_after_the_mask,
    ],
)
def test_attention_that_gives_later_positions_any_weight_reads_them(attend):
    pair = twins(attend)
    for start in (0, 17, CAPACITY - 1):
        pair.call("step", *tokens(start, 1))
    assert reads_the_end(pair)


def test_weights_that_are_returned_keep_their_full_length():
    def attend(s, q, p):
        weights = scores(s, q).masked_fill(~causal(p), -math.inf).softmax(-1)
        return weights @ repeated(s.values), weights

    assert twins(attend).call("step", *tokens(4, 1))[1].shape[-1] == CAPACITY


def by_distance(s, q, p):
    distance = p[:, None] - torch.arange(CAPACITY)
    masked = scores(s, q).masked_fill((distance < 0) | (distance >= 4), LEAST)
    return masked.softmax(-1) @ repeated(s.values)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("attend", [sliding, by_distance])
def test_a_sliding_window_reads_only_its_window(attend, dynamic):
    pair = twins(lambda s, q, p: attend(s, q, p - 2), dynamic)
    for start, count in [(0, 1), (1, 8), (CAPACITY - 2, 2), (20, 0), (6, 1), (30, 5)]:
        pair.call("step", *tokens(start, count if dynamic else 1))
    values = pair.session.state["values"].clone()
    values[:, :, :35] = math.nan
    pair.session.state["values"] = values
    assert not pair.session.step(*tokens(40, 1)).isnan().any()
    assert pair.session.step(*tokens(39, 1)).isnan().any()


def test_a_large_cache_in_half_precision_is_widened_head_by_head_with_no_copy():
    def step(s, q, p):
        s.cache[:, :, :, p] = q[:, :2].half()
        keys, values = (part.float() for part in s.cache)
        mask = torch.arange(512) <= p[:, None]
        return F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)

    declared = (step, (torch.ones(1, 6, 1, 32), torch.tensor([0])))
    pair = Twins(module(cache=torch.randn(2, 1, 2, 512, 32).half()), step=declared)
    for position in (0, 300, 511):
        pair.call("step", torch.randn(1, 6, 1, 32), torch.tensor([position]))
    assert pair.cost("step").copied < 1024
    assert pair.cost("step").scratch < 512 * 32 * 4


class Growing(torch.nn.Module):
    """The cache starts as None, so the method branches on the form of its state."""

    def __init__(self):
        super().__init__()
        self.layer, self.keys = torch.nn.Linear(64, 64), None

    def step(self, q):
        new = self.layer(q[:, :2])
        self.keys = new if self.keys is None else torch.cat([self.keys, new], 2)
        return F.scaled_dot_product_attention(q, self.keys, self.keys, enable_gqa=True)


def test_a_cache_that_grows_is_read_where_it_lies_and_can_be_calibrated(tmp_path):
    model, queries = Growing().requires_grad_(False), torch.randn(4, 1, 6, 1, 64)
    builder = multientry.Builder(model, max_length=512)
    builder.method(model.step, example=(queries[0],))
    program = builder.export(quantize="int8", calibration=[("step", q) for q in queries])
    assert model.keys is None
    assert program.costs["step"].copied < 4096
    program.save(tmp_path / "model.pte")
    session = multientry.load(tmp_path / "model.pte")
    for q in queries:
        torch.testing.assert_close(session.step(q), model.step(q), rtol=0, atol=0.03)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("attend", [a for a in CUT if a is not fused_from_a_table])
def test_many_rows_meet_a_long_cache_head_by_head(attend, backend, monkeypatch):
    monkeypatch.setitem(globals(), "CAPACITY", 4096)

    def step(s, q, k, p):
        s.keys[:, :, p], s.values[:, :, p] = k, -k
        return attend(s, q, p)

    keys, values = torch.randn(2, 1, GROUPS, CAPACITY, WIDTH)
    count = Dim("count", min=1, max=64)
    declared = step, tokens(0, 3), ({2: count}, {2: count}, {0: count})
    pair = Twins(module(keys=keys.clone(), values=values.clone()), backend, step=declared)
    for start, count in [(0, 1), (1, 64), (CAPACITY - 40, 40), (70, 17)]:
        pair.call("step", *tokens(start, count))
    if attend in (fused, added, filled):
        assert pair.cost("step").copied < 4096


def test_a_cache_larger_than_the_processors_matches_eager():
    """Only such a cache is copied in order before XNNPACK packs it."""
    capacity = 2**16 + 8

    def step(s, q, p):
        s.cache[1, :, :, p] = q[:, :2]
        mask = torch.arange(capacity) <= p[:, None]
        return F.scaled_dot_product_attention(q, s.cache[1], s.cache[0], mask, enable_gqa=True)

    declared = (step, (torch.ones(1, 4, 1, 32), torch.tensor([0])))
    pair = Twins(module(cache=torch.randn(2, 1, 2, capacity, 32)), step=declared)
    for position in (0, 300, capacity - 1):
        pair.call("step", torch.randn(1, 4, 1, 32), torch.tensor([position]))
    assert pair.cost("step").copied < 1024
