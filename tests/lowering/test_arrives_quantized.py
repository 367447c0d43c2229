"""A model that torchao has quantised stays so, or is refused by name."""

import pytest
import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch import nn
from torchao import quantization as ao
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e import quantize_pt2e as pt2e
from torchao.quantization.qat import Int8DynActInt4WeightQATQuantizer
from twins import Twins, module

import multientry


def exported(net, x, tmp_path, backend="xnnpack"):
    """Two methods run the net over one state."""
    builder = multientry.Builder(nn.ModuleDict({"net": net}))
    builder.buffer("last", torch.zeros_like(x))
    builder.method(lambda s, x: s.net(s.last.copy_(x)), example=(x,), name="step")
    builder.method(lambda s: s.net(s.last), name="again")
    program = builder.export(backend)
    program.save(tmp_path / "model.pte")
    return builder, program, multientry.load(tmp_path / "model.pte")


def assert_small_and_near(net, x, tmp_path, share, error):
    builder, program, session = exported(net, x, tmp_path)
    with torch.no_grad():
        expected = net(x)
    for found in (session.step(x), session.again()):
        assert (found - expected).norm() <= error * expected.norm()
    assert all(c.nbytes <= 1024 for c in program.constants if c.dtype == "float32")
    assert not share or sum(c.nbytes for c in program.constants) <= share * 4 * WEIGHTS
    assert multientry.verify(builder, tmp_path / "model.pte", script=[("step", x)], sequences=0)
    return program


WEIGHTS = 128 * 64 + 64 * 64


def layers():
    return nn.Sequential(nn.Linear(128, 64, False), nn.ReLU(), nn.Linear(64, 64, False)).eval()


CONFIGS = {
    "8-bit weights": (ao.Int8WeightOnlyConfig(), 1e-5),
    "8 bits": (ao.Int8DynamicActivationInt8WeightConfig(), 0.03),
    "4 bits": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), 0.01),
    "4 bits by row": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerAxis(0)), 1e-5),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_from_quantize_stays_quantised(name, tmp_path):
    net, (config, error) = layers(), CONFIGS[name]
    ao.quantize_(net, config)
    kind = type(net[0].weight)
    assert_small_and_near(net, torch.randn(3, 128), tmp_path, 0.3, error)
    assert type(net[0].weight) is kind


def test_a_model_from_quantisation_aware_training_stays_quantised(tmp_path):
    quantizer = Int8DynActInt4WeightQATQuantizer(groupsize=32)
    net = quantizer.convert(quantizer.prepare(layers()))
    program = assert_small_and_near(net, torch.randn(3, 128), tmp_path, 0.16, 0.01)
    assert program.costs["again"].kernel_operators == 0


@pytest.mark.parametrize(
    ("config", "scheme"),
    [
        (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), "groups of 32 and float inputs"),
        (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(16)), "groups of 16"),
        (ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0), ao.MappingType.ASYMMETRIC), "asymm"),
        (ao.Float8WeightOnlyConfig(), "Float8Tensor"),
    ],
)
def test_a_scheme_that_xnnpack_lacks_is_refused_by_name(config, scheme, tmp_path):
    net = layers()
    ao.quantize_(net, config)
    with pytest.raises(multientry.Error, match=f"0.weight.*{scheme}"):
        exported(net, torch.randn(3, 128), tmp_path)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(
            nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.second = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.ReLU6())
        self.head = nn.Linear(16, 32)

    def forward(self, x):
        x = self.first(x)
        return self.head(nn.functional.adaptive_avg_pool2d(x + self.second(x), 1).flatten(1))


def converted(net, x, **options):
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(**options))
    prepared = pt2e.prepare_pt2e(torch.export.export(net, (x,)).module(), quantizer)
    prepared(x)
    return pt2e.convert_pt2e(prepared)


def test_a_statically_quantised_model_computes_in_8_bits(tmp_path):
    x = torch.randn(2, 8, 12, 12)
    net = converted(Residual().eval(), x, is_per_channel=True)
    program = assert_small_and_near(net, x, tmp_path, None, 0.02)
    assert program.costs["again"].kernel_operators == 0


def test_a_model_that_was_trained_with_static_rounding_computes_in_8_bits(tmp_path):
    x = torch.randn(2, 8, 12, 12)
    config = get_symmetric_quantization_config(is_per_channel=True, is_qat=True)
    graph = torch.export.export(Residual(), (x,)).module()
    prepared = pt2e.prepare_qat_pt2e(graph, XNNPACKQuantizer().set_global(config))
    prepared(x).square().mean().backward()
    torch.optim.SGD(prepared.parameters(), 0.1).step()
    net = move_exported_model_to_eval(pt2e.convert_pt2e(prepared))
    program = assert_small_and_near(net, x, tmp_path, None, 0.02)
    assert program.costs["again"].kernel_operators == 0


def test_a_dynamically_quantised_model_leaves_the_rounding_to_xnnpack(tmp_path):
    x = torch.randn(1, 128)
    net = converted(layers(), x, is_per_channel=True, is_dynamic=True)
    program = assert_small_and_near(net, x, tmp_path, 0.3, 0.01)
    assert program.costs["again"].kernel_operators == 0
    portable = exported(net, x, tmp_path, "portable")[2]
    torch.testing.assert_close(portable.step(x), net(x))


def test_a_model_may_spell_its_own_dequantisation():
    def step(s, x):
        return x @ (s.levels.float() * s.scales).T, x @ s.counts.float()

    levels, counts = torch.randint(-128, 128, (2, 64, 64), dtype=torch.int8)
    model = module(levels=levels, scales=torch.rand(64, 1) / 99, counts=counts.to(torch.uint8))
    pair = Twins(model, step=(step, (torch.ones(2, 64),)))
    pair.call("step", torch.rand(2, 64))
    assert [c.dtype for c in pair.program.constants if "levels" in c.names] == ["int8"]
