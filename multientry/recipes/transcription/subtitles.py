"""Segments of a transcript, and the formats that they are written in."""

import html
import json
from collections.abc import Callable, Iterable, Iterator

from attrs import asdict, frozen

from multientry.terminal import without_controls


@frozen
class Segment:
    """Some text, and the seconds at which it starts and ends. Joined as they are, the texts of
    all segments are the transcript, so most start with a space."""

    start: float
    end: float
    text: str


def _txt(segments: Iterable[Segment]) -> Iterator[str]:
    return map(_line, segments)


def _srt(segments: Iterable[Segment]) -> Iterator[str]:
    for number, segment in enumerate(segments, 1):
        # SRT has no escapes, and a reader takes a line with an arrow for the next cue's times.
        yield f"{number}\n{_times(segment, ',')}\n{_line(segment).replace('-->', '→')}\n"


def _vtt(segments: Iterable[Segment]) -> Iterator[str]:
    yield "WEBVTT\n"
    for segment in segments:
        yield f"{_times(segment, '.')}\n{html.escape(_line(segment), quote=False)}\n"


def _json(segments: Iterable[Segment]) -> Iterator[str]:
    records = [asdict(segment) for segment in segments]
    text = "".join(record["text"] for record in records)
    yield json.dumps({"text": text, "segments": records}, indent=2)


def _line(segment: Segment) -> str:
    return " ".join(without_controls(segment.text).split())


def _times(segment: Segment, decimal_mark: str) -> str:
    def clock(time: float) -> str:
        seconds, milliseconds = divmod(round(time * 1000), 1000)
        minutes, seconds = divmod(seconds, 60)
        hours, minutes = divmod(minutes, 60)
        return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"


# Each gives the pieces to print, as soon as it can.
FORMATS: dict[str, Callable[[Iterable[Segment]], Iterator[str]]] = {
    "txt": _txt,
    "srt": _srt,
    "vtt": _vtt,
    "json": _json,
}
