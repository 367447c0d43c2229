"""Transcribes WAV files with Whisper. A long file is cut every 30 seconds."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
import wav
from transformers import (
    AutoFeatureExtractor,
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
    GenerationConfig,
)

import multientry
from multientry import recipes


def transcribe(
    session: Any, features: torch.Tensor, config: Any, language: str | None = None
) -> list[int]:
    session.encode(features)
    # `generate` adds the rest of the opening: the language that the model hears, and the task.
    prompt = [session.start_token()]
    if language is not None and config.is_multilingual:
        if (spoken := config.lang_to_id.get(f"<|{language}|>")) is None:
            sys.exit(f"The model does not know the language {language!r}. Pass a code such as en.")
        prompt.append(spoken)
    tokens = list(recipes.generate(session, prompt, session.capacity() - len(prompt)))
    return tokens[tokens.index(config.no_timestamps_token_id) + 1 :]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--language", help="a code such as en; detected if left out")
    options = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    config = GenerationConfig.from_pretrained(options.model)
    extractor = AutoFeatureExtractor.from_pretrained(options.model)
    sounds = [wav.read(file, extractor.sampling_rate) for file in options.files]

    path = Path(f"{Path(options.model).name}.pte")
    if not path.exists():
        print(f"Exporting {path}, which later runs reuse.", file=sys.stderr)
        model = AutoModelForSpeechSeq2Seq.from_pretrained(options.model, dtype=torch.float32)
        builder = recipes.encoder_decoder(model, max_length=model.config.max_target_positions)
        builder.export().save(path)

    session = multientry.load(path)
    for sound in sounds:
        for window in sound.split(extractor.n_samples):
            features = extractor(
                window.numpy(), sampling_rate=extractor.sampling_rate, return_tensors="pt"
            ).input_features
            tokens = transcribe(session, features, config, options.language)
            print(tokenizer.decode(tokens, skip_special_tokens=True).strip(), flush=True)


if __name__ == "__main__":
    main()
