"""Where the recipes meet transformers: its cache interface, and the models that can use ours."""

import inspect
from typing import Any

import torch
from attrs import Factory, frozen
from torch import nn

from multientry.recipes.common import working_copy
from multientry.state.errors import Error

try:
    from transformers import PreTrainedModel, cache_utils
    from transformers.pytorch_utils import Conv1D
except ModuleNotFoundError as error:
    raise Error(
        "This recipe needs transformers.", 'Install it with: pip install "multientry[transformers]"'
    ) from error

BY_HAND = "Declare its state and methods on a Builder instead."
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")


@frozen(eq=False)
class Feed:
    """One call's tokens: where they start, the rows they go to, and what the layers wrote.

    With `whole`, the model is shown every row, and its mask hides the empty ones. Without, it is
    shown a cache that ends at the last token.
    """

    start: int
    index: torch.Tensor
    whole: bool
    written: list[torch.Tensor] = Factory(list)


class _Layer(cache_utils.DynamicLayer):
    """Shows a layer's rows to the model for the length of one call.

    A layer with a sliding window keeps every row too: the model's mask hides the old ones, and
    any earlier position can be returned to.
    """

    def __init__(self, rows: Any, feed: Feed) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = rows.keys, rows.values, True
        self._feed, self._length = feed, feed.start

    def update(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self.keys.index_copy_(2, self._feed.index, keys)
        self.values.index_copy_(2, self._feed.index, values)
        self._feed.written.extend((keys, values))
        self._length += keys.shape[2]
        if self._feed.whole:
            return self.keys, self.values
        return self.keys.narrow(2, 0, self._length), self.values.narrow(2, 0, self._length)

    def get_seq_length(self) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2] if self._feed.whole else self._length + query_length, 0


def as_cache(layers: Any, feed: Feed) -> Any:
    """A transformers cache over our rows, which are keyed by layer number."""
    cache = cache_utils.DynamicCache()
    cache.layers = [
        _Layer(layers[name], feed) if name in layers else cache_utils.DummyLayer()
        for name in map(str, range(max(map(int, layers)) + 1))
    ]
    return cache


def paired(own: Any, cross: Any) -> Any:
    return cache_utils.EncoderDecoderCache(own, cross)


def empty_cache() -> Any:
    return cache_utils.DynamicCache()


def prepared(model: Any, max_length: int) -> Any:
    """A working copy of the model, set to compute in ways that trace."""
    if not isinstance(model, PreTrainedModel):
        raise Error(
            f"This recipe takes a transformers model, and got a {type(model).__name__}.",
            "Load one with from_pretrained, or declare your own model's methods on a Builder.",
        )
    model = working_copy(model)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            # Every model has eager attention, and it alone never branches on the length.
            module.config._attn_implementation = "eager"
            # The other ways to run experts have shapes that depend on the routing.
            module.config._experts_implementation = "batched_mm"
            module.config.output_attentions = module.config.output_hidden_states = False
            module.config.return_dict = True
    for name, module in list(model.named_modules()):
        if type(module) is Conv1D:
            model.set_submodule(name, _as_linear(module))
        if hasattr(module, "rope_type") and hasattr(module, "original_max_seq_len"):
            _fix_frequencies(name, module, max_length)
    return model


def _as_linear(layer: Any) -> nn.Linear:
    """This is transformers' linear layer with a transposed weight, which `quantize` passes over."""
    linear = nn.Linear(len(layer.weight), layer.nf, device="meta")
    linear.weight, linear.bias = nn.Parameter(layer.weight.T.contiguous(), False), layer.bias
    return linear.eval()


def _fix_frequencies(name: str, rotary: Any, max_length: int) -> None:
    """Some rotary schemes change their frequencies past a length. Before it they are plain."""
    by_layer = isinstance(rotary.rope_type, dict)
    for layer_type, scheme in dict(
        rotary.rope_type if by_layer else {"": rotary.rope_type}
    ).items():
        parameters = rotary.config.rope_parameters
        if scheme == "longrope":
            parameters = parameters[layer_type] if by_layer else parameters
            limit = parameters["original_max_position_embeddings"]
        elif "dynamic" in scheme:
            limit = rotary.original_max_seq_len
        else:
            continue
        if max_length > limit:
            raise Error(
                f"{name} uses {scheme!r} rotary positions, whose frequencies change after {limit} "
                "tokens, so cached keys would go out of date.",
                f"Pass max_length={limit} or less.",
            )
        prefix = f"{layer_type}_" if by_layer else ""
        setattr(rotary, f"{prefix}inv_freq", getattr(rotary, f"{prefix}original_inv_freq").clone())
        rotary.rope_type = rotary.rope_type | {layer_type: "default"} if by_layer else "default"


@torch.no_grad()
def first_cache(model: Any, **inputs: Any) -> Any:
    """The cache that the model makes for itself, which shows what it keeps and in what shapes."""
    name = type(model).__name__
    try:
        result = model(**inputs, use_cache=True)
    except Exception as error:
        raise Error(f"{name} does not run with its own cache: {error!r}\n{BY_HAND}") from error
    if "logits" not in result:
        raise Error(f"{name} gives no logits.", "Load the class of this model that has `generate`.")
    return result.get("cache")


def plain_layers(model: Any, cache: Any) -> list[Any]:
    """The layers of a cache that the model filled, if they hold keys and values alone."""
    name = type(model).__name__
    if type(cache) is not cache_utils.DynamicCache:
        kind = "no transformers cache" if cache is None else f"a {type(cache).__name__}"
        raise Error(f"{name} keeps {kind}, and the recipe needs keys and values. {BY_HAND}")
    for number, layer in enumerate(cache.layers):
        if type(layer).__name__ not in _PLAIN_LAYERS:
            raise Error(
                f"Layer {number} of {name} keeps a {type(layer).__name__}: recurrent or "
                f"compressed state, which cannot be rewound as keys and values can. {BY_HAND}"
            )
    if all(getattr(layer, "keys", None) is None for layer in cache.layers):
        raise Error(f"{name} writes no keys and values to its cache. {BY_HAND}")
    return list(cache.layers)


def accepted(model: Any, **options: Any) -> dict[str, Any]:
    """Those options that the model's forward names."""
    parameters = inspect.signature(model.forward).parameters
    return {name: value for name, value in options.items() if name in parameters}


def stop_tokens(model: Any) -> list[int]:
    config = getattr(model, "generation_config", None) or model.config
    tokens = getattr(config, "eos_token_id", None)
    return [] if tokens is None else torch.as_tensor(tokens).flatten().tolist()
