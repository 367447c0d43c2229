"""Opening a program's file, and reading its manifest."""

import io
import json
import os
import struct
import weakref
from collections.abc import Hashable
from typing import BinaryIO

from cattrs import BaseValidationError

from multientry.sessions import binding
from multientry.sessions.manifest_checks import check_counts, check_manifest
from multientry.state.checksums import TRAILER_BYTES, matches_trailer
from multientry.state.errors import Error
from multientry.state.files import open_regular
from multientry.state.manifest import CONVERTER, FORMAT_VERSION, MANIFEST, Manifest

# A file up to this size is read whole, so nothing that happens to it later matters. A larger one
# is mapped, as a copy would double the memory that its weights take.
READ_WHOLE = 16 * 2**20

_HEADER = struct.Struct("<4x4s4sIQQQ")
_AGAIN = "Copy or export it again."


class ProgramFile:
    """The contents of a `.pte` file. They outlive its deletion, or a new file at its path.

    `source` is what the binding loads. Files with equal `identity` hold the same bytes.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        with open_regular(path) as file:
            self.name = os.fsdecode(path)
            status = os.fstat(file.fileno())
            self.nbytes = status.st_size
            _check_header(file, self.nbytes, self.name)
            self.source: bytes | str
            self.identity: Hashable
            if self.nbytes <= READ_WHOLE:
                file.seek(0)
                self.source = self.identity = file.read()
            else:
                descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, descriptor)
                self.source = f"/dev/fd/{descriptor}"
                self.identity = (status.st_dev, status.st_ino, self.nbytes, status.st_ctime_ns)
                self._descriptor, self._changed = descriptor, status.st_ctime_ns
                self._written, self._end = status.st_mtime_ns, self._last_bytes()

    @property
    def is_mapped(self) -> bool:
        return isinstance(self.source, str)

    def is_overwritten(self) -> bool:
        """Whether a mapped file has other bytes by now, as after `cp`. Its methods would too."""
        if not self.is_mapped:
            return False
        status = os.fstat(self._descriptor)
        if status.st_ctime_ns == self._changed:
            return False
        if status.st_size != self.nbytes or self._last_bytes() != self._end:
            return True
        # Deleting or renaming it changes that time too. Only a checksum can tell those apart, and
        # format version 1 has none.
        with open(self.source, "rb") as file:
            is_intact = matches_trailer(file, self.nbytes)
        if not (status.st_mtime_ns == self._written if is_intact is None else is_intact):
            return True
        self._changed = status.st_ctime_ns
        return False

    def overwritten(self) -> Error:
        return Error(
            f"{self.name} was overwritten after it was loaded.",
            "Load it again. To replace a file that is in use, rename the new one over it.",
        )

    def manifest(self) -> Manifest:
        """Checks the whole file. Nothing may load one of its methods before this has returned."""
        if (manifest := self.manifest_if_any()) is None:
            raise Error(
                f"{self.name} is an ExecuTorch program that multientry did not export, so it does "
                "not describe its state.",
                "Run it with executorch.runtime, or export it with multientry.Builder.",
            )
        return manifest

    def manifest_if_any(self) -> Manifest | None:
        """The same, but another exporter's file gives None."""
        source = self.source
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            is_intact = matches_trailer(file, self.nbytes)
        if is_intact is False:
            raise self.damaged("it does not match its checksum")
        manifest = self._read_manifest()
        if manifest and manifest.version > 1 and not is_intact:
            raise self.damaged("it does not end with its checksum")
        return manifest

    def damaged(self, cause: str) -> Error:
        return Error(f"{self.name} is damaged: {cause}.", _AGAIN)

    def _last_bytes(self) -> bytes:
        return os.pread(self._descriptor, TRAILER_BYTES, self.nbytes - TRAILER_BYTES)

    def _read_manifest(self) -> Manifest | None:
        try:
            with binding.captured_log():
                module = binding.open_module(self.source)
        except RuntimeError as error:
            cause = f"{self.name} is cut off or damaged: ExecuTorch cannot read it."
            raise Error(cause, _AGAIN) from error
        try:
            with binding.captured_log():
                names = module.method_names()
                if MANIFEST not in names:
                    return None
                (text,) = module.run_method(MANIFEST)
            return _parse(text, set(names), self.name)
        except (BaseValidationError, LookupError, MemoryError, RuntimeError, TypeError) as error:
            raise self.damaged("its manifest cannot be read") from error
        except ValueError as error:
            raise self.damaged(f"its manifest is wrong: {error}") from error


def read_manifest(path: str | os.PathLike[str]) -> Manifest:
    """What a file says of itself, checked. It loads no kernel, and allocates no state."""
    return ProgramFile(path).manifest()


def _check_header(file: BinaryIO, size: int, name: str) -> None:
    if size == 0:
        raise Error(f"{name} is empty.", _AGAIN)
    head = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
    magic, extension, length, program_end, segments_start, segments_size = _HEADER.unpack(head)
    if size >= 8 and not (magic.startswith(b"ET") and magic[2:].isdigit()):
        raise Error(f"{name} is not an ExecuTorch program.", "Name a .pte file that export wrote.")
    needed = _HEADER.size
    if extension == b"eh00":
        # An extended header of 24 bytes ends before the size of the segments.
        needed = max(needed, program_end, segments_start + (segments_size if length > 24 else 0))
    if size < needed:
        raise Error(f"{name} is cut off: it has {size:,} bytes of at least {needed:,}.", _AGAIN)
    if magic != b"ET12":
        raise Error(
            f"{name} is in ExecuTorch's format {magic.decode()}, and this runtime reads ET12.",
            "Use the ExecuTorch that it was exported with, or export it again.",
        )


def _parse(text: str, methods: set[str], name: str) -> Manifest:
    fields = json.loads(text)
    if fields["version"] > FORMAT_VERSION:
        raise Error(
            f"{name} has format version {fields['version']}, which is newer than the version "
            f"{FORMAT_VERSION} that this multientry reads.",
            "Upgrade multientry.",
        )
    check_counts(fields)
    manifest = CONVERTER.structure(fields, Manifest)
    check_manifest(manifest, methods)
    return manifest
