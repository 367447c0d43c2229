"""Decoding a recording a window at a time, by transformers' sequential algorithm.

The model writes a time before and after each segment. A segment that the end of the window cut off
has no second time, so the next window starts where that segment does.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from attrs import frozen
from torch.nn import functional

from multientry.recipes.generation.decoding import feed, generate
from multientry.recipes.generation.rules import Rules, log_softmax, log_total
from multientry.recipes.generation.spectrogram import features_of

# A window is silence if the model thinks so, and its text is less likely than the second number.
# These serve a model that has none in its generation_config. Whisper gives silence a chance of over
# 0.9, but is sure of the words that it then invents, so its authors' 0.6 and -1 would keep them.
_SILENCE = {"no_speech_threshold": 0.8, "logprob_threshold": 0.0}
_FRAMES_PER_TIMESTAMP = 2

Progress = Callable[[float, float], None]


@frozen
class Span:
    """Some tokens, and the seconds at which they start and end."""

    start: float
    end: float
    tokens: list[int]


@frozen
class Opening:
    """What comes before the text: earlier text, the start token, and the language and the task.

    Each of the `choices` has the tokens that are allowed there. The first window settles them.
    """

    prompt: list[int]
    choices: list[list[int]]


def timed_spans(
    session: Any, settings: dict[str, Any], samples: torch.Tensor, opening: Opening, tell: Progress
) -> Iterator[Span]:
    sound = settings["sound"]
    window, seconds_per_frame = sound["window"] // sound["hop"], sound["hop"] / sound["rate"]
    features = features_of(_log_mel(session, sound, samples))
    settings = _SILENCE | settings | {"return_timestamps": True}
    first_time = settings["no_timestamps_token_id"] + 1
    seek, length, chosen = 0, settings.get("max_length", session.capacity()), None
    while seek < features.shape[2]:
        tell(seek * seconds_per_frame, len(samples) / sound["rate"])
        part = features[..., seek : seek + window]
        session.encode(functional.pad(part, (0, window - part.shape[2])))
        chosen = chosen or _settled(session, opening.choices)
        # transformers makes room for the opening again in each window.
        length = min(length + len(opening.prompt) + len(chosen), session.capacity())
        tokens = _decoded(session, settings, opening.prompt, chosen, length)
        segments, used = _segments(tokens, first_time, part.shape[2])
        for start, end, text in segments:
            yield Span((seek + start) * seconds_per_frame, (seek + end) * seconds_per_frame, text)
        seek += used


def plain_spans(
    session: Any, settings: dict[str, Any], samples: torch.Tensor, tell: Progress
) -> Iterator[Span]:
    """For a model that takes samples and writes no times. Each window is one span."""
    sound, done = settings["sound"], 0
    for part in samples.tensor_split(math.ceil(len(samples) / sound["window"])):
        start, done = done / sound["rate"], done + len(part)
        tell(start, len(samples) / sound["rate"])
        if part.any():
            session.encode(functional.pad(part, (0, max(sound["shortest"] - len(part), 0)))[None])
            limit = min(settings.get("max_length", math.inf), session.capacity()) - 1
            tokens = list(generate(session, [session.start_token()], limit))
            yield Span(start, done / sound["rate"], tokens)


def _log_mel(session: Any, sound: dict[str, int], samples: torch.Tensor) -> torch.Tensor:
    """Of the whole recording. A short one is padded with silence to a window."""
    window, hop = sound["window"], sound["hop"]
    if len(samples) <= window:
        return session.log_mel(samples[None])
    # The frames at the two edges of a piece lack some of their samples, so pieces overlap.
    margin = math.ceil(sound["frame"] / 2 / hop)
    kept, frames = window // hop - 2 * margin, len(samples) // hop
    mirrored = functional.pad(samples[None], (margin * hop, margin * hop), mode="reflect")
    pieces = [
        session.log_mel(mirrored[:, first * hop : first * hop + window])[..., margin:-margin]
        for first in range(0, frames, kept)
    ]
    return torch.cat(pieces, 2)[..., :frames]


def _settled(session: Any, choices: list[list[int]]) -> list[int]:
    """The start token, and the likeliest of each choice, such as the language that it hears."""
    tokens = [session.start_token()]
    for allowed in choices:
        best = 0
        if len(allowed) > 1:
            best = int(feed(session, torch.tensor([tokens]))[0, allowed].argmax())
            session.rewind(0)
        tokens.append(allowed[best])
    return tokens


def _decoded(
    session: Any, settings: dict[str, Any], prompt: list[int], opening: list[int], length: int
) -> list[int]:
    """The greedy tokens of one window, without the end token. Silence has none."""
    logits = feed(session, torch.tensor([prompt + opening[:1]]))[0].numpy()
    no_speech = math.exp(log_softmax(logits)[settings["no_timestamps_token_id"] - 1])
    if opening[1:]:
        logits = feed(session, torch.tensor([opening[1:]]))[0].numpy()
    history, ends = prompt + opening, set(session.stop_tokens())
    start = len(history)
    limit = min(settings.get("max_new_tokens", length - start), session.capacity() - start)
    rules, log_chances = Rules(settings, ends, start, limit), []
    may_be_silence = no_speech > settings["no_speech_threshold"]
    while True:
        scores = rules(logits, history, len(history))
        history.append(int(scores.argmax()))
        if may_be_silence:
            log_chances.append(scores[history[-1]] - log_total(scores))
        if history[-1] in ends or len(history) - start >= limit:
            break
        logits = session.step(torch.tensor([history[-1:]]))[0].numpy()
    if may_be_silence and sum(log_chances) / len(log_chances) < settings["logprob_threshold"]:
        return []
    return [token for token in history[start:] if token not in ends]


def _segments(
    tokens: list[int], first_time: int, frames: int
) -> tuple[list[tuple[int, int, list[int]]], int]:
    """Each whole segment's first frame, last frame and text, and how many frames they cover."""

    def frame_of(token: int) -> int:
        return (token - first_time) * _FRAMES_PER_TIMESTAMP

    def text_of(part: list[int]) -> list[int]:
        return [token for token in part if token < first_time]

    is_time = [token >= first_time for token in tokens]
    cuts = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
    if not cuts:
        last = max(tokens, default=first_time)
        end = frame_of(last) if last > first_time else frames - frames % _FRAMES_PER_TIMESTAMP
        return [(0, end, text_of(tokens))], frames
    # A single time at the end says that nothing more is spoken in this window.
    is_complete = is_time[-2:] == [False, True]
    bounds = [0, *cuts, len(tokens)] if is_complete else [0, *cuts]
    segments = [
        (frame_of(tokens[start]), frame_of(tokens[end - 1]), text_of(tokens[start:end]))
        for start, end in itertools.pairwise(bounds)
    ]
    return segments, frames if is_complete else segments[-1][1]
