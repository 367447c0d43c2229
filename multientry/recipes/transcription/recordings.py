"""Reading a recording in any usual format, as one channel at the model's rate."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy
import torch

from multientry.state.errors import Error
from multientry.state.files import open_regular

_REMEDY = "Pass a whole recording, such as a WAV, FLAC, MP3, Ogg or M4A file."
# A header's length may count an encoder's padding, so the sound may be shorter by this much.
_SECONDS_OF_SLACK = 0.5
# What a program that wrote to a pipe leaves where a WAV file states its size.
_UNKNOWN_SIZES = range(0x7FFF0000, 2**32)


def samples_of(sound: Any, rate: int) -> torch.Tensor:
    """`sound` is a path, or samples that are already at this rate."""
    is_path = isinstance(sound, str | os.PathLike)
    samples = _read(Path(sound), rate) if is_path else _given(sound)
    name = sound if is_path else "The recording"
    if len(samples) == 0:
        raise Error(f"{name} holds no sound.", _REMEDY)
    if not samples.isfinite().all():
        raise Error(f"{name} is damaged: some of its samples are not finite.", _REMEDY)
    return samples


def _given(sound: Any) -> torch.Tensor:
    is_array = isinstance(sound, numpy.ndarray) and sound.dtype.kind == "f"
    samples = torch.from_numpy(sound.astype("float32")) if is_array else sound
    if not torch.is_tensor(samples) or samples.dim() != 1 or not samples.is_floating_point():
        raise Error(
            "The recording is neither a path nor one channel of samples.",
            "Pass a file, or floats from -1 to 1 of shape (n,) at the model's rate.",
        )
    return samples.detach().float().cpu()


def _read(path: Path, rate: int) -> torch.Tensor:
    with open_regular(path) as file:
        _check_wav_size(path, file.read(12))
        file.seek(0)
        try:
            # With no protocol allowed, a playlist cannot make FFmpeg open another file or address.
            options = {"protocol_whitelist": "none"}
            with av.open(file, "r", options=options, metadata_errors="ignore") as container:
                if not container.streams.audio:
                    raise Error(f"{path} holds no sound.", _REMEDY)
                stream = container.streams.audio[0]
                pieces = list(_in_one_channel(container.decode(stream), rate))
                stated = _stated_seconds(container, stream)
        except (av.FFmpegError, OSError) as error:
            reason = error.strerror or error
            raise Error(f"{path} is damaged, or is no recording: {reason}.", _REMEDY) from error
    samples = torch.from_numpy(numpy.concatenate([numpy.zeros(0, "float32"), *pieces]))
    if len(samples) / rate < stated - _SECONDS_OF_SLACK:
        raise Error(
            f"{path} is damaged: it has {len(samples) / rate:.1f} of its {stated:.1f} seconds.",
            _REMEDY,
        )
    return samples


def _check_wav_size(path: Path, header: bytes) -> None:
    """FFmpeg takes a WAV file that was cut short for a whole one."""
    stated, actual = int.from_bytes(header[4:8], "little"), path.stat().st_size
    if header[:4] + header[8:] == b"RIFFWAVE" and actual < stated and stated not in _UNKNOWN_SIZES:
        raise Error(f"{path} is damaged: it has {actual:,} of its {stated + 8:,} bytes.", _REMEDY)


def _stated_seconds(container: Any, stream: Any) -> float:
    """0 unless the format states it. For MP3 and raw AAC, FFmpeg may guess from the bit rate."""
    is_exact = {"flac", "mp4", "aiff"} & set(container.format.name.split(","))
    return float(stream.duration * stream.time_base) if is_exact and stream.duration else 0


def _in_one_channel(frames: Iterator[Any], rate: int) -> Iterator[Any]:
    """The mean of the channels. FFmpeg's own mix is louder, and leaves some channels out."""

    def form(frame: Any) -> tuple[Any, ...]:
        return frame.sample_rate, frame.format.name, frame.layout.name

    # Recordings that were joined may change their form on the way.
    for _, run in itertools.groupby(frames, form):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in itertools.chain(run, [None]):
            for piece in resampler.resample(frame):
                yield piece.to_ndarray().reshape(piece.samples, -1).mean(1)
