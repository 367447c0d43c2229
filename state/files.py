"""Opening a file that a user names, and writing one so that a failure leaves the earlier whole."""

import os
import shutil
import stat
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from multientry.state.errors import Error


def _check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"A file's path is a string or a Path, not a {type(path).__name__}.")


def open_regular(path: str | os.PathLike[str]) -> BinaryIO:
    _check_path(path)
    try:
        # Opening a pipe would wait for a writer.
        if stat.S_ISREG(os.stat(path).st_mode):
            return open(path, "rb")
        cause = "it is not a regular file"
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
    raise Error(f"Cannot read {os.fsdecode(path)}: {cause}.", "Check the path.")


def write_atomically(path: str | os.PathLike[str], parts: Iterable[bytes | memoryview]) -> None:
    _check_path(path)
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{uuid.uuid4().hex}.part"
    try:
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise Error(
                f"Cannot write {os.fspath(path)}: it is a device or a pipe.", "Name a file."
            )
        try:
            with draft.open("xb") as file:
                if target.is_file():
                    shutil.copymode(target, draft)
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Error(
            f"Cannot write {os.fspath(path)}: {error.strerror}.",
            "Name a file in a folder that exists, is writable and has room.",
        ) from error
