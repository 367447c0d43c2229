"""Exporting with ExecuTorch alone: as the model is written, or wired to its LLM kernels."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, StaticCache

from benchmarks.programs import stock_lowered
from benchmarks.racing.course import Course


class Stock(nn.Module):
    """The model over transformers' StaticCache, whose tensors are registered as buffers."""

    def __init__(self, model: Any, max_length: int) -> None:
        super().__init__()
        self.model = model
        self.cache = StaticCache(model.config, max_cache_len=max_length)
        self.cache.early_initialization(1, *_heads(model), torch.float32, torch.device("cpu"))
        for index, layer in enumerate(self.cache.layers):
            self.register_buffer(f"keys_{index}", layer.keys, persistent=False)
            self.register_buffer(f"values_{index}", layer.values, persistent=False)

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        for index, layer in enumerate(self.cache.layers):
            layer.keys = getattr(self, f"keys_{index}")
            layer.values = getattr(self, f"values_{index}")
            layer.cumulative_length = position[0].clone()
        return _last_logits(self.model, tokens, position, self.cache)


class Wired(nn.Module):
    """The model with its cache and attention replaced by `update_cache` and `custom_sdpa`."""

    def __init__(self, model: Any, max_length: int) -> None:
        from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401

        super().__init__()
        self.model = model
        self.max_length = max_length
        heads, width = _heads(model)
        for index in range(model.config.num_hidden_layers):
            for name in (f"keys_{index}", f"values_{index}"):
                empty = torch.zeros(1, max_length, heads, width)
                self.register_buffer(name, empty, persistent=False)
        AttentionInterface.register("wired", _wired_attention)
        model.config._attn_implementation = "wired"

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        start = position[0].item()
        torch._check(start >= 0)
        torch._check(start + tokens.shape[1] <= self.max_length)
        return _last_logits(self.model, tokens, position, None, wiring=(self, start))


def _wired_attention(
    layer: Any,
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    *,
    scaling: float,
    wiring: Any,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    owner, start = wiring
    keys = getattr(owner, f"keys_{layer.layer_idx}")
    values = getattr(owner, f"values_{layer.layer_idx}")
    torch.ops.llama.update_cache(key.transpose(1, 2), keys, start)
    torch.ops.llama.update_cache(value.transpose(1, 2), values, start)
    query = query.transpose(1, 2)
    return torch.ops.llama.custom_sdpa(query, keys, values, start, None, 0.0, True, scaling), None


def _heads(model: Any) -> tuple[int, int]:
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    return heads, getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)


def _last_logits(model: Any, tokens: Any, position: Any, cache: Any, **extra: Any) -> torch.Tensor:
    positions = (torch.arange(tokens.shape[1]) + position)[None]
    result = model(
        tokens,
        position_ids=positions,
        cache=cache,
        use_cache=cache is not None,
        logits_to_keep=1,
        **extra,
    )
    return result.logits[:, -1]


def export(course: Course, folder: Path, *, wired: bool) -> None:
    """Writes model.pte, whose `prefill` and `step` take tokens and the position of the first."""
    module = (Wired if wired else Stock)(course.pretrained(), course.max_length)
    start = torch.zeros(1, dtype=torch.long)
    length = torch.export.Dim("length", max=course.chunk)
    with torch.no_grad():
        programs = {
            "prefill": torch.export.export(
                module,
                (torch.zeros(1, 3, dtype=torch.long), start),
                dynamic_shapes=({1: length}, None),
            ),
            "step": torch.export.export(module, (torch.zeros(1, 1, dtype=torch.long), start)),
        }
    with (folder / "model.pte").open("wb") as file:
        stock_lowered(programs, xnnpack=True, reinplace=not wired).write_to_file(file)
