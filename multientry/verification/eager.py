"""What a session must do: the model in eager, as the file's manifest describes it."""

import contextlib
import enum
import math
import re
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from multientry.lowering.capture.model.attributes import Attributes
from multientry.lowering.capture.model.declarations import Declarations
from multientry.lowering.capture.model.eager import (
    Arguments,
    Checkpoint,
    Context,
    EagerRunner,
    copies,
    is_within,
)
from multientry.sessions.tensors import same_bytes
from multientry.state.manifest import Manifest
from multientry.verification.calls import Call
from multientry.verification.draws import SameDraws
from multientry.verification.quantized import Quantized


class Eager:
    """`attributes` are those of a borrowed model. `source` is the file's path or its bytes.

    Weights are copied as well as state, up to `largest_copy` bytes each: if the file came from
    another builder, this one's methods may write to anything.
    """

    def __init__(
        self,
        declarations: Declarations,
        attributes: Attributes,
        manifest: Manifest,
        source: Any = None,
        largest_copy: float = math.inf,
    ) -> None:
        self._attributes, python = attributes, manifest.python
        self._buffers = [b.name for b in manifest.buffers if b.name not in python.buffers]
        self._variables = python.variables
        self._items = {item.name for form in python.forms for item in form.items}
        rows = (item.name for form in python.forms for item in form.items if item.rows is not None)
        self._rows = re.compile("|".join(re.escape(name).replace(r"\*", "[^.]+") for name in rows))
        self._runner = EagerRunner(declarations, attributes, self._buffers, python.variables)
        self._draws = SameDraws(declarations.model) if declarations.has_seed else nullcontext()
        self.quantized: Any = nullcontext()
        if manifest.quantize:
            self.quantized = Quantized(attributes, self._runner.initial.keys(), manifest, source)
            self._runner.weights |= self.quantized.rounded
        taken = self._runner.initial.keys() | self._runner.weights.keys()
        others = {name: x for name, x in attributes.tensors.items() if name not in taken}
        self._originals = {n: x for n, x in others.items() if x.nbytes <= largest_copy}
        self._copy_weights()

    @property
    def checkpoint(self) -> Checkpoint:
        return self._runner.checkpoint

    def restart(self) -> None:
        self.return_to(Checkpoint())

    def return_to(self, checkpoint: Checkpoint) -> None:
        if any(self._copies[name]._version != then for name, then in self._versions.items()):
            self._copy_weights()
        self._runner.return_to(checkpoint)

    def call(
        self, call: Call, context: Context = nullcontext, observer: Context = nullcontext
    ) -> tuple[Any, Arguments]:
        """The result, and the arguments afterwards."""
        whole = partial(self._as_in_the_file, context)
        return self._runner.call(call.method, call.fresh_arguments(), whole, observer)

    def state(self) -> tuple[dict[str, Any], list[str]]:
        """The values that the file holds too, and the names of other tensors that have changed."""
        now = self._runner.values()
        state = {name: now[name] for name in self._buffers} | self._python_values()
        return state, [name for name in self._originals if self._has_changed(name, now[name])]

    @contextlib.contextmanager
    def _as_in_the_file(self, context: Context) -> Iterator[None]:
        with context(), self.quantized, self._draws:
            yield

    def _has_changed(self, name: str, now: Any) -> bool:
        original, ours = self._originals[name], self._copies[name]
        if now is original or (now is ours and ours._version == self._versions[name]):
            return False
        return not (isinstance(now, Tensor) and same_bytes(now, original))

    def _python_values(self) -> dict[str, Any]:
        """Those that the file has in any of its forms."""
        if not self._items:
            return {}
        now = Attributes(self._attributes.model, self._attributes.functions)
        found = {}
        for holder in now.holders:
            for key, value in holder.before.items():
                name = now.name((holder, key))
                is_shown = name in self._items or self._rows.fullmatch(name)
                if is_shown and is_within(name, self._variables):
                    found[name] = value.name if isinstance(value, enum.Enum) else value
        return {n: x for n, x in found.items() if isinstance(x, Tensor | int | float | str | None)}

    def _copy_weights(self) -> None:
        self._copies = copies(self._originals)
        self._versions = {name: tensor._version for name, tensor in self._copies.items()}
        self._runner.weights |= self._copies
