"""Drawing a token, from the part of the distribution that transformers would keep."""

import math
from collections.abc import Mapping
from typing import Any

import numpy

from multientry.recipes.generation.rules import Scores, log_softmax
from multientry.state.errors import Error

# How many of the likeliest tokens `top_h` looks at.
_TOP_H_TOKENS = 100


def draw(scores: Scores, settings: Mapping[str, Any], random: numpy.random.Generator) -> int:
    tokens, chances = distribution(scores, settings)
    totals = chances.cumsum()
    return int(tokens[numpy.searchsorted(totals, random.random() * totals[-1], "right")])


def distribution(scores: Scores, settings: Mapping[str, Any]) -> tuple[Any, Any]:
    """The tokens that may be drawn, and their probabilities."""
    if not numpy.isfinite(scores.max()):
        raise Error("The model gave logits that are not finite.", "Check its weights.")
    tokens = numpy.flatnonzero(scores > -math.inf)
    logs: Any = scores[tokens].astype(float) / settings.get("temperature", 1)
    for name, keeps in _CUTS.items():
        if name in settings:
            kept = keeps(log_softmax(logs), settings[name])
            tokens, logs = tokens[kept], logs[kept]
    return tokens, numpy.exp(log_softmax(logs))


def _entropy_terms(logs: Any) -> Any:
    return -logs * numpy.exp(logs)


def _top_h(logs: Any, share: float) -> Any:
    order = numpy.argsort(-logs)[:_TOP_H_TOKENS]
    entropies = _entropy_terms(log_softmax(logs[order])).cumsum()
    return order[: max((entropies <= share * entropies[-1]).sum(), 1)]


def _top_k(logs: Any, count: int) -> Any:
    return logs >= numpy.partition(logs, -count)[-count] if 0 < count < len(logs) else slice(None)


def _top_p(logs: Any, mass: float) -> Any:
    return _up_to_mass(logs, numpy.argsort(-logs), mass) if mass < 1 else slice(None)


def _typical_p(logs: Any, mass: float) -> Any:
    surprise = abs(logs + _entropy_terms(logs).sum())
    return surprise <= surprise[_up_to_mass(logs, numpy.argsort(surprise), mass)[-1]]


def _up_to_mass(logs: Any, order: Any, mass: float) -> Any:
    return order[: numpy.searchsorted(numpy.exp(logs[order]).cumsum(), mass) + 1]


def _min_p(logs: Any, share: float) -> Any:
    return numpy.exp(logs - logs.max()) >= share


def _epsilon_cutoff(logs: Any, least: float) -> Any:
    return (numpy.exp(logs) >= least) | (logs == logs.max()) if least < 1 else slice(None)


def _eta_cutoff(logs: Any, eta: float) -> Any:
    by_entropy = math.sqrt(eta) * math.exp(-_entropy_terms(logs).sum())
    return _epsilon_cutoff(logs, min(eta, by_entropy)) if eta < 1 else slice(None)


# Each picks what it keeps of the log-probabilities that those before it have left.
_CUTS: dict[str, Any] = {
    "top_h": _top_h,
    "top_k": _top_k,
    "top_p": _top_p,
    "min_p": _min_p,
    "typical_p": _typical_p,
    "epsilon_cutoff": _epsilon_cutoff,
    "eta_cutoff": _eta_cutoff,
}
