"""Large layers, whose inputs are rotated and rounded so that they run on the integer kernels."""

import pytest
import torch
from quantizing import Call, forward_of, loaded, parameter, relative_error, stored_bytes
from torch import nn
from torch.export import Dim

import multientry

SCHEMES = [("int8", 0.02), ("int4", 0.16)]


def schemes_of(program):
    return {name: c.quantization for c in program.constants if c.quantization for name in c.names}


def with_common_columns(*shape):
    """As in GPT-2's embedding, a few columns are nearly one number."""
    weight = torch.randn(shape)
    weight[..., [5, 77]] = weight[..., [5, 77]] / 100 + 3
    return nn.Parameter(weight)


def trained(model):
    """Training leaves weights bell-shaped, where a new layer's are uniform."""
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.02)
    return model


def tied(weight):
    table = nn.Embedding(*weight.shape, _weight=weight)
    return Call(lambda m, x: m.table(x).tanh() @ m.table.weight.T, table=table)


KINDS = {
    "linear": lambda: (trained(nn.Linear(256, 256)), torch.randn(2, 3, 256)),
    "inputs first": lambda: (Call(lambda m, x: x @ m.w, w=parameter(512, 128)), torch.randn(512)),
    "rows of one weight": lambda: (
        Call(lambda m, x: m.net(x, x + 1, x * 2)[0], net=trained(nn.MultiheadAttention(256, 2))),
        torch.randn(3, 256),
    ),
    "experts": lambda: (
        Call(
            lambda m, x: m.w[x[:, :4].argmax(1)] @ x[..., None], w=with_common_columns(4, 64, 256)
        ),
        torch.randn(5, 256),
    ),
    "tied": lambda: (tied(parameter(300, 256)), torch.tensor([3, 299])),
    "tied, with offsets": lambda: (tied(with_common_columns(300, 256)), torch.tensor([3, 299])),
    "bfloat16": lambda: (trained(nn.Linear(256, 256)).bfloat16(), torch.randn(2, 256).bfloat16()),
}


