"""No delegate freezes or owns state, whoever's partitioner made it."""

import importlib.metadata

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn
from torch.export import Dim
from twins import Twins, module

import multientry
from multientry.inspection.report import examine

BACKENDS = [pytest.param("xnnpack"), pytest.param([XnnpackPartitioner()], id="partitioner")]


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_biases_and_statistics_that_are_state_stay_alive(backend):
    def apply(s, x):
        features = s.norm(s.conv(x)).relu().transpose(1, 2)
        return s.frozen(s.linear(features)).tanh()

    def learn(s):
        for tensor in (s.conv.bias, s.norm.running_mean, s.norm.running_var, s.linear.weight):
            tensor.add_(0.25)

    layers = {"conv": nn.Conv1d(3, 8, 3), "norm": nn.BatchNorm1d(8), "linear": nn.Linear(8, 8)}
    model = module(**layers, frozen=nn.Linear(8, 4))
    pair = Twins(model, backend, apply=(apply, (torch.ones(1, 3, 40),)), learn=learn)
    for _ in range(2):
        pair.call("apply", torch.randn(1, 3, 40))
        pair.call("learn")
    assert pair.cost("apply").delegated_operators > 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_delegate_works_between_writes_at_a_dynamic_size(backend):
    def step(s, x):
        s.last[: x.shape[0]] = s.first(x).relu()
        return s.second(s.last[:2] + s.last[2:4]).sigmoid()

    model = module(last=torch.zeros(8, 16), first=nn.Linear(16, 16), second=nn.Linear(16, 4))
    pair = Twins(model, backend, step=(step, (torch.ones(3, 16),), ({0: Dim("n", max=8)},)))
    for rows in (8, 1, 3):
        pair.call("step", torch.randn(rows, 16))
    assert pair.cost("step").delegated_operators >= 4


def test_one_partitioner_needs_no_list():
    step = (lambda s, x: s.layer(x), (torch.ones(1, 4),))
    pair = Twins(module(layer=nn.Linear(4, 4)), XnnpackPartitioner(), step=step)
    pair.call("step", torch.randn(1, 4))
    assert pair.cost("step").kernel_operators == 0


def test_weights_with_the_same_bytes_and_other_shapes_are_not_mixed_up():
    weight = torch.randn(4, 8)
    model = module(wide=weight, tall=weight.view(8, 4).clone())

    def step(s, x):
        return F.linear(F.linear(x, s.wide), s.tall) + x @ s.tall @ s.wide

    Twins(model, step=(step, (torch.ones(2, 8),))).call("step", torch.randn(2, 8))


def test_one_weight_with_several_biases_is_not_mixed_up():
    def step(s, x):
        linears = [F.linear(x, s.weight, bias) for bias in (None, s.one, s.other)]
        convolutions = [F.conv1d(x.T[None], s.weight[..., None], b) for b in (None, s.one, s.other)]
        return linears, convolutions

    model = module(weight=torch.randn(4, 8), one=torch.randn(4), other=torch.randn(4))
    Twins(model, step=(step, (torch.ones(2, 8),))).call("step", torch.randn(2, 8))


@pytest.mark.parametrize("backend", ["cpu", None, [object()], 3])
def test_an_unknown_backend_is_refused(backend):
    builder = multientry.Builder()
    builder.constant("answer", 42)
    with pytest.raises(multientry.Error, match="is not a backend"):
        builder.export(backend)


def test_a_delegate_with_too_many_inputs_is_split(monkeypatch):
    """The conformance cases reach the real limit, which takes much longer."""
    monkeypatch.setattr("multientry.lowering.backends.xnnpack._MOST_ARGUMENTS", 6)

    def step(s, x):
        kept = [x := (x.view(2, -1) * gain).view(-1).tanh() for gain in s.gains]
        return kept[::3]

    pair = Twins(module(gains=list(torch.randn(12, 1024))), step=(step, (torch.ones(2048),)))
    pair.call("step", torch.randn(2048))
    calls = (instruction.instr_args for instruction in pair.plan("step").chains[0].instructions)
    sizes = [len(call.args) for call in calls if hasattr(call, "delegate_index")]
    assert len(sizes) > 1
    assert max(sizes) <= 6


@pytest.mark.parametrize("size", [7, 112])
def test_a_block_of_a_mobile_net_is_one_delegate_with_its_norms_folded(size):
    def step(s, x):
        raw = s.conv(x)
        x = F.hardswish(s.norm(s.spread(raw)))
        return x * F.hardsigmoid(s.gate(x.mean((2, 3), keepdim=True))), s.norm(raw), raw

    layers = {"conv": nn.Conv2d(3, 4, 1), "gate": nn.Conv2d(4, 4, 1), "norm": nn.BatchNorm2d(4)}
    model = module(**layers, spread=nn.ConvTranspose2d(4, 4, 1))
    for tensor in (model.norm.weight, model.norm.bias, model.norm.running_mean):
        nn.init.normal_(tensor)
    x = torch.randn(2, 3, size, size) * 4
    pair = Twins(model, step=(step, (x,)))
    pair.call("step", x)
    x[0, 0, 1, 1] = torch.nan
    pair.call("step", x)
    assert pair.cost("step").kernel_operators == 0


def normed_attention(s, x):
    x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * s.gain
    return F.scaled_dot_product_attention(x / 3, s.keys, s.keys - 0.5)


def test_numbers_reach_a_partitioner_with_their_values():
    model = module(gain=torch.randn(8), keys=torch.randn(1, 2, 6, 8))
    pair = Twins(model, [XnnpackPartitioner()], step=(normed_attention, (torch.ones(1, 2, 3, 8),)))
    pair.call("step", torch.randn(1, 2, 3, 8) / 300)


def test_attention_after_a_norm_exports_for_vulkan(tmp_path):
    """The wheel has no Vulkan runtime, so this checks only what the file holds."""
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    builder = multientry.Builder(module(gain=torch.randn(8), keys=torch.randn(1, 2, 6, 8)))
    builder.method(normed_attention, example=(torch.ones(1, 2, 3, 8),))
    builder.export([VulkanPartitioner()]).save(tmp_path / "a.pte")
    facts = examine(tmp_path / "a.pte").facts()
    assert facts["methods"][0]["delegates"].keys() == {"VulkanBackend"}
    assert not {"aten::bmm", "aten::_softmax"} & facts["methods"][0]["kernels"].keys()
    assert facts["runtime"] == importlib.metadata.version("executorch").partition("+")[0]
    with pytest.raises(multientry.Error, match="needs the backend VulkanBackend"):
        multientry.load(tmp_path / "a.pte")
