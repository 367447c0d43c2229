"""Exports a language model for chat.cpp: FOLDER/chat.pte, and its header FOLDER/chat.h."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from multientry import recipes
from multientry.header import write_header


def spellings(tokenizer: Any, count: int) -> list[bytes]:
    """The bytes of each token of a byte-level vocabulary. A token may be part of a character."""
    byte_of = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()}
    tokens = tokenizer.convert_ids_to_tokens(list(range(count)))
    return [b"".join(byte_of.get(c) or c.encode() for c in token or "") for token in tokens]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--state", choices=["shared", "caller"], default="shared")
    options = parser.parse_args(arguments)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    builder = recipes.causal_lm(model, max_length=options.max_length)

    # The vocabulary travels in the file, so the app can print text without a tokenizer.
    words = spellings(AutoTokenizer.from_pretrained(options.model), model.config.vocab_size)
    builder.constant("spellings", torch.tensor(list(b"".join(words)), dtype=torch.uint8))
    builder.constant("spelling_starts", torch.tensor([0, *map(len, words)]).cumsum(0))

    options.folder.mkdir(parents=True, exist_ok=True)
    builder.export(state=options.state).save(options.folder / "chat.pte")
    write_header(options.folder / "chat.pte", options.folder / "chat.h")


if __name__ == "__main__":
    main()
