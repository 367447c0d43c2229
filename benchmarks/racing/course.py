"""What every contestant of a race is given, and what it must do."""

from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any, Protocol

from attrs import frozen

# Two sets of chapters from Python's language reference, which every Python has.
SCORED = ("objects", "execmodel", "types")
CALIBRATION = ("import", "exceptions", "calls", "comparisons", "formatstrings")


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

    def passages(self, chapters: Sequence[str], count: int, length: int) -> Any:
        """A (count, length) tensor of tokens."""
        import torch
        from transformers import AutoTokenizer

        prose = " ".join(" ".join(topics[name] for name in chapters).split())[: 7 * count * length]
        tokens = AutoTokenizer.from_pretrained(self.model).encode(prose)
        return torch.tensor(tokens[: count * length]).view(count, length)


class Runner(Protocol):
    """A loaded model with one cache. Logits are anything that NumPy can read.

    The runners of quantised models also have `use_threads(count)`.
    """

    def prefill(self, tokens: Sequence[int]) -> Any:
        """Feeds any number of tokens, and returns the logits after the last."""

    def step(self, token: int) -> Any:
        """Feeds one token, and returns the logits after it."""

    def rewind(self, position: int) -> None:
        """Forgets every token from `position` on."""
