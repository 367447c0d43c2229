"""Builders for common kinds of model, and a generator for the programs that they export."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from multientry.recipes.decoder import causal_lm
    from multientry.recipes.generation import generate
    from multientry.recipes.seq2seq import encoder_decoder
    from multientry.recipes.streams import streaming

__all__ = ["causal_lm", "encoder_decoder", "generate", "streaming"]

# Imported on first use: `generate` needs no exporter, and `streaming` needs no transformers.
_MODULES = {
    "causal_lm": "decoder",
    "encoder_decoder": "seq2seq",
    "generate": "generation",
    "streaming": "streams",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
