import copy

import pytest
import torch
from commands import command
from quantizing import Call, forward_of, loaded, parameter, relative_error, stored_bytes
from torch import nn
from torch.export import Dim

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


def test_eight_bit_weights_stay_near_float_and_state_stays_alive(tmp_path):
    model = Model().requires_grad_(False)
    builder_of(model).export(quantize="int8").save(tmp_path / "model.pte")
    eager, session = copy.deepcopy(model), multientry.load(tmp_path / "model.pte")
    for token in torch.tensor([[3], [90], [17]]):
        assert relative_error(session.step(token), eager.step(token)) < 0.02
        session.learn()
        eager.learn()
        assert relative_error(session.peek(), eager.peek()) < 0.02
    assert multientry.verify(builder_of(model), tmp_path / "model.pte", rtol=1e-4, atol=1e-4)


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


def batch_norm(channels):
    norm = nn.BatchNorm2d(channels)
    norm.weight.data.normal_()[0] = 0
    norm.running_mean.normal_()
    return norm


KINDS = {
    "convolutions": lambda: (
        nn.Sequential(nn.Conv2d(32, 32, 3), batch_norm(32), nn.ReLU(), nn.Conv2d(32, 64, 2, 2)),
        torch.randn(2, 32, 8, 8),
    ),
    "channels last": lambda: (
        nn.Conv2d(32, 32, 3).to(memory_format=torch.channels_last),
        torch.randn(1, 32, 5, 5),
    ),
    "grouped and transposed": lambda: (
        nn.Sequential(
            nn.Conv1d(64, 64, 5, groups=2, dilation=2),
            nn.ConvTranspose1d(64, 64, 4, 2),
            nn.ConvTranspose1d(64, 32, 4, groups=2),
        ),
        torch.randn(2, 64, 20),
    ),
    "weight norm": lambda: (
        nn.utils.parametrizations.weight_norm(nn.Conv1d(32, 32, 5)),
        torch.randn(1, 32, 9),
    ),
    "lstm": lambda: (Call(lambda m, x: m.net(x)[0], net=nn.LSTM(64, 128)), torch.randn(3, 1, 64)),
    "long gru": lambda: (
        Call(lambda m, x: m.net(x)[0], net=nn.GRU(128, 128)),
        torch.randn(40, 128),
    ),
    "embedding": lambda: (nn.Embedding(100, 64), torch.tensor([[3, 99, 0]])),
    "cross attention": lambda: (
        Call(lambda m, x: m.net(x, x + 1, x * 2)[0], net=nn.MultiheadAttention(128, 2)),
        torch.randn(3, 128),
    ),
    "inputs first": lambda: (Call(lambda m, x: x @ m.w, w=parameter(64, 96)), torch.randn(2, 64)),
    "experts": lambda: (
        Call(lambda m, x: m.w[x[:, :4].argmax(1)] @ x[..., None], w=parameter(4, 32, 64)),
        torch.randn(5, 64),
    ),
    "bfloat16": lambda: (nn.Linear(128, 64).bfloat16(), torch.randn(2, 128).bfloat16()),
}


@pytest.mark.parametrize(("scheme", "error"), [("int8", 0.025), ("int4", 0.16)])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_layer_gets_small(kind, scheme, error, tmp_path):
    model, x = KINDS[kind]()
    builder = forward_of(model, x)
    program = builder.export(quantize=scheme)
    assert stored_bytes(program) <= 0.3 * 4 * sum(p.numel() for p in model.parameters())
    assert relative_error(loaded(program, tmp_path).run(x).float(), model(x).float()) < error
    assert multientry.verify(builder, tmp_path / "model.pte", script=[("run", x)], sequences=0)


def test_the_report_says_what_was_left_in_float_and_why():
    model = nn.Sequential(nn.Conv1d(32, 32, 3, groups=32), nn.Linear(6, 8), nn.Linear(8, 8))
    model[2].weight.data[0, 0] = torch.inf
    constants = forward_of(model, torch.ones(1, 32, 8)).export(quantize="int8").constants
    named = {name: constant for constant in constants for name in constant.names}
    assert "depthwise" in named["0.weight"].left_because
    assert (named["1.weight"].quantization.bits, named["1.weight"].left_because) == (8, "")
    assert "infinity" in named["2.weight"].left_because


def test_eight_bit_layers_hand_nan_on(tmp_path):
    x = torch.ones(2, 64).index_fill(0, torch.tensor(1), torch.nan).tril()
    run = loaded(forward_of(nn.Linear(64, 8), x).export(quantize="int8"), tmp_path).run
    assert run(x).isnan().tolist() == [[False] * 8, [True] * 8]


def test_a_quantised_layer_takes_any_number_of_rows(tmp_path):
    layer, x = nn.Linear(64, 32), torch.randn(5, 64)
    builder = forward_of(layer, x, ({0: Dim("rows", max=8)},))
    run = loaded(builder.export(quantize="int4"), tmp_path).run
    assert run(x[:0]).shape == (0, 32)
    torch.testing.assert_close(run(x[:1]), run(x)[:1])


