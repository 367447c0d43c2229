"""From a program and a recording to segments of text."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers

from multientry.recipes.generation.options import settings_of
from multientry.recipes.side_files import tokenizer_of
from multientry.recipes.transcription.recordings import samples_of
from multientry.recipes.transcription.subtitles import Segment
from multientry.recipes.transcription.windows import Opening, Progress, plain_spans, timed_spans
from multientry.sessions.session import load
from multientry.state.errors import Error


def transcribe(
    program: str | os.PathLike[str],
    audio: Any,
    *,
    language: str | None = None,
    translate: bool = False,
    prompt: str | None = None,
) -> Iterator[Segment]:
    """Streams the segments of a recording, each with `start` and `end` in seconds, and `text`.

    `program` is a model of speech that `multientry export` wrote, with its tokenizer beside it.
    `audio` is a file of any length, rate and channels, or (n,) samples at the model's rate.

        text = "".join(segment.text for segment in recipes.transcribe("speech.pte", "talk.mp3"))

    `language` is a code or a name, and is detected by default. `translate` gives English. `prompt`
    is text that the model takes to come before, such as the spelling of names.
    """
    return Transcriber(Path(program)).segments(audio, language, translate, prompt)


class Transcriber:
    """A loaded model of speech, with its tokenizer."""

    def __init__(self, program: Path) -> None:
        self._session: Any = load(program)
        self._settings = settings_of(self._session)
        sound = self._settings.get("sound")
        self._has_times = "no_timestamps_token_id" in self._settings
        if not sound or ("hop" in sound) != self._has_times:
            raise Error(
                f"{program} is not a model of speech that takes samples.",
                "Export one with `multientry export openai/whisper-tiny -o speech.pte`.",
            )
        path = tokenizer_of(program)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:
            raise Error(f"Cannot read {path}: {error}.", "Export again.") from error

    def segments(
        self,
        audio: Any,
        language: str | None = None,
        translate: bool = False,
        prompt: str | None = None,
        tell: Progress = lambda done, total: None,
    ) -> Iterator[Segment]:
        """`tell` is called with the seconds that are done, and those of the whole recording."""
        session, settings = self._session, self._settings
        opening = Opening(self._prompt(prompt), self._choices(language, translate))
        samples = samples_of(audio, settings["sound"]["rate"])
        if self._has_times:
            spans = timed_spans(session, settings, samples, opening, tell)
        else:
            spans = plain_spans(session, settings, samples, tell)
        segments = (
            Segment(round(span.start, 3), round(span.end, 3), self._text(span.tokens))
            for span in spans
        )
        return (segment for segment in segments if segment.text.strip())

    def _text(self, tokens: list[int]) -> str:
        text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return text if self._has_times else f" {text}"

    def _choices(self, language: str | None, translate: bool) -> list[list[int]]:
        """The tokens that are allowed at each place after the start token."""
        settings = self._settings
        plain_text = [settings.get("no_timestamps_token_id")]
        choices = [each for each in settings.get("forced", {}).values() if each != plain_text]
        languages, tasks = settings.get("languages"), settings.get("task_to_id")
        if not (languages and tasks):
            if translate or str(language).lower() not in ("none", "en", "english"):
                raise Error(
                    "This model knows one language, so it takes no language and cannot translate.",
                    "Export a multilingual one, such as openai/whisper-tiny.",
                )
            return choices
        if language is not None:
            if (token := languages.get(str(language).lower())) is None:
                codes = ", ".join(sorted(code for code in languages if len(code) <= 3))
                raise Error(f"The model knows no language {language!r}.", f"Pass one of: {codes}.")
            choices[0] = [token]
        if translate:
            choices[1] = [tasks["translate"]]
        return choices

    def _prompt(self, prompt: str | None) -> list[int]:
        if prompt is None or not prompt.strip():
            return []
        marker = self._settings.get("prev_sot_token_id")
        marker = marker or self._tokenizer.token_to_id("<|startofprev|>")
        if marker is None or not self._has_times:
            raise Error("This model takes no prompt.", "Leave it out.")
        tokens = self._tokenizer.encode(f" {prompt.strip()}", add_special_tokens=False).ids
        if special := set(tokens) & set(self._tokenizer.get_added_tokens_decoder()):
            name = self._tokenizer.id_to_token(min(special))
            raise Error(f"The prompt holds the special token {name}.", "Pass plain text.")
        if len(tokens) > (most := self._session.capacity() // 2 - 1):
            raise Error(
                f"The prompt has {len(tokens)} tokens, which leaves too little room for the text.",
                f"Shorten it to {most}.",
            )
        return [marker, *tokens]
