"""The recipe for models of vision and language."""

from typing import Any, Literal

import torch

from multientry.builder import Builder
from multientry.recipes.common import agree, check_sizes, with_dynamic_length
from multientry.recipes.language import methods, preparing
from multientry.recipes.language.causal import (
    cache_dtype,
    checked_decoder,
    store_cache_as,
    warn_of_other_inputs,
)
from multientry.recipes.language.decoder import Decoder, check_tokens
from multientry.recipes.language.eager_check import sample_tokens
from multientry.state.errors import Error

_TEXT_ONLY = "Export its text alone with recipes.causal_lm."


def vision_language(
    model: Any,
    max_length: int,
    *,
    example: torch.Tensor | None = None,
    chunk: int = 512,
    cache: Literal["float32", "float16", "int8"] = "float32",
) -> Builder:
    """A builder with causal_lm's methods, and the three that ExecuTorch's MultimodalRunner calls.

    `vision_encoder(pixels)` and `token_embedding(tokens)` give embeddings, (1, n, width), and
    `text_decoder(embeddings, start)` appends those at a position. A picture has the shape of
    `example`, by default the one in the model's config. `chunk` grows to hold a whole picture.

        recipes.vision_language(model, max_length=2048).export().save("see.pte")
    """
    check_sizes(max_length=max_length, chunk=chunk)
    dtype = cache_dtype(cache)
    model = preparing.prepared(model, max_length)
    if not hasattr(model, "get_image_features"):
        raise Error(f"{type(model).__name__} takes no pictures.", "Use recipes.causal_lm.")
    pixels = _picture(model, example)
    decoder = checked_decoder(VisionDecoder, model, max_length, chunk, ring=False)
    embeddings = _check_picture(decoder, pixels)
    warn_of_other_inputs(model, taken=("text", "image"))
    chunk = min(max(chunk, embeddings.shape[1]), max_length)
    store_cache_as(decoder, dtype, takes_embeddings=True)
    builder = methods.builder_for(decoder, chunk)
    # The text runner would take `prefill` for its method if there were no `forward`.
    methods.declare_for_runner(builder, decoder, chunk)
    builder._runner_method(
        decoder.token_embedding, **with_dynamic_length(sample_tokens(decoder, 1), 1, chunk)
    )
    builder._runner_method(decoder.vision_encoder, example=(pixels,))
    builder._runner_method(decoder.text_decoder, **methods.with_start(embeddings, chunk))
    return builder


class VisionDecoder(Decoder):
    # Some models take a list of pictures for each row of the batch.
    takes_lists = False

    def token_embedding(self, tokens: torch.Tensor) -> torch.Tensor:
        """The embeddings of (1, n) token ids."""
        check_tokens(tokens, self.vocabulary)
        return self.embedding()(tokens)

    def vision_encoder(self, pixels: torch.Tensor) -> torch.Tensor:
        """The embeddings of one picture, as the model's image processor gives it."""
        features = self.model.get_image_features(self.pictures(pixels)).pooler_output[0]
        return features.reshape(1, -1, features.shape[-1])

    def text_decoder(self, embeddings: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        """Goes to position `start`, appends, and returns the logits of the last position."""
        return self.append_at(start, "inputs_embeds", embeddings)

    def pictures(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels[None] if self.takes_lists else pixels


def _picture(model: Any, example: Any) -> torch.Tensor:
    if example is None:
        example = preparing.sample_picture(getattr(model.config, "vision_config", None))
    if not isinstance(example, torch.Tensor) or example.dim() != 4 or len(example) != 1:
        raise Error(
            f"The shape of a picture for {type(model).__name__} is not known.",
            "Pass example=, a tensor of shape (1, channels, height, width).",
        )
    return example.detach().to("cpu", torch.float32)


@torch.no_grad()
def _check_picture(decoder: VisionDecoder, pixels: torch.Tensor) -> torch.Tensor:
    """Refuses a model that does more with a picture than put its embeddings among the text's."""
    model, name = decoder.model, type(decoder.model).__name__
    picture = _encoded(decoder, pixels)
    if picture.shape[1] + 4 > decoder.cache.capacity:
        raise Error(
            f"A picture takes {picture.shape[1]} positions, which leaves no room for text.",
            f"Pass max_length={picture.shape[1] + 4} or more.",
        )
    cause = "its pictures have positions or an attention mask of their own"
    try:
        marker = model.config.image_token_id
        words = sample_tokens(decoder, 5)
        before, after = words[words != marker][None, :4].split(2, dim=1)
        tokens = torch.cat([before, torch.full(picture.shape[:2], marker), after], 1)
        kinds = (tokens == marker).long()
        options = preparing.accepted(model, token_type_ids=kinds, mm_token_type_ids=kinds)
        options |= preparing.accepted(model, logits_to_keep=1)
        whole = model(input_ids=tokens, pixel_values=decoder.pictures(pixels), **options)
        decoder.reset()
        for part in (decoder.token_embedding(before), picture, decoder.token_embedding(after)):
            logits = decoder.text_decoder(part, decoder.cache.position.clone()[None])
        if agree(logits, whole.logits[:, -1]):
            return picture
    except Exception as error:
        cause = repr(error)
    raise Error(f"{name} cannot take a picture as plain embeddings: {cause}.", _TEXT_ONLY)


def _encoded(decoder: VisionDecoder, pixels: torch.Tensor) -> torch.Tensor:
    failures = []
    for decoder.takes_lists in (False, True):
        try:
            return decoder.vision_encoder(pixels)
        except Exception as error:
            failures.append(error)
    raise Error(
        f"{type(decoder.model).__name__} cannot encode a picture of shape {tuple(pixels.shape)} "
        f"from its pixels alone: {failures[0]!r}.",
        f"Pass an example= of another shape. Otherwise: {_TEXT_ONLY}",
    ) from failures[0]
