"""A copy of a session's state, and its safetensors file."""

import json
import os
import zlib
from collections.abc import Mapping
from typing import BinaryIO

import safetensors.torch
import torch
from attrs import evolve, field, frozen
from torch import Tensor

from multientry.state.checksums import crc_of_file
from multientry.state.errors import Error
from multientry.state.files import open_regular, write_atomically
from multientry.state.trimming import Trimmed, trim

FORMAT = "multientry.snapshot"
FORMAT_VERSION = 2
# safetensors keeps this one name for itself.
_RENAMED = {"__metadata__": "__metadata__."}
_ORIGINAL = {stored: name for name, stored in _RENAMED.items()}
# safetensors allows nothing after the tensors, so the checksum is eight hexadecimal digits in the
# metadata. It is the CRC of all the other bytes of the file.
_CHECKSUM = b'"checksum":"'
_DIGITS = 8
_LONGEST_INDEX = 100_000_000
_AGAIN = "Save the snapshot again."
_NAME_ANOTHER = "Name a file that snapshot.save wrote."


def _own_dict(values: Mapping[str, Tensor | Trimmed]) -> dict[str, Tensor | Trimmed]:
    return dict(values)


@frozen(eq=False, repr=False)
class Snapshot:
    """Every buffer's value by name, and the digest of the weights that they were computed with."""

    _values: dict[str, Tensor | Trimmed] = field(alias="buffers", converter=_own_dict)
    weights: str

    @property
    def buffers(self) -> Mapping[str, Tensor]:
        """The buffers at their full sizes. Once this is read, the snapshot takes that memory."""
        for name, value in self._values.items():
            if isinstance(value, Trimmed):
                self._values[name] = value.whole()
        return self._values  # type: ignore[return-value]

    def __repr__(self) -> str:
        tensors = (v.part if isinstance(v, Trimmed) else v for v in self._values.values())
        nbytes = sum(tensor.nbytes for tensor in tensors)
        return f"<Snapshot of {len(self._values)} buffers, {nbytes:,} bytes>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file. If that fails, an earlier file at `path` stays whole."""
        values = self._trimmed()
        parts = {name: value.part.contiguous() for name, value in values.items()}
        # safetensors lacks most complex dtypes, so those travel as pairs of floats.
        pairs = [name for name, part in parts.items() if part.is_complex()]
        parts |= {name: torch.view_as_real(parts[name]) for name in pairs}
        trimmed = {n: {"shape": v.shape, "fill": v.fill.hex()} for n, v in values.items() if v.fill}
        metadata = {
            "format": FORMAT,
            "version": str(FORMAT_VERSION),
            "checksum": "0" * _DIGITS,
            "weights": self.weights,
            "complex": json.dumps(pairs),
            "trimmed": json.dumps(trimmed, separators=(",", ":")),
        }
        data = safetensors.torch.save({_RENAMED.get(n, n): p for n, p in parts.items()}, metadata)
        start = data.index(_CHECKSUM) + len(_CHECKSUM)
        before, after = data[:start], memoryview(data)[start + _DIGITS :]
        write_atomically(path, [before, b"%08x" % zlib.crc32(after, zlib.crc32(before)), after])

    def _trimmed(self) -> dict[str, Trimmed]:
        return {n: v if isinstance(v, Trimmed) else trim(v) for n, v in self._values.items()}


def read_snapshot(path: str | os.PathLike[str]) -> Snapshot:
    with open_regular(path) as file:
        name = os.fsdecode(path)
        has_checksum = _check_bytes(file, name)
    try:
        with safetensors.safe_open(name, "pt") as stored:
            metadata = stored.metadata() or {}
            _check_format(metadata, has_checksum, name)
            parts = {_ORIGINAL.get(key, key): stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118
        for key in json.loads(metadata["complex"]):
            # The file aligns data to 8 bytes, and torch crashes on a complex128 that is not at 16.
            parts[key] = torch.view_as_complex(parts[key].clone())
        values = {key: Trimmed(part, tuple(part.shape)) for key, part in parts.items()}
        for key, entry in json.loads(metadata.get("trimmed", "{}")).items():
            values[key] = _padded(values[key], tuple(entry["shape"]), bytes.fromhex(entry["fill"]))
        return Snapshot(values, metadata["weights"])
    except (
        AttributeError,
        KeyError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
        safetensors.SafetensorError,
    ) as error:
        raise Error(f"{name} is cut off or damaged.", _AGAIN) from error


def _check_bytes(file: BinaryIO, name: str) -> bool:
    """Compares the file with its checksum, and returns whether it has one."""
    head, size = file.read(9), os.fstat(file.fileno()).st_size
    if not head:
        raise Error(f"{name} is empty.", _AGAIN)
    if len(head) == 9 and head[8:] != b"{":
        raise Error(f"{name} is not a snapshot.", _NAME_ANOTHER)
    head += file.read(min(int.from_bytes(head[:8], "little"), size, _LONGEST_INDEX))
    before, key, rest = head.partition(_CHECKSUM)
    if not key or FORMAT.encode() not in head:
        return False
    crc = crc_of_file(file, size, zlib.crc32(before + key + rest[_DIGITS:]))
    if rest[:_DIGITS] != b"%08x" % crc:
        raise Error(f"{name} is cut off or damaged: it does not match its checksum.", _AGAIN)
    return True


def _check_format(metadata: dict[str, str], has_checksum: bool, name: str) -> None:
    if metadata.get("format") != FORMAT:
        raise Error(f"{name} is a safetensors file, but not a snapshot.", _NAME_ANOTHER)
    version = int(metadata["version"])
    if version > FORMAT_VERSION:
        raise Error(
            f"{name} has format version {version}, which is newer than the version "
            f"{FORMAT_VERSION} that this multientry reads.",
            "Upgrade multientry.",
        )
    if version < 1:
        raise ValueError(f"there is no format version {version}")
    if version > 1 and not has_checksum:
        raise ValueError("the checksum is missing")


def _padded(value: Trimmed, shape: tuple[int, ...], fill: bytes) -> Trimmed:
    sizes = zip(value.shape, shape, strict=True)
    if len(fill) != value.part.itemsize or not all(type(n) is int and n >= m for m, n in sizes):
        raise ValueError("a stored part does not fit its buffer")
    return evolve(value, shape=shape, fill=fill)
