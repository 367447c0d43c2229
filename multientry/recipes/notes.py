"""Telling the user what a recipe leaves out."""

import warnings


class Note(UserWarning):
    """The command line prints these, and hides other libraries' warnings."""


def note(message: str) -> None:
    warnings.warn(message, Note, stacklevel=4)
