"""What a caller asks of `generate`, and the model's own settings that fill in the rest."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from attrs import frozen

from multientry.state.errors import Error

# For each option: its type, a test of its value, and both in words.
_VALID: dict[str, tuple[Any, Callable[[Any], bool], str]] = {
    "max_new_tokens": (int, lambda x: x >= 0, "0 or more, or None for the model's own limit"),
    "temperature": (int | float, lambda x: 0 <= x < math.inf, "0 or more"),
    "top_k": (int, lambda x: x >= 0, "a whole number, or 0 for no limit"),
    "top_p": (int | float, lambda x: 0 < x <= 1, "more than 0, and at most 1"),
    "repetition_penalty": (int | float, lambda x: 0 < x < math.inf, "more than 0"),
    "seed": (int, lambda x: x >= 0, "a whole number, 0 or more"),
    "lookup": (int, lambda x: x >= 0, "how many tokens to draft, such as 8"),
    "num_beams": (int, lambda x: x >= 1, "a whole number, 1 or more"),
}
_TURN_SAMPLING_ON = ("temperature", "top_k", "top_p", "seed")
_SETTINGS = ("temperature", "top_k", "top_p", "repetition_penalty")


@frozen(kw_only=True)
class Options:
    """The arguments of `generate`. None leaves a choice to the model's settings."""

    max_new_tokens: int | None = None
    stop: int | Iterable[int] | None = None
    choose: Callable[[torch.Tensor], Any] | None = None
    sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    lookup: int = 0
    num_beams: int = 1

    def __attrs_post_init__(self) -> None:
        for name, value in self._given(_VALID).items():
            kind, is_valid, words = _VALID[name]
            if not isinstance(value, kind) or isinstance(value, bool) or not is_valid(value):
                raise Error(f"{name} is {value!r}.", f"Pass {words}.")
        if self.choose and (given := self._given((*_SETTINGS, "sample", "seed"))):
            raise Error(f"generate got both choose and {min(given)}.", "Pass one or the other.")
        others = {"choose": self.choose, "lookup": self.lookup, "sampling": self.samples}
        if self.has_beams and any(others.values()):
            other = next(name for name, value in others.items() if value)
            raise Error(f"generate got both num_beams and {other}.", "Pass one or the other.")

    @property
    def has_beams(self) -> bool:
        return self.num_beams not in (None, 1)

    @property
    def samples(self) -> bool:
        is_asked = bool(self._given(_TURN_SAMPLING_ON)) if self.sample is None else self.sample
        return is_asked and self.temperature != 0

    def over(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {**settings, **self._given(_SETTINGS)}

    def _given(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


def settings_of(session: Any) -> dict[str, Any]:
    """Empty for a file of the first release, or one whose user gave that name to their method."""
    try:
        settings = json.loads(session.generation_config())
    except (Error, TypeError, ValueError):
        return {}
    return settings if isinstance(settings, dict) else {}
