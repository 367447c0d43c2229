"""Reading and writing WAV files, for the examples that work on sound."""

import sys
from pathlib import Path

import numpy as np
import torch
from scipy import signal
from scipy.io import wavfile


def read(path: Path, rate: int) -> torch.Tensor:
    """The sound as one channel of `rate` samples a second, from -1 to 1."""
    try:
        own_rate, data = wavfile.read(path)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {path} as a WAV file: {error}")
    if not data.size:
        sys.exit(f"{path} holds no sound.")
    samples = data.reshape(len(data), -1).mean(axis=1, dtype=np.float64)
    if data.dtype.kind != "f":
        # 8-bit samples are unsigned, and the wider ones signed.
        limits = np.iinfo(data.dtype)
        samples = 2 * (samples - limits.min) / (limits.max + 1 - limits.min) - 1
    return torch.from_numpy(signal.resample_poly(samples, rate, own_rate)).float()


def write(path: Path, samples: torch.Tensor, rate: int) -> None:
    wavfile.write(path, rate, (samples * 2**15).round().clamp(-(2**15), 2**15 - 1).short().numpy())
