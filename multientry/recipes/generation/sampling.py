"""Choosing the next token from logits, by the rules of a model's `generation_config`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy
import torch

from multientry.state.errors import Error

# For each setting: the value that has no effect, a test of a value, and that test in words.
_SETTINGS: dict[str, tuple[float, Any, str]] = {
    "temperature": (1.0, lambda x: 0 <= x < math.inf, "0 or more"),
    "top_k": (0, lambda x: isinstance(x, int) and x >= 0, "a whole number, or 0 for no limit"),
    "top_p": (1.0, lambda x: 0 < x <= 1, "more than 0, and at most 1"),
    "repetition_penalty": (1.0, lambda x: 0 < x < math.inf, "more than 0"),
}


def stop_tokens(model: Any) -> list[int]:
    tokens = getattr(_config(model), "eos_token_id", None)
    return [] if tokens is None else torch.as_tensor(tokens).flatten().tolist()


def defaults(model: Any) -> dict[str, Any]:
    """What `generate` needs of a model's generation_config, in a form for JSON."""
    config = _config(model)
    names = ("do_sample", *_SETTINGS, "suppress_tokens", "begin_suppress_tokens")
    found = {name: getattr(config, name, None) for name in names} | {"forced": _forced(config)}
    return {name: value for name, value in found.items() if value not in (None, [], {})}


def _config(model: Any) -> Any:
    return getattr(model, "generation_config", None) or model.config


def _forced(config: Any) -> dict[int, list[int]]:
    """The tokens that are allowed at some of the first positions, such as a language and a task."""
    forced = {}
    if getattr(config, "forced_bos_token_id", None) is not None:
        forced[1] = [config.forced_bos_token_id]
    if getattr(config, "lang_to_id", None) and getattr(config, "task_to_id", None):
        forced = {1: sorted(config.lang_to_id.values()), 2: [config.task_to_id["transcribe"]]}
    pairs = getattr(config, "forced_decoder_ids", None) or ()
    forced |= {position: [token] for position, token in pairs if token is not None}
    plain_text = getattr(config, "no_timestamps_token_id", None)
    if plain_text is not None and [plain_text] not in forced.values():
        forced[max(forced, default=0) + 1] = [plain_text]
    return forced


class Sampler:
    """Picks each token of one call of `generate`. It is greedy unless asked to sample."""

    def __init__(
        self, config: Mapping[str, Any], sample: bool | None, seed: int | None, **given: Any
    ) -> None:
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            _, is_valid, words = _SETTINGS[name]
            if not isinstance(value, int | float) or isinstance(value, bool) or not is_valid(value):
                raise Error(f"{name} is {value!r}.", f"Pass {words}.")
        if seed is not None and (not isinstance(seed, int) or seed < 0):
            raise Error(f"seed is {seed!r}.", "Pass a whole number, 0 or more.")
        if sample is None:
            sample = seed is not None or bool(given.keys() - {"repetition_penalty"})
        settings = {name: neutral for name, (neutral, *_) in _SETTINGS.items()}
        settings |= {name: config[name] for name in settings if sample and name in config} | given
        self.settings, self.config = settings, config
        self.is_greedy = not sample or settings["temperature"] == 0
        self.random = numpy.random.default_rng(seed)
        self.has_begun = False

    def __call__(self, logits: torch.Tensor, history: list[int], position: int) -> int:
        """`history` has the tokens of this call so far, and `position` is that of the next."""
        scores = self._allowed(logits.numpy().copy(), position)
        if (penalty := self.settings["repetition_penalty"]) != 1:
            seen = scores[history]
            scores[history] = numpy.where(seen < 0, seen * penalty, seen / penalty)
        # NumPy's argmax is vectorised, and torch's is not.
        return int(scores.argmax()) if self.is_greedy else self._drawn(scores)

    def _allowed(self, scores: Any, position: int) -> Any:
        if forced := self.config.get("forced", {}).get(str(position)):
            allowed = numpy.full_like(scores, -math.inf)
            allowed[forced] = scores[forced]
            return allowed
        banned = self.config.get("suppress_tokens", [])
        if not self.has_begun:
            banned, self.has_begun = banned + self.config.get("begin_suppress_tokens", []), True
        scores[[token for token in banned if token < len(scores)]] = -math.inf
        return scores

    def _drawn(self, scores: Any) -> int:
        top_k, top_p = int(self.settings["top_k"]), self.settings["top_p"]
        if not numpy.isfinite(scores.max()):
            raise Error("The model gave logits that are not finite.", "Check its weights.")
        tokens = numpy.arange(len(scores))
        if 0 < top_k < len(scores):
            tokens = numpy.flatnonzero(scores >= numpy.partition(scores, -top_k)[-top_k])
        if top_p < 1:
            tokens = tokens[numpy.argsort(-scores[tokens])]
        shifted = scores[tokens].astype(float) - scores.max()
        totals = numpy.exp(shifted / self.settings["temperature"]).cumsum()
        kept = numpy.searchsorted(totals, top_p * totals[-1])
        return int(tokens[numpy.searchsorted(totals, self.random.random() * totals[kept], "right")])
