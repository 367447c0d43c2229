"""A copy of a session's state, and its safetensors file."""

import json
import os
from collections.abc import Mapping

import safetensors.torch
import torch
from attrs import frozen

from multientry.state.errors import Error
from multientry.state.files import open_regular, write_atomically

FORMAT = "multientry.snapshot"
FORMAT_VERSION = 1
# safetensors keeps this one name for itself.
_RENAMED = {"__metadata__": "__metadata__."}
_ORIGINAL = {stored: name for name, stored in _RENAMED.items()}


@frozen(eq=False, repr=False)
class Snapshot:
    """Every buffer's value by name, and the digest of the weights that they were computed with."""

    buffers: Mapping[str, torch.Tensor]
    weights: str

    def __repr__(self) -> str:
        nbytes = sum(tensor.nbytes for tensor in self.buffers.values())
        return f"<Snapshot of {len(self.buffers)} buffers, {nbytes:,} bytes>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file. If that fails, an earlier file at `path` stays whole."""
        # safetensors lacks most complex dtypes, so those travel as pairs of floats.
        pairs = [name for name, tensor in self.buffers.items() if tensor.is_complex()]
        tensors = {
            _RENAMED.get(name, name): torch.view_as_real(tensor) if tensor.is_complex() else tensor
            for name, tensor in self.buffers.items()
        }
        metadata = {
            "format": FORMAT,
            "version": str(FORMAT_VERSION),
            "weights": self.weights,
            "complex": json.dumps(pairs),
        }
        write_atomically(path, [safetensors.torch.save(tensors, metadata)])


def read_snapshot(path: str | os.PathLike[str]) -> Snapshot:
    with open_regular(path) as file:
        name, data = os.fsdecode(path), file.read(9)
        if not data:
            raise Error(f"{name} is empty.", "Save the snapshot again.")
        if len(data) == 9 and data[8:] != b"{":
            raise Error(f"{name} is not a snapshot.", "Name a file that snapshot.save wrote.")
    try:
        with safetensors.safe_open(name, "pt") as stored:
            metadata = stored.metadata() or {}
            _check_format(metadata, name)
            buffers = {_ORIGINAL.get(key, key): stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118
        for key in json.loads(metadata["complex"]):
            buffers[key] = torch.view_as_complex(buffers[key])
        return Snapshot(buffers, metadata["weights"])
    except (
        KeyError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
        safetensors.SafetensorError,
    ) as error:
        raise Error(f"{name} is cut off or damaged.", "Save the snapshot again.") from error


def _check_format(metadata: dict[str, str], name: str) -> None:
    if metadata.get("format") != FORMAT:
        raise Error(
            f"{name} is a safetensors file, but not a snapshot.",
            "Name a file that snapshot.save wrote.",
        )
    version = int(metadata["version"])
    if version > FORMAT_VERSION:
        raise Error(
            f"{name} has format version {version}, which is newer than the version "
            f"{FORMAT_VERSION} that this multientry reads.",
            "Upgrade multientry.",
        )
    if version < 1:
        raise ValueError(f"there is no format version {version}")
