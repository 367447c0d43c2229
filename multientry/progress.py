"""Showing how far an export has come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress() -> Iterator[Callable[[str, str], None]]:
    """Yields `report(stage, method)`. The method is empty for a stage of the whole program."""
    yield lambda stage, method: None
