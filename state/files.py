"""Writing a file so that a failure leaves the earlier one whole."""

import os
import uuid
from collections.abc import Iterable
from pathlib import Path

from multientry.state.errors import Error


def write_atomically(path: str | os.PathLike[str], parts: Iterable[bytes | memoryview]) -> None:
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{uuid.uuid4().hex}.part"
    try:
        try:
            with draft.open("xb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Error(
            f"Cannot write {os.fspath(path)}: {error.strerror}. "
            "Name a file in a folder that exists, is writable and has room."
        ) from error
