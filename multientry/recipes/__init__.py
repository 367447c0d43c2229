"""Builders for common kinds of model, and ways to run the programs that they export.

Each folder imports only those below it:

    commands/    export by name, and chat
    language/    decoders, encoder-decoders and vision, from transformers
    streams/     models that map a signal to a signal
    generation/  decoding with an exported file
    common.py    what every recipe does with its model and options
    notes.py     telling the user what a recipe leaves out
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from multientry.recipes.generation.decoding import generate
    from multientry.recipes.language.causal import causal_lm
    from multientry.recipes.language.lora import load_adapter
    from multientry.recipes.language.seq2seq import encoder_decoder
    from multientry.recipes.language.vision import vision_language
    from multientry.recipes.streams.recipe import streaming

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
    "causal_lm": "language.causal",
    "encoder_decoder": "language.seq2seq",
    "generate": "generation.decoding",
    "load_adapter": "language.lora",
    "streaming": "streams.recipe",
    "vision_language": "language.vision",
}
_NEED_TRANSFORMERS = ("causal_lm", "encoder_decoder", "vision_language")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _NEED_TRANSFORMERS:
        from multientry.recipes.common import require_transformers

        require_transformers()
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
