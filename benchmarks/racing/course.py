"""What every contestant of a race is given, and what it must do."""

from collections.abc import Sequence
from typing import Any, Protocol

from attrs import frozen


@frozen
class Course:
    """One language model and the conditions that it runs under."""

    model: str
    max_length: int
    chunk: int

    def pretrained(self) -> Any:
        """The model in float32."""
        import torch
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32).eval()


class Runner(Protocol):
    """A loaded model with one cache. Logits are anything that NumPy can read."""

    def prefill(self, tokens: Sequence[int]) -> Any:
        """Feeds any number of tokens, and returns the logits after the last."""

    def step(self, token: int) -> Any:
        """Feeds one token, and returns the logits after it."""

    def rewind(self, position: int) -> None:
        """Forgets every token from `position` on."""
