"""Declaring a decoder's methods, with those that ExecuTorch's LLM runners look for."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from multientry.builder import Builder
from multientry.lowering.capture.model.declarations import EntryPoint
from multientry.notes import note
from multientry.recipes.common import with_dynamic_length
from multientry.recipes.language import settings
from multientry.recipes.language.decoder import Decoder

# Without this constant, a runner refuses the file.
_RUNNER_NEEDS = "get_max_seq_len"


class RecipeBuilder(Builder):
    """A builder with default methods, which give way to a user's method of the same name."""

    def __init__(self, model: nn.Module, seed: int | None = None) -> None:
        super().__init__(model, seed=seed)
        self._defaults: dict[str, EntryPoint] = {}
        self._for_runner: set[str] = set()

    @contextmanager
    def _as_defaults(self, for_runner: bool = False) -> Iterator[None]:
        first = len(self._declarations.entry_points)
        yield
        added = {entry.name: entry for entry in self._declarations.entry_points[first:]}
        self._defaults |= added
        self._for_runner.update(added if for_runner else ())

    def _add(self, entry_point: EntryPoint) -> None:
        name = entry_point.name
        dropped = {name}
        if name in ("decode", "forward") and _RUNNER_NEEDS in self._defaults:
            note(
                f"ExecuTorch's LLM runner would call your {name}, and never reset_state, so the "
                "file will not run in it. To keep that support, give the method another name."
            )
            dropped |= self._for_runner
        gone = [self._defaults.pop(each) for each in dropped if each in self._defaults]
        kept = (entry for entry in self._declarations.entry_points if entry not in gone)
        for_runners = self._declarations.for_runners - dropped
        self._declare(entry_points=(*kept, entry_point), for_runners=for_runners)

    def _runner_method(self, method: Any, **declared: Any) -> None:
        """Adds a method that sets whatever state it reads, and so works without reset_state."""
        self.method(method, **declared)
        self._declare(for_runners=self._declarations.for_runners | {method.__name__})


def builder_for(
    decoder: Decoder,
    chunk: int,
    *,
    all_logits: bool = False,
    seed: int | None = None,
    **facts: Any,
) -> RecipeBuilder:
    """The methods that `generate` calls. It also finds `facts` among the model's settings."""
    cache, position = decoder.cache, decoder.position()
    cache.clear()
    token = torch.zeros(cache.position.numel(), 1, dtype=torch.long)
    builder = RecipeBuilder(decoder, seed)
    builder.share("cache")
    levels = [f"cache.layers.{n}" for n, x in cache.layers.named_buffers() if x.dtype == torch.int8]
    builder._declare(rounded=frozenset(levels))
    builder.method(decoder.prefill, **with_dynamic_length(token, 1, chunk))
    builder.method(decoder.step, example=(token,))
    builder.method(decoder.position)
    builder.method(decoder.rewind, example=(position * 0,))
    builder.method(decoder.reset)
    builder.constant("capacity", cache.capacity)
    builder.constant("chunk", chunk)
    builder.constant("stop_tokens", settings.stop_tokens(decoder.model))
    if all_logits:
        builder.method(decoder.prefill_all, **with_dynamic_length(token, 1, chunk))
    facts |= {"vocabulary": decoder.vocabulary, "can_rewind": not cache.initial}
    facts |= settings.stored_settings(decoder.model)
    settings.note_what_differs(decoder.model)
    with builder._as_defaults():
        builder.constant("generation_config", json.dumps(facts))
    return builder


def declare_for_runner(builder: RecipeBuilder, decoder: Decoder, chunk: int) -> None:
    """The runner loads `forward` alone, so it has its own memory and nothing resets that."""
    with builder._as_defaults(for_runner=True):
        token = torch.zeros(1, 1, dtype=torch.long)
        builder._runner_method(decoder.forward, **with_start(token, chunk))
        builder.constant(_RUNNER_NEEDS, chunk)
        builder.constant("get_max_context_len", decoder.cache.capacity)
        builder.constant("enable_dynamic_shape", True)
        builder.constant("use_kv_cache", True)
        # Without this one, the runner takes the end token that it guesses from the tokenizer.
        if stop_tokens := settings.stop_tokens(decoder.model):
            builder.constant("get_eos_ids", stop_tokens)


def with_start(example: torch.Tensor, chunk: int) -> dict[str, Any]:
    """Arguments of `Builder.method`, for a sequence and the position at which it starts."""
    (sequence,), shapes = with_dynamic_length(example, 1, chunk).values()
    start = torch.zeros(1, dtype=torch.long)
    return {"example": (sequence, start), "dynamic_shapes": shapes and (*shapes, None)}
