"""Telling the user what a recipe or an export leaves out, or leaves to them."""

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from multientry.state.manifest import Manifest


class Note(UserWarning):
    """The command line prints these, and hides other libraries' warnings."""


def note(message: str) -> None:
    warnings.warn(message, Note, stacklevel=4)


def notes_on(manifest: "Manifest") -> Iterator[str]:
    for method in manifest.methods:
        if method.cost.slow:
            yield method.cost.slow.note(method.name)
        for kernel in method.cost.kernels_of_the_app:
            yield f"{method.name} calls {kernel}, so the app must link a kernel for it."
        for path, spec in method.signature.inputs():
            if (value := getattr(spec, "fixed", None)) is not None:
                yield (
                    f"{method.name} takes only {path}={value!r}, as its code needs that number in "
                    "Python. For another value, export a second method."
                )
