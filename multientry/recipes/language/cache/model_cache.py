"""The cache that a transformers model makes for itself: what it holds, and how to stand in for it.

Keys and values grow, so the recipe writes them into rows of a fixed capacity. Any other tensor that
changes is recurrent state: it keeps its shape, and the recipe puts a buffer in its place.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from attrs import field, frozen
from transformers import cache_utils

from multientry.recipes.language import nested, preparing
from multientry.recipes.language.cache.kv_cache import Feed
from multientry.recipes.language.nested import Path
from multientry.state.errors import Error

BY_HAND = "Declare its state and methods on a Builder instead."
_PLAIN_UPDATES = (cache_utils.DynamicLayer.update, cache_utils.DynamicSlidingWindowLayer.update)
_OF_ATTENTION = ("keys", "values", "cumulative_length", "_sliding_window_tensor")


@frozen
class Recurrent:
    """A tensor that starts full of `initial`. Its path starts at "cache" or at "model"."""

    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    initial: float

    @property
    def name(self) -> str:
        return "_".join(map(str, self.path[1:])).replace(".", "_")


@frozen(eq=False)
class ModelCache:
    """`skeleton` is the model's cache after a token, and `argument` its name in `forward`.

    `rows` has the shapes of the keys and values of each layer that holds any, by layer number.
    """

    skeleton: Any
    argument: str
    rows: dict[str, tuple[torch.Size, torch.Size]]
    recurrent: tuple[Recurrent, ...] = ()

    @property
    def windows(self) -> dict[str, int | None]:
        """How many tokens each attention layer looks back on, if not on all."""
        layers = _attention_layers(self.skeleton)
        return {number: getattr(layer, "sliding_window", None) for number, layer in layers}

    def over(self, layers: Any, feed: Feed) -> Any:
        """A cache of the model's own type, whose attention layers read and write our rows."""
        shared = {id(leaf): leaf for _, leaf in nested.leaves(self.skeleton)}
        cache = copy.deepcopy(self.skeleton, shared)
        for number, layer in _attention_layers(cache):
            shown = feed.layer(number, getattr(layers, number, None), layer)
            if shown.rows is not None:
                shown.show()
            layer.update, layer.get_mask_sizes = shown.update, shown.get_mask_sizes
            layer.get_seq_length = shown.get_seq_length
        return cache

    @contextmanager
    def lending(self, model: Any, cache: Any, buffers: Any) -> Iterator[Callable[[], None]]:
        """Puts our buffers where the model keeps its recurrent state.

        It yields a function that saves into them what the model has assigned in their place.
        """
        root = {"model": model, "cache": cache}
        lent = {each.path: getattr(buffers, each.name) for each in self.recurrent}
        before = {path: nested.get(root, path) for path in lent}

        def put(values: Mapping[Path, Any]) -> None:
            for path, value in values.items():
                nested.put(root, path, value)

        def save() -> None:
            now = {path: nested.get(root, path) for path in lent}
            new = {path: now[path].clone() for path in lent if now[path] is not lent[path]}
            for path, value in new.items():
                lent[path].copy_(value)
            put({path: lent[path] for path in new})

        put(lent)
        others = dict(_kept_in_cache(cache))
        try:
            yield save
            save()
            for path, leaf in _kept_in_cache(cache):
                if leaf is not others.get(path) and not _is_equal_number(leaf, others.get(path)):
                    raise Error(
                        f"{type(model).__name__} changes {'.'.join(map(str, path))}, which its "
                        "first few tokens left alone.",
                        BY_HAND,
                    )
        finally:
            put(before)


@torch.inference_mode(False)  # Tensors made in that mode do not count their writes.
def observe(model: Any, tokens: torch.Tensor) -> ModelCache:
    """Runs a decoder on a token a few times, to see what it keeps between calls."""
    name = type(model).__name__
    with _first_values(model) as first:
        result = first_call(model, input_ids=tokens)
    argument = next(iter(preparing.accepted(model, **result).keys() - {"logits"}), "cache")
    cache = result.get(argument)
    if cache is None:  # Some models fill a cache that they are given, and return none.
        cache = cache_utils.DynamicCache(config=model.config)
        first_call(model, input_ids=tokens, cache=cache)
    rows = _row_shapes(name, cache)

    def after_a_call(position: int) -> dict[Path, Any]:
        positions = preparing.accepted(model, position_ids=torch.full_like(tokens, position))
        first_call(model, input_ids=tokens, **{argument: cache}, **positions)
        return {path: _described(leaf) for path, leaf in _kept(model, cache)}

    before, after = after_a_call(1), after_a_call(2)
    recurrent = []
    for path, leaf in _kept(model, cache):
        old, new = before.get(path), after[path]
        if old == new:
            continue
        if not (
            torch.is_tensor(leaf) and isinstance(old, _TensorVersion) and old.shape == leaf.shape
        ):
            raise Error(
                f"{name} keeps {'.'.join(map(str, path))}, which is neither keys and values nor a "
                "tensor of a fixed shape.",
                BY_HAND,
            )
        initial = first.get(id(leaf), (leaf, 0))[1]
        recurrent.append(Recurrent(path, tuple(leaf.shape), leaf.dtype, initial))
    if not rows and not recurrent:
        raise Error(f"{name} keeps nothing in its cache.", BY_HAND)
    for each in recurrent:
        nested.put({"model": model, "cache": cache}, each.path, None)
    return ModelCache(_emptied(cache), argument, rows, tuple(recurrent))


