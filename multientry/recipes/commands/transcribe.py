"""What `multientry transcribe` prints."""

import sys
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from multientry.recipes.transcription.subtitles import FORMATS
from multientry.recipes.transcription.transcribing import Transcriber


def print_transcript(
    program: Path, audio: Path, form: str, language: str | None, translate: bool, prompt: str | None
) -> None:
    """The text goes to stdout as it comes. A terminal also gets a bar, after the first window."""
    bar = Progress(
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not sys.stderr.isatty(),
    )
    task = bar.add_task("Transcribing", visible=False)

    def tell(done: float, total: float) -> None:
        bar.update(task, completed=done, total=total, visible=0 < done < total, refresh=True)

    segments = Transcriber(program).segments(audio, language, translate, prompt, tell)
    with bar:
        for piece in FORMATS[form](segments):
            print(piece, flush=True)
