"""Seeded stacks of layers that move along time, each from (1, 2, frames) to the same layout."""

import random

import torch
from stream_models import Function, closed
from torch import nn
from torch.nn import functional as F


def generated(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    return nn.Sequential(*(layer(rng) for _ in range(rng.randint(2, 5)))).eval()


def layer(rng):
    kernel, stride, dilation = rng.randint(1, 5), rng.choice([1, 1, 2, 3]), rng.randint(1, 2)
    left, right = rng.randint(0, 4), rng.choice([0, 0, 1, 3])
    mode, reach = rng.choice(["constant", "replicate", "reflect"]), (kernel - 1) * dilation

    def causal():
        pad = Function(lambda x: F.pad(x, (reach, 0), mode))
        return nn.Sequential(pad, nn.Conv1d(2, 2, kernel, stride, 0, dilation))

    def attend(x):
        x = x.transpose(1, 2)
        mask = ~closed(x.shape[1], left, right)
        return F.scaled_dot_product_attention(x, x, x, mask).transpose(1, 2)

    def residual(x, inner):
        y = inner(x)
        frames = min(x.shape[-1], y.shape[-1])
        return x[..., :frames] + y[..., :frames]

    def same_rate():
        return Function(residual, nn.Conv1d(2, 2, kernel, 1, left, dilation))

    choices = [
        causal,
        causal,
        same_rate,
        nn.Tanh,
        lambda: nn.Conv1d(2, 2, kernel, stride, right, dilation),
        lambda: nn.ConvTranspose1d(2, 2, kernel, stride, right, left % stride, 2, True, dilation),
        lambda: nn.MaxPool1d(kernel, stride, min(right, kernel // 2), ceil_mode=left > 2),
        lambda: nn.Upsample(scale_factor=stride, mode=rng.choice(["nearest", "linear"])),
        lambda: Function(lambda x: F.pad(x, (left, right), mode)),
        lambda: Function(lambda x: F.pad(x, (left, -x.shape[-1] % (kernel + 1)), value=0.5)),
        lambda: Function(lambda x: x[..., left : x.shape[-1] - right : stride]),
        lambda: Function(lambda x: x[..., : x.shape[-1] // kernel * kernel]),
        lambda: Function(lambda x, conv: conv(x)[..., :-2], nn.Conv1d(2, 2, 3, padding=2)),
        lambda: Function(lambda x: x + torch.arange(x.shape[-1]).sin()),
        lambda: Function(lambda x, gru: gru(x.permute(2, 0, 1))[0].permute(1, 2, 0), nn.GRU(2, 2)),
        lambda: Function(attend),
    ]
    return rng.choice(choices)()
