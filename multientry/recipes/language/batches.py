"""A decoder for several conversations at once, each at a position of its own."""

from typing import Any

import torch
from attrs import evolve
from transformers.masking_utils import create_masks_for_generate

from multientry.recipes.common import agree
from multientry.recipes.language.cache.kv_cache import Feed, KVCache, require
from multientry.recipes.language.cache.model_cache import BY_HAND, ModelCache
from multientry.recipes.language.control import repeat, when
from multientry.recipes.language.decoder import Decoder, check_tokens
from multientry.recipes.language.eager_check import Uncached, sample_tokens
from multientry.recipes.language.preparing import accepted
from multientry.state.errors import Error

PADDING = -1


class BatchCache(KVCache):
    """One more row than the capacity takes the padding of a conversation that is full."""

    def __init__(self, own: ModelCache, capacity: int, batch: int) -> None:
        super().__init__(own, capacity + 1, {}, 0)
        self.capacity = capacity
        self.position = torch.zeros(batch, dtype=torch.long)
        self.spoiled = torch.zeros(batch, dtype=torch.long)

    def go_back(self, position: torch.Tensor) -> None:
        self.position.copy_(position)
        row = torch.arange(self.capacity + 1)
        is_stale = (row >= self.position[:, None]) & (row < self.spoiled[:, None])

        def clear_stale_rows() -> None:
            for rows in self.layers.buffers():
                rows.masked_fill_(is_stale[:, None, :, None], 0)

        when(is_stale.any(), clear_stale_rows)
        self.spoiled.copy_(torch.minimum(self.spoiled, self.position))
        for name, tensor in self.by_row().items():
            tensor.masked_fill_(_along(self.position == 0, tensor), self.initial[name])

    def by_row(self) -> dict[str, torch.Tensor]:
        """The recurrent state, without the counters that a model keeps for the whole batch."""
        tensors = self.recurrent.named_buffers()
        return {name: tensor for name, tensor in tensors if tensor.is_floating_point()}


class BatchDecoder(Decoder):
    cache: BatchCache

    def prefill(self, tokens: torch.Tensor) -> torch.Tensor:
        """Appends (batch, n) token ids, padded on the right with -1. Gives each row's last logits.

        A row that is all padding stays as it is, and its logits are zero.
        """
        cache = self.cache
        is_token = tokens != PADDING
        lengths = is_token.sum(1)
        tokens = tokens * is_token
        check_tokens(tokens, self.vocabulary)
        require(
            is_token == (torch.arange(tokens.shape[1]) < lengths[:, None]),
            "A token follows padding. Pad each row on the right.",
        )
        cache.check_room((cache.position + lengths).max(), 0)
        if not cache.initial:
            return self._append_rows(tokens, lengths)
        if tokens.shape[1] == 1:
            return self._append_rows(tokens, lengths)
        # Padding must not reach recurrent state, so this goes a token at a time.
        logits = torch.zeros(len(tokens), self.logits_width)

        def turn(time: torch.Tensor) -> None:
            goes_on = time < lengths
            new = self._append_rows(tokens.index_select(1, time), goes_on.long())
            logits.copy_(torch.where(goes_on[:, None], new, logits))

        repeat(tokens.shape[1], turn)
        return logits

    def step(self, token: torch.Tensor) -> torch.Tensor:
        """Appends (batch, 1) token ids, with -1 for a row that waits, and returns their logits."""
        return self.prefill(token)

    def position(self) -> torch.Tensor:
        """How many tokens each row holds."""
        return self.cache.position.clone()

    def rewind(self, position: Any) -> None:
        """Forgets each row's tokens from its `position` on."""
        self.cache.rewind(position)

    def _append_rows(self, tokens: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        cache, (batch, count) = self.cache, tokens.shape
        positions = (cache.position[:, None] + torch.arange(count)).clamp(max=cache.capacity)
        feed = Feed(0, positions, cache.capacity + 1)
        inputs = {"attention_mask": self._masks(feed)} if len(cache.layers) else {}
        before = [tensor.clone() for tensor in cache.by_row().values()]
        last = (lengths - 1).clamp(min=0)
        logits = self.run(
            feed, positions.clamp(max=cache.capacity - 1), last, input_ids=tokens, **inputs
        )
        for tensor, old in zip(cache.by_row().values(), before, strict=True):
            tensor.copy_(torch.where(_along(lengths > 0, tensor), tensor, old))
        if feed.written:
            cache.note_spoiled(feed.written, positions[:, -1] + 1)
        cache.position.add_(lengths)
        # A model that knows `logits_to_keep` gives each row's logits at every row's last position.
        rows = torch.arange(batch)
        logits = logits[rows, rows if accepted(self.model, logits_to_keep=0) else last]
        return torch.where(lengths[:, None] > 0, logits, 0)

    def _masks(self, feed: Feed) -> Any:
        """The masks of transformers assume one position, so they are made row by row."""
        stand_in, masks = torch.zeros(1, feed.positions.shape[1], 1), []
        for start in self.cache.position:
            shown = self.own.over(self.cache.layers, evolve(feed, start=start))
            shown.get_query_offset = lambda *_, start=start, **__: start
            masks.append(create_masks_for_generate(self.model.config, stand_in, None, shown))
        if not isinstance(masks[0], dict):
            return torch.cat(masks)
        return {
            kind: None if mask is None else torch.cat([each[kind] for each in masks])
            for kind, mask in sorted(masks[0].items())
        }


@torch.no_grad()
def check_batch(decoder: BatchDecoder, uncached: Uncached) -> None:
    """The first row runs two tokens behind the others."""
    name, batch = type(decoder.model).__name__, len(decoder.cache.position)
    tokens = sample_tokens(decoder, min(6, decoder.cache.capacity))
    expected = uncached(tokens)
    decoder.logits_width = expected.shape[2]
    ahead = min(3, tokens.shape[1] - 1)
    behind = min(1, ahead)
    first = tokens[:, : ahead or 1].repeat(batch, 1)
    first[0, behind:], first[1:, ahead:] = PADDING, PADDING
    second = torch.cat(
        [tokens[:, behind : behind + tokens.shape[1] - ahead]] + [tokens[:, ahead:]] * (batch - 1)
    )
    cause = "it gives other logits than for one row alone"
    try:
        decoder.prefill(first)
        if agree(decoder.prefill(second), expected[0, decoder.position() - 1]):
            return
    except Exception as error:
        cause = repr(error)
    raise Error(
        f"{name} cannot keep a position for each row of a batch: {cause}.",
        f"Leave out batch, and use a session for each conversation. Otherwise: {BY_HAND}",
    )


def _along(flags: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return flags.view(-1, *[1] * (tensor.dim() - 1))
