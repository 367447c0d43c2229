"""Convolutional nets with no state, in float32 and quantised by PT2E, against stock's export."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.extension.pybindings import _C
from torch import Tensor, nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import multientry
from benchmarks import programs
from benchmarks.figures import Cell, Section, Table, at_most
from benchmarks.settings import Settings
from benchmarks.timing import medians
from benchmarks.workloads import noise
from multientry.state.files import write_atomically


class Joined(nn.Sequential):
    """Layers whose result is added to their input, or multiplies it."""

    def __init__(self, join: Callable[[Tensor, Tensor], Tensor], *layers: nn.Module) -> None:
        super().__init__(*layers)
        self.join = join

    def forward(self, x: Tensor) -> Tensor:
        return self.join(x, super().forward(x))


def _normed(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[Any]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return [convolution, nn.BatchNorm2d(outputs)]


def _head(inputs: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)]


def _mobile(inputs: int, outputs: int, stride: int) -> nn.Module:
    wide = 4 * inputs
    squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, inputs, 1), nn.ReLU()
    layers = [
        *(*_normed(inputs, wide, 1), nn.Hardswish()),
        *(*_normed(wide, wide, 5, stride, wide), nn.Hardswish()),
        Joined(torch.mul, *squeeze, nn.Conv2d(inputs, wide, 1), nn.Hardsigmoid()),
        *_normed(wide, outputs, 1),
    ]
    return Joined(torch.add, *layers) if stride == 1 else nn.Sequential(*layers)


def _mobile_net() -> nn.Module:
    blocks = [_mobile(16, 24, 2), _mobile(24, 40, 2), _mobile(40, 96, 2), _mobile(96, 96, 1)]
    return nn.Sequential(*_normed(3, 16, 3, 2), nn.Hardswish(), *blocks, *_head(96))


def _residual_net() -> nn.Module:
    def block(width: int) -> list[nn.Module]:
        layers = *_normed(width, width, 3), nn.ReLU(), *_normed(width, width, 3)
        return [Joined(torch.add, *layers), nn.ReLU()]

    stem = *_normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, *block(64), *_normed(64, 128, 3, 2), *block(128), *_head(128))


def _speech_net() -> nn.Module:
    def block(dilation: int) -> nn.Module:
        along = nn.Conv1d(256, 256, 11, padding=5 * dilation, dilation=dilation, groups=256)
        return Joined(torch.add, along, nn.Conv1d(256, 256, 1), nn.BatchNorm1d(256), nn.ReLU())

    return nn.Sequential(nn.Conv1d(80, 256, 5, 2), nn.ReLU(), *map(block, (1, 2, 4)))


_IMAGE = (1, 3, 224, 224)
_NETS = {
    "MobileNetV3 blocks": (_mobile_net, _IMAGE, False),
    "ResNet blocks": (_residual_net, _IMAGE, False),
    "separable 1-D convolutions": (_speech_net, (1, 80, 400), False),
    "MobileNetV3 blocks, PT2E": (_mobile_net, _IMAGE, True),
    "ResNet blocks, PT2E": (_residual_net, _IMAGE, True),
}


def run(settings: Settings) -> Section:
    rows = {name: _row(name, settings) for name in filter(settings.keeps, _NETS)}
    goals = (
        at_most(f"Nets: {ratio}", 1.05, {name: float(row[ratio]) for name, row in rows.items()})
        for ratio in ("time, ours / stock", "file, ours / stock")
    )
    return Section((Table("ms a call:", "Net", rows),), tuple(goals))


@torch.no_grad()
def _row(name: str, settings: Settings) -> dict[str, Cell]:
    make, shape, is_quantized = _NETS[name]
    torch.manual_seed(0)
    net, x = make().eval(), noise(*shape)
    if is_quantized:
        config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
        quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
        net = prepare_pt2e(torch.export.export(net, (x,)).module(), quantizer)
        net(x)
        net = convert_pt2e(net)
    paths = {
        who: programs.stock_folder(settings) / f"{name} {who}.pte" for who in ("ours", "stock")
    }
    if not paths["stock"].exists():
        exported = {"step": torch.export.export(net, (x,))}
        lowered = programs.stock_lowered(exported, xnnpack=True, reinplace=False)
        write_atomically(paths["stock"], [lowered.buffer])
    builder = multientry.Builder(net)
    builder.method(lambda s, x: s(x), example=(x,), name="step")
    builder.export().save(paths["ours"])
    calls, expected = {}, net(x)
    for who, path in paths.items():
        calls[who] = functools.partial(_C._load_program(str(path)).load_method("step").call, [x])
        if (calls[who]()[0] - expected).norm() > (0.05 if is_quantized else 1e-4) * expected.norm():
            raise AssertionError(f"{path} does not give what eager gives.")
    times = medians(calls, 4 * settings.rounds)
    return {
        "multientry": 1e3 * times["ours"],
        "stock": 1e3 * times["stock"],
        "time, ours / stock": times["ours"] / times["stock"],
        "file, ours / stock": paths["ours"].stat().st_size / paths["stock"].stat().st_size,
    }
