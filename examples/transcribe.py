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


def opening(session: Any, config: Any, language: str | None) -> list[int]:
    """The tokens that ask for a transcript without timestamps."""
    start = session.start_token()
    if not config.is_multilingual:
        return [start, config.no_timestamps_token_id]
    if language is None:
        # The model's first token names the language that it hears.
        languages = torch.tensor(list(config.lang_to_id.values()))
        spoken = int(languages[session.step(torch.tensor([[start]]))[0, languages].argmax()])
        session.rewind(0)
    elif (spoken := config.lang_to_id.get(f"<|{language}|>")) is None:
        sys.exit(f"The model does not know the language {language!r}. Pass a code such as en.")
    return [start, spoken, config.task_to_id["transcribe"], config.no_timestamps_token_id]


def transcribe(
    session: Any, features: torch.Tensor, config: Any, language: str | None = None
) -> list[int]:
    session.encode(features)
    prompt = opening(session, config, language)

    def choose(logits: torch.Tensor) -> torch.Tensor:
        logits[config.suppress_tokens or []] = -torch.inf
        if session.position() == len(prompt):
            logits[config.begin_suppress_tokens or []] = -torch.inf
        return logits.argmax()

    return list(recipes.generate(session, prompt, session.capacity() - len(prompt), choose=choose))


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
