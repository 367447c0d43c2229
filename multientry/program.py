"""An exported program."""

import os

from attrs import field, frozen

from multientry.state.files import write_atomically
from multientry.state.manifest import Manifest
from multientry.state.reports import Constant, Cost


@frozen(eq=False)
class Program:
    """The bytes of one `.pte` file, and what export found out about them."""

    _manifest: Manifest = field(repr=False)
    _parts: tuple[bytes, ...] = field(repr=False)

    @property
    def costs(self) -> dict[str, Cost]:
        """For each method: the bytes of state written, the bytes copied, and the scratch."""
        return {method.name: method.cost for method in self._manifest.methods}

    @property
    def constants(self) -> tuple[Constant, ...]:
        """Where each constant was placed, and which methods use it."""
        return self._manifest.constants

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file. If that fails, an earlier file at `path` stays whole."""
        write_atomically(path, self._parts)
