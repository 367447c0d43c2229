"""Builders for common kinds of model, and a generator for the programs that they export."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from multientry.recipes.generation import generate
    from multientry.recipes.language import causal_lm
    from multientry.recipes.lora import load_adapter
    from multientry.recipes.seq2seq import encoder_decoder
    from multientry.recipes.streams import streaming
    from multientry.recipes.vision import vision_language

__all__ = [
    "causal_lm",
    "encoder_decoder",
    "generate",
    "load_adapter",
    "streaming",
    "vision_language",
]

# Imported on first use: `generate` needs no exporter, and `streaming` needs no transformers.
_MODULES = {
    "causal_lm": "language",
    "encoder_decoder": "seq2seq",
    "generate": "generation",
    "load_adapter": "lora",
    "streaming": "streams",
    "vision_language": "vision",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
