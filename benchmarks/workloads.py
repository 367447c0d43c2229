"""Small stateful modules, written as a user would. Every contestant gets the same ones."""

from collections.abc import Callable
from typing import Any

import torch
from attrs import frozen
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.settings import MIB, Settings

HEADS, HEAD = 8, 64


@frozen(eq=False)
class Workload:
    """`make` returns a new module, whose `forward` is timed on `arguments`.

    `key` names its file, so it holds every size that the module depends on.
    """

    key: str
    make: Callable[[], nn.Module]
    arguments: tuple[Tensor, ...]

    def module(self) -> Any:
        torch.manual_seed(0)
        return self.make().eval().requires_grad_(False)


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


class Cache(nn.Module):
    """A cache of (1, heads, rows, width), and one function of it."""

    def __init__(self, rows: int, function: Callable[..., Any]) -> None:
        super().__init__()
        self.register_buffer("cache", torch.zeros(1, HEADS, rows, HEAD))
        self.function = function

    def forward(self, *arguments: Tensor) -> Any:
        return self.function(self, *arguments)


def cache_size(rows: int) -> str:
    return f"{rows * HEADS * HEAD * 4 / MIB:.3g} MiB"


class Recurrent(nn.Module):
    h: Tensor
    c: Tensor

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(80, width, layers, batch_first=True)
        self.register_buffer("h", torch.zeros(layers, 1, width))
        self.register_buffer("c", torch.zeros(layers, 1, width))

    def forward(self, frames: Tensor) -> Tensor:
        result, (h, c) = self.lstm(frames, (self.h, self.c))
        self.h.copy_(h)
        self.c.copy_(c)
        return result

    def whole(self) -> nn.Module:
        """The same layers as a model of whole signals, for the streaming recipe."""
        return self.lstm


class CausalConvolution(nn.Module):
    past: Tensor

    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(channels, channels, 3, dilation=dilation)
        self.register_buffer("past", torch.zeros(1, channels, 2 * dilation))

    def forward(self, frames: Tensor) -> Tensor:
        seen = torch.cat([self.past, frames], dim=2)
        self.past.copy_(seen[:, :, frames.shape[2] :])
        return self.convolution(seen).relu()


class Convolutions(nn.Sequential):
    def __init__(self, channels: int, layers: int) -> None:
        super().__init__(*(CausalConvolution(channels, 2**layer) for layer in range(layers)))

    def whole(self) -> nn.Module:
        """The same layers as a model of whole signals, for the streaming recipe."""
        stack = nn.Sequential()
        layer: Any
        for layer in self:
            padding = nn.ConstantPad1d((layer.past.shape[2], 0), 0.0)
            stack.extend([padding, layer.convolution, nn.ReLU()])
        return stack


class Attention(nn.Module):
    """One token attends to a cache, under a mask that hides the rows past its position."""

    keys: Tensor
    values: Tensor

    def __init__(self, width: int, capacity: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, HEADS, capacity, width // HEADS))

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        query, key, value = self.project(token).view(1, 3 * HEADS, 1, -1).chunk(3, dim=1)
        self.keys.index_copy_(2, position, key)
        self.values.index_copy_(2, position, value)
        visible = torch.arange(self.keys.shape[2])[None] <= position
        mixed = functional.scaled_dot_product_attention(query, self.keys, self.values, visible)
        return token + self.out(mixed.reshape(token.shape))


def models(settings: Settings) -> dict[str, Workload]:
    width, depth, capacity = settings.width, settings.depth, settings.max_length
    return {
        "LSTM": Workload(
            f"lstm-{width}", lambda: Recurrent(width // 2, 2), (noise(1, min(depth, 4), 80),)
        ),
        "convolutions": Workload(
            f"convolutions-{width}-{depth}",
            lambda: Convolutions(width // 8, depth),
            (noise(1, width // 8, 16),),
        ),
        **{
            f"attention at {position}": Workload(
                f"attention-{width}-{capacity}",
                lambda: Attention(width, capacity),
                (noise(1, width), torch.tensor([position])),
            )
            for position in (settings.early, settings.late)
        },
    }