def test_loud_inputs_with_small_weights_keep_their_precision(tmp_path):
    layer, loudness = nn.Linear(64, 64), torch.ones(64).index_fill(0, torch.tensor([3, 40]), 30)
    layer.weight.data /= loudness
    x = torch.randn(16, 64) * loudness
    run = loaded(forward_of(layer, x).export(quantize="int4"), tmp_path).run
    assert relative_error(run(x), layer(x)) < 0.09


class Remembers(nn.Module):
    """The layer's input is state, and lies near a few directions."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64, bias=False)
        self.register_buffer("directions", torch.randn(6, 64))
        self.register_buffer("hidden", torch.zeros(16, 64))

    def hear(self, x):
        self.hidden = x @ self.directions

    def answer(self):
        return self.layer(self.hidden)


def remembering(model):
    builder = multientry.Builder(model.requires_grad_(False))
    builder.method(model.hear, example=(torch.ones(16, 6),))
    builder.method(model.answer)
    builder.reset()
    return builder


CALLS = [c for x in torch.randn(4, 16, 6) for c in (("hear", x), ("answer",), ("reset",))]


def test_calibration_runs_with_live_state_and_lowers_the_error(tmp_path):
    model, x, errors = Remembers(), torch.randn(16, 6), []
    for calls in (None, iter(CALLS)):
        session = loaded(remembering(model).export(quantize="int4", calibration=calls), tmp_path)
        session.hear(x)
        errors.append(relative_error(session.answer(), model.layer(x @ model.directions)))
    assert errors[1] < errors[0] / 3
    assert not model.hidden.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": CALLS, "quantize": None}, "serves only to quantise"),
        ({"calibration": []}, "holds no call"),
        ({"calibration": torch.ones(3)}, "calibration is a Tensor"),
        ({"calibration": ("hear", torch.ones(16, 6))}, "does not start with a method's name"),
        ({"calibration": [("listen",)]}, "'listen', which is not a method"),
        ({"calibration": [("answer",), ("hear", torch.ones(5))]}, "Call 1, to hear, fails"),
        ({"calibration": CALLS[:1]}, "reach no linear layer"),
    ],
)
def test_calibration_that_cannot_serve_is_refused(options, message):
    with pytest.raises(multientry.Error, match=message):
        remembering(Remembers()).export(**{"quantize": "int4"} | options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("widened", [False, True])
def test_half_precision_weights_are_stored_in_16_bits_with_no_loss(dtype, widened, tmp_path):
    layers = nn.Embedding(96, 64), nn.Conv1d(64, 64, 1), nn.Linear(64, 96)
    layers[2].weight = layers[0].weight
    layers[0].weight.data[0, 0] = 3e-8
    model = Call(lambda m, x: m.net[2](m.net[1](m.net[0](x).T).T), net=nn.Sequential(*layers))
    model, x = model.to(dtype).to(torch.float32 if widened else dtype), torch.tensor([0, 5])
    program = forward_of(model, x).export()
    assert stored_bytes(program) < 2.1 * sum(p.numel() for p in model.parameters())
    error = relative_error(loaded(program, tmp_path).run(x).float(), model(x).float())
    assert error < (1e-6 if widened else 0.01)


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_calibrated_file_verifies_against_its_own_model_alone(scheme, tmp_path):
    model, path = Remembers(), tmp_path / "model.pte"
    remembering(model).export(quantize=scheme, calibration=CALLS).save(path)
    assert multientry.verify(remembering(model), path, script=CALLS, sequences=0).loss.error < 0.05
    nn.init.normal_(model.layer.weight)
    with pytest.raises(multientry.Error, match="result"):
        multientry.verify(remembering(model), path, script=CALLS, sequences=0)


def test_verify_reports_the_loss_and_the_weight_that_causes_most(tmp_path):
    model, x = (
        nn.Sequential(nn.Linear(40, 64), nn.Linear(64, 40), nn.Linear(40, 8)),
        torch.ones(9, 40),
    )
    builder = forward_of(model, x.normal_())
    run = loaded(builder.export(quantize="int4"), tmp_path).run
    report = multientry.verify(builder, tmp_path / "model.pte", sequences=1, length=1)
    assert report.loss.error == pytest.approx(relative_error(run(x), model(x)), rel=0.05)
    assert "Alone: 1.weight" in str(report)


def test_inspect_says_what_was_not_quantised(tmp_path):
    model = nn.Sequential(nn.Conv1d(32, 32, 3, groups=32), nn.Linear(6, 8))
    loaded(forward_of(model, torch.ones(1, 32, 8)).export(quantize="int8"), tmp_path)
    assert "depthwise" in command("inspect", tmp_path / "model.pte").out
