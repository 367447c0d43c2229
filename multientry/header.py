"""Writing the typed C++ header for an exported file, from Python."""

import os
from pathlib import Path

from multientry.bindings.cpp.source import header_source
from multientry.bindings.names import class_name
from multientry.sessions.loading import read_manifest
from multientry.state.files import write_atomically

__all__ = ["write_header"]


def write_header(
    program_path: str | os.PathLike[str],
    header_path: str | os.PathLike[str],
    name: str | None = None,
) -> None:
    """Writes one header with a class for the program, called `name` or else after the file."""
    name = class_name(Path(program_path).stem, name)
    manifest = read_manifest(program_path)
    write_atomically(header_path, [header_source(manifest, name).encode()])
