"""The recipe for decoder-only language models."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from multientry.builder import Builder
from multientry.recipes import adapters
from multientry.recipes.common import agree, check_sizes, varying
from multientry.recipes.kv_cache import KVCache
from multientry.state import limits
from multientry.state.errors import Error


def causal_lm(model: Any, max_length: int, *, chunk: int = 128) -> Builder:
    """A builder for a transformers decoder, over one cache of `max_length` tokens.

    `prefill(tokens)` takes (1, n) token ids, with n up to `chunk`, and `step(token)` takes
    (1, 1). Both return the last position's logits, (1, vocabulary), computed in float32.

        recipes.causal_lm(model, max_length=2048).export().save("chat.pte")
    """
    check_sizes(max_length=max_length, chunk=chunk)
    model = adapters.prepared(model, max_length)
    if model.config.is_encoder_decoder:
        raise Error(f"{type(model).__name__} has an encoder.", "Use recipes.encoder_decoder.")
    cache = adapters.first_cache(model, input_ids=torch.zeros(1, 1, dtype=torch.long))
    decoder = Decoder(model, adapters.plain_layers(model, cache), max_length)
    decoder.rehearse(lambda tokens: model(input_ids=tokens, use_cache=False).logits)
    return decoder.builder(chunk)


class Decoder(nn.Module):
    """A transformers model and its cache, with the methods of the exported program."""

    def __init__(self, model: Any, layers: list[Any], max_length: int) -> None:
        super().__init__()
        held = [layer for layer in layers if getattr(layer, "keys", None) is not None]
        row = sum(layer.keys[:, :, 0].nbytes + layer.values[:, :, 0].nbytes for layer in held)
        if row * max_length > limits.STATE_BYTES:
            raise Error(
                f"A cache of {max_length} tokens would pass the limit of {limits.STATE_BYTES} "
                "bytes of state.",
                f"Pass max_length={limits.STATE_BYTES // row} or less.",
            )
        self.model = model
        self.cache = KVCache(layers, max_length)
        self.vocabulary = self.embedding().weight.shape[0]
        self.whole = True

    def prefill(self, tokens: torch.Tensor) -> torch.Tensor:
        check_tokens(tokens, self.vocabulary)
        count = tokens.shape[1]
        start = self.cache.claim(count)
        feed = adapters.Feed(start, torch.arange(count) + self.cache.position, self.whole)
        logits = self.logits(tokens, adapters.as_cache(self.cache.layers, feed))
        self.cache.advance(count, feed.written)
        return logits

    def step(self, token: torch.Tensor) -> torch.Tensor:
        return self.prefill(token)

    def position(self) -> Any:
        return self.cache.position.item()

    def rewind(self, position: int) -> None:
        self.cache.rewind(position)

    def reset(self) -> None:
        self.cache.rewind(0)

    def embedding(self) -> Any:
        return self.model.get_input_embeddings()

    def logits(self, tokens: torch.Tensor, cache: Any) -> torch.Tensor:
        options = adapters.accepted(self.model, logits_to_keep=1)
        return self.model(input_ids=tokens, cache=cache, use_cache=True, **options).logits[:, -1]

    def builder(self, chunk: int) -> Builder:
        for tensor in self.cache.buffers():
            tensor.zero_()
        chunk = min(chunk, self.cache.capacity)
        token = torch.zeros(1, 1, dtype=torch.long)
        builder = Builder(self)
        builder.share("cache")
        builder.method(self.prefill, **varying(token, 1, chunk))
        builder.method(self.step, example=(token,))
        builder.method(self.position)
        builder.method(self.rewind, example=(0,))
        builder.method(self.reset)
        builder.constant("capacity", self.cache.capacity)
        builder.constant("chunk", chunk)
        builder.constant("stop_tokens", adapters.stop_tokens(self.model))
        return builder

    @torch.no_grad()
    def rehearse(self, uncached: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Refuses a model that is wrong over this cache, at its start or at its end.

        Most models can be shown the whole cache. A few take its size for the position, and
        nothing says which, so the model is tried both ways.
        """
        name, capacity = type(self.model).__name__, self.cache.capacity
        tokens = (torch.arange(min(6, capacity))[None] * 7 + 5) % self.vocabulary
        pieces = [piece for piece in tokens.tensor_split([3, 4], dim=1) if piece.numel()]
        cause = "it gives other logits than without one, so it is not causal or keeps more state"
        for whole in (True, False):
            self.whole = whole
            try:
                self.cache.position.fill_(capacity - 1)
                self.step(tokens[:, :1])
                self.rewind(0)
                logits = [self.prefill(piece) for piece in pieces]
                if agree(logits[-1], uncached(tokens)[:, -1]):
                    return
            except Exception as error:
                cause = repr(error)
                limit = _positions(self.model)
                if limit is not None and capacity > limit:
                    raise Error(
                        f"{name} has positions for {limit} tokens, and max_length is {capacity}.",
                        f"Pass max_length={limit} or less.",
                    ) from error
        raise Error(
            f"{name} cannot use a cache of {capacity} keys and values: {cause}.",
            f"If it has fewer positions, pass a smaller max_length. Otherwise: {adapters.BY_HAND}",
        )


def check_tokens(tokens: torch.Tensor, vocabulary: int) -> None:
    outside: Any = ((tokens < 0) | (tokens >= vocabulary)).sum().item()
    torch._check(
        outside == 0,
        lambda: (
            f"A token id is outside the vocabulary, which goes from 0 to {vocabulary - 1}. "
            "Use the model's own tokenizer."
        ),
    )


def _positions(model: Any) -> int | None:
    config = model.config.get_text_config(decoder=True)
    names = ("max_position_embeddings", "max_target_positions", "max_seq_len")
    return next((getattr(config, name) for name in names if hasattr(config, name)), None)
