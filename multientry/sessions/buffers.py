"""A session's state, by the user's names."""

import difflib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from multientry.sessions.notation import value_text
from multientry.sessions.runner import Blocks, Runner
from multientry.sessions.tensors import Unfit, as_tensor, copied, fill, repeats_elements, same_bytes
from multientry.state.errors import Error
from multientry.state.layout import Buffer
from multientry.terminal import printable

_LISTED = 20


class UnknownBuffer(Error, KeyError):
    __str__ = Error.__str__


class Buffers(Mapping[str, Tensor]):
    """Reading a buffer gives a copy. Assigning to one copies the values into the state."""

    def __init__(self, runner: Runner, blocks: Blocks) -> None:
        # The runner owns the arena that the blocks may lie in.
        self._runner, self._blocks = runner, blocks
        self._buffers = {buffer.name: buffer for buffer in runner.manifest.buffers}

    def __getitem__(self, name: str) -> Tensor:
        view = self._view(name)
        with self._runner.lock:
            return copied(view)

    def __setitem__(self, name: str, value: Any) -> None:
        view = self._view(name)
        try:
            tensor = as_tensor(value)
            if (tensor.dtype, tensor.shape) != (view.dtype, view.shape):
                raise Unfit(value_text(tensor))
        except Unfit as unfit:
            came = str(unfit) or value_text(value)
            raise Error(f"The value for {name} is {came}.", f"Assign {value_text(view)}.") from None
        if self._conflicts({name: tensor}):
            raise Error(f"{name} repeats elements of its memory.", "Assign equal values to those.")
        self._write({name: tensor})

    def __contains__(self, name: object) -> bool:
        return name in self._buffers

    def __iter__(self) -> Iterator[str]:
        return iter(self._buffers)

    def __len__(self) -> int:
        return len(self._buffers)

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{name!r}: {value_text(self._view(name))}" for name in self) + "}"

    def _read_all(self) -> dict[str, Tensor]:
        with self._runner.lock:
            return {name: copied(self._view(name)) for name in self}

    def _replace_all(self, values: Mapping[str, Tensor], source: str) -> None:
        differences = self._differences(values) or [
            f"{name} shares memory with another buffer here, but their values differ"
            for name in self._conflicts(values)
        ]
        if differences:
            if len(differences) > _LISTED:
                differences[_LISTED:] = [f"and {len(differences) - _LISTED} more"]
            listed = "".join(f"\n  {printable(difference)}" for difference in differences)
            raise Error(
                f"{source} holds other state than {self._runner.file.name}:{listed}\nNothing was "
                "restored.",
                "Restore it into a program with the same buffers.",
            )
        self._write(values)

    def _differences(self, values: Mapping[str, Tensor]) -> list[str]:
        found = [f"{name} is only in the snapshot" for name in values if name not in self]
        for name in self:
            if name not in values:
                found.append(f"{name} is not in the snapshot")
            elif (theirs := value_text(values[name])) != (ours := value_text(self._view(name))):
                found.append(f"{name} is {theirs} in the snapshot, and {ours} here")
        return found

    def _conflicts(self, values: Mapping[str, Tensor]) -> list[str]:
        """The buffers that would not read back as written, because of memory that they share."""
        by_block: dict[int, list[Buffer]] = {}
        for name in values:
            by_block.setdefault(self._buffers[name].block, []).append(self._buffers[name])
        found = []
        for block, buffers in by_block.items():
            if buffers[1:] or repeats_elements(buffers[0].shape, buffers[0].strides):
                trial = torch.empty_like(self._blocks[block])
                views = {buffer.name: _view(trial, buffer) for buffer in buffers}
                for name, view in views.items():
                    fill(view, values[name])
                found += [n for n, view in views.items() if not same_bytes(view, values[n])]
        return found

    def _write(self, values: Mapping[str, Tensor]) -> None:
        with self._runner.lock:
            for name, value in values.items():
                fill(self._view(name), value)

    def _view(self, name: str) -> Tensor:
        if name not in self._buffers:
            near = difflib.get_close_matches(str(name), self._buffers, n=8, cutoff=0)
            raise UnknownBuffer(f"There is no buffer {name!r}. The nearest names are {near}.")
        return self._views[name]

    @functools.cached_property
    def _views(self) -> dict[str, Tensor]:
        """The live state. A fork that is only called never pays for these."""
        with torch.inference_mode(False):
            return {name: _view(self._blocks[b.block], b) for name, b in self._buffers.items()}


def _view(block: Tensor, buffer: Buffer) -> Tensor:
    return block.as_strided(buffer.shape, buffer.strides, block.storage_offset() + buffer.start)
