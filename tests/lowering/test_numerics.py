"""Numbers that are easy to get wrong: flat rows, huge values, long sums, padding and NaN."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from twins import BACKENDS, Twins, assert_same, module

on_each_backend = pytest.mark.parametrize("backend", BACKENDS)


def twins(function, *example, backend="xnnpack", shapes=None):
    return Twins(module(), backend, run=(lambda s, *args: function(*args), example, shapes))


def norms(x):
    return (
        F.layer_norm(x, x.shape[-1:], eps=1e-12),
        F.layer_norm(x, x.shape[1:]),
        F.group_norm(x, 2),
        F.instance_norm(x),
        F.batch_norm(x, None, None, training=True),
        x.std(-1),
    )


@on_each_backend
@pytest.mark.parametrize("width", [49, 768, 9000])
def test_norms_of_flat_rows_and_rows_far_from_zero_are_exact(width, backend):
    noise = torch.randn(2, 4, width)
    run = twins(norms, noise, backend=backend).session.run
    for x in (noise * 0 + 100.1, noise * 0 - 40_000.3, noise + 40_000, noise / 100 + 4000):
        assert_same(run(x), [exact.float() for exact in norms(x.double())])


@on_each_backend
def test_squares_that_overflow_or_vanish_give_what_eager_gives(backend):
    def spreads(x):
        by_hand = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        ratios = x.std(-1) / x[:, 0], torch.std_mean(x)[0] / x[0, 0], x.var(-1).isinf()
        return F.rms_norm(x, (512,)), F.rms_norm(x[:, :300], (300,)), by_hand, ratios

    pair = twins(spreads, torch.ones(2, 512), backend=backend)
    for size in (1e-30, 1e15, 5e18, 1e20, 1e37):
        pair.call("run", (torch.rand(2, 512) + 1) * size)


@on_each_backend
def test_rsqrt_is_right_at_both_ends_of_the_range(backend):
    x = torch.tensor([0, -0.0, 1e-37, 1, 5e37, 3e38, math.inf, -1, math.nan]).repeat(200)
    run = twins(lambda x: (x * 1).rsqrt(), x, backend=backend).session.run
    torch.testing.assert_close(run(x), x.rsqrt(), atol=0, rtol=1e-6, equal_nan=True)


@on_each_backend
def test_totals_over_millions_of_elements_do_not_drift(backend):
    def totals(x):
        column = x[:, None].expand(-1, 2)
        logs = x.log_softmax(0)[:9], column.log_softmax(0)[:9], x.logsumexp(0)
        return x.softmax(0)[:9], column.softmax(0)[:9], *logs, x @ x, x.sum(), x.mean()

    x = torch.full((2_000_000,), 0.1).index_fill(0, torch.tensor(0), 1)
    found = twins(totals, x, backend=backend).session.run(x)
    for ours, exact in zip(found, totals(x.double()), strict=True):
        torch.testing.assert_close(ours, exact.float(), atol=0, rtol=1e-5)


@on_each_backend
@pytest.mark.parametrize("rows", [1, 3])
def test_attention_hands_nan_on(rows, backend):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask), (q @ k.mT).softmax(-1) @ v

    args = [torch.randn(1, 2, size, 8) for size in (rows, 40, 40)]
    mask = torch.arange(40).expand(rows, 40) > 0
    pair = twins(attend, *args, mask, backend=backend)
    for spoilt in range(3):
        given = [x.clone() for x in args]
        given[spoilt][0, 0, 0, 0] = math.nan
        assert pair.call("run", *given, mask)[0].isnan().any()


@pytest.mark.parametrize("is_causal", [False, True])
def test_flash_attention_without_dropout_is_not_random(is_causal):
    def attend(q, k):
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return flash(q, k, k, 0.0, is_causal, attn_mask=q[0, 0, :, :5])

    args = torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8)
    twins(attend, *args).call("run", *args)


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    norm = nn.LayerNorm(8)
    nn.init.normal_(norm.bias)
    return nn.TransformerEncoder(layer, 2, norm, **options).eval()


OUTSIDE = encoder()
PADDED = {
    "called": lambda s, x, padding: s.encoder(x, src_key_padding_mask=padding),
    "by forward": lambda s, x, padding: s.encoder.forward(x, None, padding),
    "outside the model": lambda s, x, padding: OUTSIDE(x, src_key_padding_mask=padding),
    "not nested": lambda s, x, padding: s.plain(x, src_key_padding_mask=padding),
    "a layer alone": lambda s, x, padding: s.encoder.layers[1](x, src_key_padding_mask=padding),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("name", PADDED)
def test_padded_rows_of_an_encoder_are_zeros_where_eager_makes_them_so(name):
    x, length = torch.randn(2, 4, 8), Dim("length", min=2, max=6)
    at_end = torch.arange(4) >= torch.tensor([[4], [2]])
    model = module(encoder=encoder(), plain=encoder(enable_nested_tensor=False))
    pair = Twins(model, run=(PADDED[name], (x, at_end), ({1: length}, {1: length})))
    pair.call("run", x, at_end)
    pair.call("run", x[:, :3], at_end[:, :3])
    pair.call("run", x, at_end.flip(1))


@pytest.mark.parametrize("is_causal", [None, False, True])
def test_an_encoder_takes_a_mask_with_or_without_the_hint_that_it_is_causal(is_causal):
    x, mask = torch.randn(2, 4, 8), nn.Transformer.generate_square_subsequent_mask(4)
    run = (lambda s, x, mask: s.encoder(x, mask, is_causal=is_causal), (x, mask))
    pair = Twins(module(encoder=encoder()), run=run)
    pair.call("run", x, mask)
    pair.call("run", x, mask if is_causal else mask.T)
