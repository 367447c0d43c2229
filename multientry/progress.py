"""Showing how far an export has come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from multientry.terminal import printable


@contextmanager
def progress() -> Iterator[Callable[[str, str], None]]:
    """Yields `report(stage, method)`. The method is empty for a stage of the whole program.

    It draws one line on stderr if that is a terminal, and erases it at the end.
    """
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda stage, method: None
        return
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # Rich would send the model's own prints to stderr, even when stdout is a file.
    display = Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
    )
    task = display.add_task("export", total=None)

    def report(stage: str, method: str) -> None:
        description = printable(f"{stage}: {method}" if method else stage)
        display.update(task, description=description, refresh=True)

    with display:
        yield report