@pytest.mark.parametrize(("scheme", "error"), SCHEMES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_rotated_layer_is_small_and_near_float(kind, scheme, error, tmp_path):
    model, x = KINDS[kind]()
    builder = forward_of(model, x)
    program = builder.export(quantize=scheme)
    assert all(each.rotates_inputs for each in schemes_of(program).values())
    assert stored_bytes(program) <= 0.3 * 4 * sum(p.numel() for p in model.parameters())
    assert relative_error(loaded(program, tmp_path).run(x).float(), model(x).float()) < error
    assert multientry.verify(builder, tmp_path / "model.pte", script=[("run", x)], sequences=0)


@pytest.mark.parametrize(
    "use",
    [
        lambda w, x: x[:, 32:96] @ w[:, 32:96].T,
        lambda w, x: x[:, 8:72] @ w[:, 8:72].T,
        lambda w, x: x[:, ::2] @ w[:, ::2].T,
        lambda w, x: x @ w,
        lambda w, x: x @ (w * torch.linspace(1, 2, 256)).T,
        lambda w, x: x @ (w * torch.linspace(-1, 2, 256)[:, None]).T,
    ],
    ids=["whole blocks", "parts of blocks", "strided", "transposed", "by column", "by row"],
)
def test_a_rotated_weight_is_right_however_else_it_is_read(use, tmp_path):
    model = Call(lambda m, x: (x @ m.w.T, use(m.w, x)), w=with_common_columns(256, 256))
    x = torch.randn(4, 256)
    ours = loaded(forward_of(model, x).export(quantize="int8"), tmp_path).run(x)
    assert max(map(relative_error, ours, model(x))) < 0.02


def test_one_loud_input_does_not_drown_the_others(tmp_path):
    layer, x = nn.Linear(512, 128, bias=False), torch.randn(8, 512)
    quiet, x[:, 7] = x.clone(), 300
    run = loaded(forward_of(layer, x).export(quantize="int8"), tmp_path).run
    # The loud input is the same in each row, so differences of rows show what is left of the rest.
    exact = layer(quiet.index_fill(1, torch.tensor(7), 0)).diff(dim=0)
    assert relative_error(run(x).diff(dim=0), exact) < 0.2


def test_a_loud_input_that_meets_a_constant_column_keeps_its_precision(tmp_path):
    model, x = Call(lambda m, x: x @ m.w.T, w=with_common_columns(256, 256)), torch.randn(8, 256)
    x[:, 5] = 200
    ours = loaded(forward_of(model, x).export(quantize="int8"), tmp_path).run(x)
    assert relative_error(ours.log_softmax(1), model(x).log_softmax(1)) < 0.01


@pytest.mark.parametrize("calibrates", [False, True])
def test_layers_that_read_one_input_rotate_it_once(calibrates, tmp_path):
    layers = trained(nn.ModuleList(nn.Linear(256, 256, bias=False) for _ in range(3)))
    for number, layer in enumerate(layers):
        layer.weight.data[:, number] /= 30
    x = torch.randn(64, 256)
    builder = forward_of(Call(lambda m, x: [each(x) for each in m.layers], layers=layers), x)
    program = builder.export(quantize="int4", calibration=[("run", x)] if calibrates else None)
    assert program.costs["run"].delegated_operators == len(layers) + 2
    loaded(program, tmp_path)
    assert multientry.verify(builder, tmp_path / "model.pte", script=[("run", x)], sequences=0)


def test_calibration_lowers_the_error_of_a_tied_head_and_verifies(tmp_path):
    model = tied(with_common_columns(300, 256))
    x, errors = torch.arange(12), []
    builder = forward_of(model, x)
    for calls in (None, [("run", x)] * 2):
        session = loaded(builder.export(quantize="int8", calibration=calls), tmp_path)
        errors.append(relative_error(session.run(x), model(x)))
    assert errors[1] < errors[0]
    assert multientry.verify(builder, tmp_path / "model.pte", script=[("run", x)], sequences=0)


def test_the_smallest_large_layers_keep_eight_bits():
    model = nn.Sequential(nn.Linear(1024, 512), nn.Linear(512, 128))
    schemes = schemes_of(forward_of(model, torch.ones(1024)).export(quantize="int4"))
    assert (schemes["0.weight"].bits, schemes["1.weight"].bits) == (4, 8)


def test_weights_that_one_scale_for_a_row_serves_badly_get_groups(tmp_path):
    uniform, x = nn.Linear(512, 128, bias=False), torch.randn(16, 512)
    run = loaded(forward_of(uniform, x).export(quantize="int4"), tmp_path).run
    assert relative_error(run(x), uniform(x)) < 0.08


def test_a_rotated_layer_takes_any_number_of_rows(tmp_path):
    layer, x = trained(nn.Linear(256, 256)), torch.randn(3, 5, 256)
    builder = forward_of(layer, x, ({0: Dim("batch", max=4), 1: Dim("rows", max=8)},))
    run = loaded(builder.export(quantize="int4"), tmp_path).run
    assert run(x[:0]).shape == (0, 5, 256)
    torch.testing.assert_close(run(x[:1, :1]), run(x)[:1, :1])


def test_a_pruned_column_does_not_spoil_another_layer_on_the_same_input(tmp_path):
    layers, x = nn.ModuleList(nn.Linear(256, 256) for _ in range(2)), torch.randn(8, 256)
    layers[0].weight.data[:, :8] = 0
    builder = forward_of(Call(lambda m, x: [each(x) for each in m.layers], layers=layers), x)
    ours = loaded(builder.export(quantize="int8"), tmp_path).run(x)
    assert relative_error(ours[1], layers[1](x)) < 0.015


def test_calibration_takes_a_transposed_weight_and_leaves_one_that_is_read_in_slices(tmp_path):
    def run(m, x):
        return x @ m.whole + x @ m.parts[:256].T + x.sin() @ m.parts[256:].T

    x = torch.randn(64, 256)
    builder = forward_of(Call(run, whole=parameter(256, 256), parts=parameter(512, 256)), x)
    program = builder.export(quantize="int4", calibration=[("run", x)])
    origins = {c.names[0]: c.quantization.origin for c in program.constants if c.quantization}
    assert origins == {"members.whole": "calibrated", "members.parts": "rounded"}
    loaded(program, tmp_path)
    assert multientry.verify(builder, tmp_path / "model.pte", script=[("run", x)], sequences=0)


def test_a_few_calibration_rows_do_little_harm_to_other_inputs(tmp_path):
    model, (x, seen) = nn.Linear(256, 256), torch.randn(2, 128, 256)
    builder = forward_of(model, x)
    plain, calibrated = (
        relative_error(
            loaded(builder.export(quantize="int4", calibration=c), tmp_path).run(x), model(x)
        )
        for c in (None, [("run", seen)])
    )
    assert calibrated < 1.25 * plain
