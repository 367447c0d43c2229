"""Prints when speech starts and ends in a WAV file, by Silero VAD: `pip install silero-vad`."""

import argparse
import tempfile
from pathlib import Path

import torch
import wav
from silero_vad import VADIterator, load_silero_vad

import multientry

RATE, CHUNK = 16_000, 512


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    sound = wav.read(parser.parse_args(arguments).file, RATE)

    # The network is TorchScript, and the iterator is a plain object around it. Both keep state.
    model = torch.nn.Module()
    model.network = load_silero_vad()
    model.events = VADIterator(model.network, sampling_rate=RATE)
    builder = multientry.Builder(model)
    builder.method(lambda s, chunk: s.events(chunk), example=(torch.zeros(CHUNK),), name="step")
    with tempfile.TemporaryDirectory() as folder:
        builder.export().save(Path(folder, "vad.pte"))
        session = multientry.load(Path(folder, "vad.pte"))
        for chunk in torch.nn.functional.pad(sound, (0, -len(sound) % CHUNK)).split(CHUNK):
            for event, sample in (session.step(chunk) or {}).items():
                print(f"Speech {event}s at {sample / RATE:.2f} s")


if __name__ == "__main__":
    main()
