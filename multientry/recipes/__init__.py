"""Builders for common kinds of model, and ways to run the programs that they export.

Each folder imports only those below it:

    commands/       export by name, chat and transcribe
    language/       decoders, encoder-decoders and vision, from transformers
    streams/        models that map a signal to a signal
    transcription/  from a recording to text, with an exported file
    generation/     decoding with an exported file
    common.py       what every recipe does with its model and options
    side_files.py   the files that lie beside an exported model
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
    from multientry.recipes.transcription.transcribing import transcribe

__all__ = [
    "causal_lm",
    "encoder_decoder",
    "generate",
    "load_adapter",
    "streaming",
    "transcribe",
    "vision_language",
]

# Imported on first use: `generate` needs no exporter, and `streaming` needs no transformers.
_MODULES = {
    "causal_lm": "language.causal",
    "encoder_decoder": "language.seq2seq",
    "generate": "generation.decoding",
    "load_adapter": "language.lora",
    "streaming": "streams.recipe",
    "transcribe": "transcription.transcribing",
    "vision_language": "language.vision",
}
_LIBRARIES = {
    **dict.fromkeys(("causal_lm", "encoder_decoder", "vision_language"), ("transformers",)),
    "transcribe": ("av", "tokenizers"),
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _LIBRARIES:
        from multientry.recipes.common import require_libraries

        require_libraries(*_LIBRARIES[name])
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