def of_attention(model: Any, cache: Any) -> ModelCache:
    """For either half of an encoder-decoder's cache."""
    name = type(model).__name__
    rows = _row_shapes(name, cache)
    if not rows:
        raise Error(f"{name} writes no keys and values to a transformers cache.", BY_HAND)
    return ModelCache(_emptied(cache), "cache", rows)


def first_call(model: Any, **inputs: Any) -> Any:
    name = type(model).__name__
    try:
        with torch.no_grad(), preparing.CopyOnWrite():
            result = model(**inputs, use_cache=True)
    except Exception as error:
        raise Error(f"{name} does not run with its own cache: {error!r}", BY_HAND) from error
    if "logits" not in result:
        raise Error(f"{name} gives no logits.", "Load the class of this model that has `generate`.")
    return result


@frozen
class _TensorVersion:
    """A tensor at one moment. Holding the tensor keeps another from taking its id."""

    identity: int
    version: int
    shape: torch.Size
    tensor: Any = field(eq=False)


def _described(leaf: Any) -> Any:
    if not torch.is_tensor(leaf):
        return leaf
    return _TensorVersion(id(leaf), 0 if leaf.is_inference() else leaf._version, leaf.shape, leaf)


def _kept(model: Any, cache: Any) -> Iterator[tuple[Path, Any]]:
    """All that the cache holds besides keys and values, and the modules' own plain tensors."""
    yield from _kept_in_cache(cache)
    for prefix, module in model.named_modules():
        for key, value in vars(module).items():
            if torch.is_tensor(value):
                yield ("model", *filter(None, prefix.split(".")), key), value


def _kept_in_cache(cache: Any) -> Iterator[tuple[Path, Any]]:
    for path, leaf in nested.leaves(cache, ("cache",)):
        if not (len(path) == 4 and path[1] == "layers" and path[3] in _OF_ATTENTION):
            yield path, leaf


def _is_equal_number(first: Any, second: Any) -> bool:
    return isinstance(first, int | float) and isinstance(second, int | float) and first == second


@contextmanager
def _first_values(model: Any) -> Iterator[dict[int, tuple[torch.Tensor, Any]]]:
    """Notes what each uniform tensor holds when it is first passed to a module.

    That shows the initial value of state which the model makes itself, and does not start at zero.
    """
    seen: dict[int, tuple[torch.Tensor, Any]] = {}

    def note(_module: Any, args: Any, kwargs: Any) -> None:
        for _, leaf in nested.leaves([x for x in (*args, *kwargs.values()) if _is_plain(x)]):
            if torch.is_tensor(leaf) and id(leaf) not in seen:
                values = leaf.unique()
                seen[id(leaf)] = leaf, values.item() if len(values) == 1 else 0

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        yield seen


def _is_plain(argument: Any) -> bool:
    return isinstance(argument, list | tuple | dict)


def _attention_layers(cache: Any) -> Iterator[tuple[str, Any]]:
    for number, layer in enumerate(getattr(cache, "layers", ())):
        if isinstance(layer, cache_utils.CacheLayerMixin):
            yield str(number), layer


def _row_shapes(name: str, cache: Any) -> dict[str, tuple[torch.Size, torch.Size]]:
    shapes = {}
    for number, layer in _attention_layers(cache):
        is_compressed = isinstance(layer, cache_utils.DynamicCompressedLayer)
        if is_compressed or type(layer).update not in _PLAIN_UPDATES:
            raise Error(
                f"Layer {number} of {name} keeps a {type(layer).__name__}, which grows otherwise "
                "than keys and values do.",
                BY_HAND,
            )
        if layer.keys is not None and layer.keys.dim() == 4:
            shapes[number] = layer.keys.shape, layer.values.shape
    return shapes


def _emptied(cache: Any) -> Any:
    """A tensor left in here would count among the weights, and old snapshots would not restore."""
    for _, layer in _attention_layers(cache):
        vars(layer).update({key: None for key in _OF_ATTENTION if key in vars(layer)})
    return cache
