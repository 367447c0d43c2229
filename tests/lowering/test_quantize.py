import copy

import pytest
import torch
from torch import nn
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    PerAxis,
    quantize_,
)

import multientry


class Model(nn.Module):
    """`fast` is a linear layer that learns as it runs, so its weight is state."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(96, 64)
        self.mix, self.fast = nn.Linear(64, 64), nn.Linear(64, 64)
        self.head = nn.Linear(64, 96, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("hidden", torch.zeros(1, 64))

    def step(self, token):
        self.hidden = torch.tanh(self.mix(self.embedding(token)) + self.fast(self.hidden))
        return self.head(self.hidden)

    def peek(self):
        return self.head(self.mix(self.hidden))

    def learn(self):
        self.fast.weight += 0.01 * self.hidden.T @ self.hidden
        self.mix.bias += 0.1


def builder_of(model):
    builder = multientry.Builder(model)
    builder.method(model.step, example=(torch.tensor([1]),))
    builder.method(model.peek)
    builder.method(model.learn)
    return builder


def test_eight_bit_weights_give_what_torchao_gives_and_state_stays_alive(tmp_path):
    model = Model().requires_grad_(False)
    builder_of(model).export(quantize="int8").save(tmp_path / "model.pte")
    eager = copy.deepcopy(model)
    quantize_(eager.embedding, IntxWeightOnlyConfig(torch.int8, PerAxis(0)), lambda *_: True)
    config = Int8DynamicActivationIntxWeightConfig(torch.int8, PerAxis(0))
    quantize_(eager, config, lambda _, name: name in ("mix", "head"))
    session = multientry.load(tmp_path / "model.pte")
    for token in torch.tensor([[3], [90], [17]]):
        torch.testing.assert_close(session.step(token), eager.step(token), rtol=1e-4, atol=1e-4)
        session.learn()
        eager.learn()
        torch.testing.assert_close(session.peek(), eager.peek(), rtol=1e-4, atol=1e-4)


def test_four_bit_weights_give_the_quantised_model_in_eager(tmp_path):
    builder = builder_of(Model())
    builder.export(quantize="int4").save(tmp_path / "model.pte")
    assert multientry.verify(builder, tmp_path / "model.pte")


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_weight_that_is_used_outside_its_layer_is_verified_too(scheme, tmp_path):
    builder = multientry.Builder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval())

    @builder.method(example=(torch.randn(1, 3, 32),))
    def step(s, x):
        return s(x) @ s.linear1.weight.T

    builder.export(quantize=scheme).save(tmp_path / "model.pte")
    assert multientry.verify(builder, tmp_path / "model.pte", sequences=1).compared["step"] > 1


@pytest.mark.parametrize(("scheme", "bytes_each"), [("int8", 1), ("int4", 0.5)])
def test_a_weight_is_quantised_once_for_all_methods(scheme, bytes_each):
    program = builder_of(Model()).export(quantize=scheme)
    (weight,) = [constant for constant in program.constants if "mix.weight" in constant.names]
    assert (weight.nbytes, set(weight.methods)) == (64 * 64 * bytes_each, {"step", "peek"})


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_bias_is_not_scaled_with_the_weights(scheme, tmp_path):
    layer = nn.Linear(64, 8).requires_grad_(False)
    builder = multientry.Builder(layer)
    builder.method(layer.forward, example=(torch.ones(64),))
    builder.method(layer.forward, example=(torch.ones(1, 64),), name="batch")
    builder.export(quantize=scheme).save(tmp_path / "model.pte")
    session = multientry.load(tmp_path / "model.pte")
    torch.testing.assert_close(session.forward(torch.zeros(64)), layer.bias)
    torch.testing.assert_close(session.batch(torch.zeros(1, 64))[0], layer.bias)


def test_weights_that_differ_only_in_scale_are_not_mixed_up(tmp_path):
    model = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Linear(32, 32, bias=False))
    model[1].weight.data = model[0].weight.data * 2
    builder = multientry.Builder(model)
    builder.method(lambda s, x: s[1](x) - 2 * s[0](x), example=(torch.ones(1, 32),), name="gap")
    builder.export(quantize="int8").save(tmp_path / "model.pte")
    gap = multientry.load(tmp_path / "model.pte").gap(torch.randn(1, 32))
    torch.testing.assert_close(gap, torch.zeros(1, 32))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "not a quantisation"),
        ({"quantize": "int8", "backend": "portable"}, "Only XNNPACK"),
        ({"quantize": "int4"}, "found nothing to quantise"),
    ],
)
def test_a_quantisation_that_cannot_be_done_is_refused(options, message):
    builder = multientry.Builder(nn.LayerNorm(5))
    builder.method(lambda s, x: s(x), example=(torch.ones(5),), name="apply")
    with pytest.raises(multientry.Error, match=message):
        builder.export(**options)
