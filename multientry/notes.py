"""Telling the user what a recipe or the check of an export leaves out."""

import warnings


class Note(UserWarning):
    """The command line prints these, and hides other libraries' warnings."""


def note(message: str) -> None:
    warnings.warn(message, Note, stacklevel=4)
