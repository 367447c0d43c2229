"""The recipe for encoder-decoder models."""

from typing import Any

import torch

from multientry.builder import Builder
from multientry.recipes import adapters
from multientry.recipes.common import check_sizes, varying
from multientry.recipes.decoder import Decoder, check_tokens
from multientry.recipes.kv_cache import rows_like
from multientry.state.errors import Error


def encoder_decoder(
    model: Any,
    max_length: int,
    *,
    max_input_length: int = 512,
    example: torch.Tensor | None = None,
    chunk: int = 8,
) -> Builder:
    """A builder for a transformers encoder-decoder: `encode(inputs)`, then causal_lm's methods.

    `encode` fills the cross-attention cache and puts the decoder at position 0. It takes (1, n)
    token ids, with n up to `max_input_length`. A model of sound or pictures takes features of
    one shape instead: that of `example`, or the one that its config fixes.

        recipes.encoder_decoder(model, max_length=256).export().save("translate.pte")
    """
    check_sizes(max_length=max_length, max_input_length=max_input_length, chunk=chunk)
    model = adapters.prepared(model, max(max_length, max_input_length))
    if not model.config.is_encoder_decoder:
        raise Error(f"{type(model).__name__} has no encoder.", "Use recipes.causal_lm.")
    inputs = _longest_input(model, max_input_length, example)
    token = torch.zeros(1, 1, dtype=torch.long)
    with torch.no_grad():
        encoded = _encode_longest(model, inputs)
        cache = adapters.first_cache(model, encoder_outputs=encoded, decoder_input_ids=token)
        pair = EncoderDecoder(model, cache, max_length, encoded, inputs)
        # A short text leaves padding in the cache, which the rehearsal must see hidden.
        if pair.reads_text:
            encoded = model.get_encoder()(inputs[:, :5])
        pair.remember(encoded)
        pair.rehearse(
            lambda tokens: (
                model(encoder_outputs=encoded, decoder_input_ids=tokens, use_cache=False).logits
            )
        )
    builder = pair.builder(chunk)
    if pair.reads_text:
        builder.method(pair.encode, **varying(inputs, 1, max_input_length))
    else:
        builder.method(pair.encode, example=(inputs,))
    start = getattr(model.generation_config, "decoder_start_token_id", None)
    if isinstance(start, int):
        builder.constant("start_token", start)
    return builder


class EncoderDecoder(Decoder):
    """A decoder whose cache also holds the keys and values of one encoded input."""

    def __init__(self, model: Any, cache: Any, max_length: int, encoded: Any, inputs: Any) -> None:
        own = adapters.plain_layers(model, getattr(cache, "self_attention_cache", cache))
        cross = adapters.plain_layers(model, getattr(cache, "cross_attention_cache", None))
        super().__init__(model, own, max_length)
        self.reads_text = not inputs.is_floating_point()
        self.output_type = type(encoded)
        self.encoded_shape = encoded[0].shape
        self.cache.cross = rows_like(cross, self.encoded_shape[1])
        self.cache.register_buffer("input_length", torch.tensor(0))

    def encode(self, inputs: torch.Tensor) -> None:
        encoder = self.model.get_encoder()
        if self.reads_text:
            check_tokens(inputs, encoder.get_input_embeddings().weight.shape[0])
        self.remember(encoder(inputs))

    def remember(self, encoded: Any) -> None:
        # Only the decoder knows its projections, so it runs on one token. Export keeps just the
        # part of that run which the cross-attention rows depend on.
        cross = adapters.empty_cache()
        self.model(
            encoder_outputs=encoded,
            decoder_input_ids=torch.zeros(1, 1, dtype=torch.long),
            cache=adapters.paired(adapters.empty_cache(), cross),
            use_cache=True,
        )
        length = encoded[0].shape[1]
        # The padding is written too, so nothing is left of an earlier input.
        padding = (0, 0, 0, self.encoded_shape[1] - length)
        for number, rows in self.cache.cross.items():
            layer = cross.layers[int(number)]
            rows.keys.copy_(torch.constant_pad_nd(layer.keys, padding))
            rows.values.copy_(torch.constant_pad_nd(layer.values, padding))
        self.cache.input_length.fill_(length)
        self.cache.rewind(0)

    def prefill(self, tokens: torch.Tensor) -> torch.Tensor:
        torch._check(
            self.cache.input_length.item() > 0,
            lambda: "There is no input to decode. Call encode first.",
        )
        return super().prefill(tokens)

    def reset(self) -> None:
        super().reset()
        self.cache.input_length.zero_()

    def embedding(self) -> Any:
        return self.model.get_decoder().get_input_embeddings()

    def logits(self, tokens: torch.Tensor, cache: Any) -> torch.Tensor:
        capacity = self.encoded_shape[1]
        cross = adapters.as_cache(self.cache.cross, adapters.Feed(capacity, torch.arange(0), True))
        options = adapters.accepted(self.model, logits_to_keep=1)
        if self.reads_text:
            options["attention_mask"] = torch.arange(capacity)[None] < self.cache.input_length
        result = self.model(
            # With its cache filled, the decoder reads only the shape of the encoder's output.
            encoder_outputs=self.output_type(last_hidden_state=torch.zeros(self.encoded_shape)),
            decoder_input_ids=tokens,
            cache=adapters.paired(cache, cross),
            use_cache=True,
            **options,
        )
        return result.logits[:, -1]


def _longest_input(model: Any, max_input_length: int, example: Any) -> torch.Tensor:
    name, config = type(model).__name__, model.config
    if model.main_input_name == "input_ids":
        if example is not None:
            raise Error(f"{name} reads token ids, so it takes no example.", "Set max_input_length.")
        return (torch.arange(max_input_length)[None] % 3) + 3
    if example is None and hasattr(config, "num_mel_bins"):
        # Such encoders halve the frame rate, and take only a full window of frames.
        return torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
    if not isinstance(example, torch.Tensor) or example.shape[:1] != (1,):
        raise Error(
            f"{name} reads {model.main_input_name}, whose shape its config does not fix.",
            "Pass example=, a tensor with a batch of 1.",
        )
    return example.detach().to("cpu", torch.float32)


def _encode_longest(model: Any, inputs: torch.Tensor) -> Any:
    try:
        return model.get_encoder()(inputs)
    except (IndexError, RuntimeError, ValueError) as error:
        remedy = "another example" if inputs.is_floating_point() else "a smaller max_input_length"
        raise Error(
            f"The encoder of {type(model).__name__} cannot take an input of shape "
            f"{tuple(inputs.shape)}: {error}\nPass {remedy}."
        ) from error
