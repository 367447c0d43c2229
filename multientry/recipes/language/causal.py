"""The recipe for decoder-only language models."""

from collections.abc import Callable, Collection
from typing import Any, Literal

import torch

from multientry.builder import Builder
from multientry.notes import note
from multientry.recipes.common import check_sizes
from multientry.recipes.language import methods, preparing
from multientry.recipes.language.batches import BatchCache, BatchDecoder, check_batch
from multientry.recipes.language.cache import model_cache
from multientry.recipes.language.cache.kv_cache import UNLIMITED, KVCache
from multientry.recipes.language.cache.model_cache import ModelCache
from multientry.recipes.language.cache.ranges import Ranges
from multientry.recipes.language.decoder import Decoder
from multientry.recipes.language.eager_check import check_against_eager, check_rings
from multientry.recipes.language.lora import as_state
from multientry.state import limits
from multientry.state.errors import Error


def causal_lm(
    model: Any,
    max_length: int,
    *,
    chunk: int = 128,
    all_logits: bool = False,
    batch: int = 1,
    ring: bool = False,
    cache: Literal["float32", "float16", "int8"] = "float32",
    lora: Literal["merge", "state"] = "merge",
    llm_runner: bool = True,
    seed: int | None = None,
) -> Builder:
    """A builder for a transformers decoder, over one cache of `max_length` tokens.

    `prefill(tokens)` takes (1, n) token ids, with n up to `chunk`, and `step(token)` takes
    (1, 1). Both return the last position's logits, (1, vocabulary), computed in float32.

        recipes.causal_lm(model, max_length=2048).export().save("chat.pte")

    - `all_logits` adds `prefill_all`, which returns the logits of every position.
    - `batch` holds that many conversations, each at a position of its own.
    - `ring` keeps only the window of each sliding-window layer.
    - `cache` is the precision in which keys and values are stored.
    - `lora="state"` keeps a PeftModel's adapter as state, for `load_adapter` to replace.
    - `llm_runner=False` leaves out the methods for ExecuTorch's LLM runner, and exports faster.
    - `seed` lets a method that you add draw random numbers, as in `Builder`.
    """
    check_sizes(max_length=max_length, chunk=chunk, batch=batch)
    if lora not in ("merge", "state"):
        raise Error(f"lora is {lora!r}.", 'Pass "merge" or "state".')
    dtype = cache_dtype(cache)
    if batch > 1 and (ring or all_logits):
        raise Error("A batch takes neither ring nor all_logits.", "Leave out one or the other.")
    model = preparing.prepared(model, max_length, merge_lora=lora == "merge")
    adapter = as_state(model) if lora == "state" else []
    decoder = checked_decoder(Decoder, model, max_length, chunk, ring)
    warn_of_other_inputs(model, taken=("text",))
    if batch > 1:
        own = model_cache.observe(model, torch.zeros(batch, 1, dtype=torch.long))
        check_size(own, max_length, {})
        decoder = BatchDecoder(model, own, BatchCache(own, max_length, batch))
        check_batch(decoder, _uncached(model))
    chunk = min(chunk, decoder.cache.capacity)
    store_cache_as(decoder, dtype, changing=adapter)
    builder = methods.builder_for(decoder, chunk, all_logits=all_logits, seed=seed)
    if adapter:
        builder.share(*(f"model.{name}" for name in adapter))
    # The runner holds one conversation, and would never give an adapter its initial values.
    if llm_runner and batch == 1 and not adapter:
        methods.declare_for_runner(builder, decoder, chunk)
    return builder


def cache_dtype(cache: str) -> torch.dtype:
    if cache not in ("float32", "float16", "int8"):
        raise Error(f"cache is {cache!r}.", 'Pass "float32", "float16" or "int8".')
    return getattr(torch, cache)


def store_cache_as(
    decoder: Decoder,
    dtype: torch.dtype,
    *,
    changing: Collection[str] = (),
    takes_embeddings: bool = False,
) -> None:
    """In float16, a layer has scales unless its rows are proved to fit without.

    The weights whose names start with one of `changing` are state, so they prove nothing.
    """
    cache, model = decoder.cache, decoder.model
    tensors = (*model.named_parameters(), *model.named_buffers())
    fixed = [tensor for name, tensor in tensors if not name.startswith(tuple(changing))]
    ranges = Ranges(fixed, trusts_embeddings=not takes_embeddings)
    if dtype == torch.float16:
        token = torch.zeros(cache.position.numel(), 1, dtype=torch.long)
        for position in (0, cache.capacity - 1):
            cache.position.fill_(position)
            with torch.no_grad(), ranges:
                decoder.step(token)
    rows: Any
    for rows in cache.layers.values():
        fits = dtype != torch.int8 and all(map(ranges.fits_float16, rows.buffers()))
        rows.store_as(dtype, is_scaled=not fits)


def checked_decoder(kind: Any, model: Any, max_length: int, chunk: int, ring: bool) -> Any:
    """A decoder of this class, whose logits are those of the model on the whole sequence."""
    if model.config.is_encoder_decoder:
        raise Error(f"{type(model).__name__} has an encoder.", "Use recipes.encoder_decoder.")
    own = model_cache.observe(model, torch.zeros(1, 1, dtype=torch.long))
    capacity, rings = _rings(model, own, max_length, chunk) if ring else (max_length, {})
    check_size(own, capacity, rings)
    decoder = kind(model, own, KVCache(own, capacity, rings, reach_back=chunk))
    check_against_eager(decoder, _uncached(model))
    if rings:
        check_rings(decoder)
    return decoder


def check_size(own: ModelCache, capacity: int, rings: Collection[str]) -> None:
    shapes = [shape for key, pair in own.rows.items() if key not in rings for shape in pair]
    row = sum(4 * batch * heads * width for batch, heads, _, width in shapes)
    if row * capacity > limits.STATE_BYTES:
        raise Error(
            f"A cache of {capacity} tokens would pass the limit of {limits.STATE_BYTES} "
            "bytes of state.",
            f"Pass max_length={limits.STATE_BYTES // row} or less.",
        )


def warn_of_other_inputs(model: Any, taken: Collection[str]) -> None:
    kinds = getattr(model, "input_modalities", ())
    left = [kind for kind in ([kinds] if isinstance(kinds, str) else kinds) if kind not in taken]
    if left:
        advice = " For pictures, use recipes.vision_language." if "image" in left else ""
        note(
            f"{type(model).__name__} also takes {' and '.join(left)}, but the file will take only "
            f"{' and '.join(taken)}.{advice}"
        )


def _rings(model: Any, own: ModelCache, max_length: int, chunk: int) -> tuple[int, dict[str, int]]:
    """The capacity, and the rows of each ring: a window for the first token of a whole chunk."""
    windows = own.windows
    rings = {key: window - 1 + chunk for key, window in windows.items() if window}
    if own.rows and not rings:
        raise Error(
            f"{type(model).__name__} has no sliding window.", "Leave out ring=True, or --ring."
        )
    if own.rows.keys() <= rings.keys() and preparing.has_any_position(model):
        return UNLIMITED, rings
    return max_length, {key: rows for key, rows in rings.items() if rows < max_length}


def _uncached(model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda tokens: model(input_ids=tokens, use_cache=False).logits
