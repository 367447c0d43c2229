"""What one loud or broken sample does to a layer that rounds its inputs."""

import math

import pytest
import torch
from quantizing import forward_of, loaded, relative_error, stored_bytes
from torch import nn
from torch.export import Dim

from multientry.lowering.ir import tuning

CONVOLUTIONS = {
    "plain": lambda: nn.Conv1d(32, 32, 5, padding=2),
    "pointwise": lambda: nn.Conv1d(32, 48, 1),
    "strided groups": lambda: nn.Conv1d(32, 32, 3, 2, 1, dilation=2, groups=2),
    "transposed": lambda: nn.ConvTranspose1d(32, 32, 5, 2, 1, groups=2),
    "image": lambda: nn.Conv2d(32, 32, (3, 2), (1, 2), 1),
    "transposed image": lambda: nn.ConvTranspose2d(32, 16, 3, 2, 1),
}


def with_sample(x, number):
    return x.flatten().index_fill(0, torch.tensor(x.shape[-1] + 9), number).view(x.shape)


def assert_only_its_windows_suffer(run, layer, x):
    reached = ~layer(with_sample(x, math.nan)).isfinite()
    loud = with_sample(x, 1e6)
    assert relative_error(run(loud)[~reached], layer(loud)[~reached]) < 0.02
    assert relative_error(run(loud), layer(loud)) < 0.02
    for number in (math.nan, math.inf):
        assert torch.equal(~run(with_sample(x, number)).isfinite(), reached)


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_click_spoils_only_the_outputs_whose_window_holds_it(name, is_dynamic, tmp_path):
    layer = CONVOLUTIONS[name]()
    x = torch.randn(2, 32, *[6] * (layer.weight.dim() - 3), 40)
    shapes = ({x.dim() - 1: Dim("n", min=8, max=64)},) if is_dynamic else None
    program = forward_of(layer, x, shapes).export(quantize="int8", verify=False)
    assert stored_bytes(program) < 0.45 * layer.weight.nbytes + 1024
    run = loaded(program, tmp_path).run
    assert_only_its_windows_suffer(run, layer, x[..., :23] if is_dynamic else x)


@pytest.mark.parametrize("name", ["strided groups", "image"])
def test_many_windows_go_in_pieces(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "MOST_ROUNDED_WINDOW_ELEMENTS", 5000)
    layer = CONVOLUTIONS[name]()
    x = torch.randn(2, 32, 700, *[12] * (layer.weight.dim() - 3))
    program = forward_of(layer, x, ({2: Dim("n", min=8, max=700)},)).export(quantize="int8")
    assert program.costs["run"].scratch < 4.5 * x.nbytes
    assert_only_its_windows_suffer(loaded(program, tmp_path).run, layer, x[:, :, :61])


@pytest.mark.parametrize(("scheme", "width"), [("int8", 256), ("int4", 256), ("int4", 64)])
def test_a_row_that_is_not_finite_stays_so(scheme, width, tmp_path):
    model, x = nn.Sequential(nn.Linear(width, width), nn.ReLU()), torch.randn(5, width)
    run = loaded(forward_of(model, x).export(quantize=scheme, verify=False), tmp_path).run
    x[0, 3], x[1], x[2, -1], x[3, 0] = math.nan, math.nan, math.inf, -math.inf
    assert run(x).isnan().all(1).tolist() == [True, True, True, True, False]
    assert relative_error(run(x)[4], model(x)[4]) < 0.2
