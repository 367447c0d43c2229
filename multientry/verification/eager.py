"""The declared methods run in eager PyTorch, on copies of the model's tensors."""

import contextlib
import copy
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from multientry.lowering.capture.branches.merging import assign
from multientry.lowering.capture.model.attributes import Attributes, borrowed
from multientry.lowering.capture.model.declarations import (
    ConstantDeclaration,
    Declarations,
    MethodDeclaration,
    select,
)
from multientry.lowering.upstream.pytrees import pytree
from multientry.sessions.tensors import fill, same_bytes
from multientry.state.manifest import RESET_STATE, Manifest
from multientry.verification.draws import SameDraws
from multientry.verification.python_values import Checkpoint, Copier, PythonValues
from multientry.verification.quantized import Quantized

WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
# What autograd says when it is asked about a tensor that was made under `no_grad`.
_HAS_NO_GRAPH = re.compile(r"(does not|doesn't) require grad|requires_grad=False")


@contextlib.contextmanager
def lent_to_eager(declarations: Declarations) -> Iterator[Attributes]:
    """The model, to run without gradients. It and the random state are put back afterwards."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng(devices=()),
        borrowed(declarations) as attributes,
    ):
        yield attributes


class Eager:
    """What a session must do. `attributes` are those of a borrowed model.

    Weights are copied as well as state: if the file came from another builder, this one's methods
    may write to anything.
    """

    def __init__(
        self,
        declarations: Declarations,
        attributes: Attributes,
        manifest: Manifest,
        source: Any = None,
    ) -> None:
        self._model, self._attributes = declarations.model, attributes
        self._entries = {entry.name: entry for entry in declarations.entry_points}
        self._python = PythonValues(declarations, attributes, manifest)
        self._buffers = [b.name for b in manifest.buffers if b.name not in manifest.python.buffers]
        names = [*self._buffers, *filter(self._python.holds, attributes.tensors)]
        self._initial = {name: attributes.tensors[name] for name in names}
        self._quantized: dict[str, Tensor] = {}
        self.mode: Any = contextlib.nullcontext()
        self._draws = SameDraws(self._model) if declarations.has_seed else contextlib.nullcontext()
        if manifest.quantize:
            self.mode = Quantized(attributes, self._initial.keys(), manifest, source)
            self._quantized = self.mode.rounded
        taken = self._initial.keys() | self._quantized.keys()
        self._originals = {n: t for n, t in attributes.tensors.items() if n not in taken}
        self._take_gradients: set[str] = set()
        self._copy_weights()

    def restart(self) -> None:
        self.install((_copies(self._initial), None))

    def state(self) -> dict[str, Any]:
        current = self._current()
        return {name: current[name] for name in self._buffers} | self._python.values()

    def checkpoint(self, copier: Copier | None = None) -> Checkpoint:
        current = self._current()
        buffers = {name: current[name] for name in self._buffers}
        return self._python.copied(buffers, self._weights.values(), copier or _copies)

    def install(self, checkpoint: Checkpoint) -> None:
        """Undoes whatever calls did to the model, and makes this its state."""
        if self.stray_writes():
            self._copy_weights()
        buffers, edits = checkpoint
        self._attributes.restore()
        self._attributes.assign({**self._weights, **self._quantized, **buffers})
        with self._attributes.keyed_by_originals():
            assign(edits or {})

    def widen(self) -> None:
        """Turns the float32 tensors of the state into float64, with the same memory shared."""
        self.install(self.checkpoint(_widened))

    def is_past_max_length(self) -> bool:
        return self._python.is_past_max_length()

    def stray_writes(self) -> list[str]:
        """The tensors that calls have changed, and that the file does not hold as state."""
        found, current = [], self._current()
        for name, original in self._originals.items():
            ours, now = self._weights[name], current[name]
            if (now is ours and ours._version == self._versions[name]) or now is original:
                continue
            if not (isinstance(now, Tensor) and same_bytes(now, original)):
                found.append(name)
        return found

    def call(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], mode: Any = None
    ) -> Any:
        """`mode` is a context for the user's code to run in. Resets run outside it."""
        if name == RESET_STATE:
            return self.restart()
        entry = self._entries[name]
        if isinstance(entry, ConstantDeclaration):
            return entry.value
        if isinstance(entry, MethodDeclaration):
            first = (self._model,) if entry.takes_model else ()

            def run() -> Any:
                with (
                    torch.set_grad_enabled(name in self._take_gradients),
                    mode or contextlib.nullcontext(),
                    self.mode,
                    self._draws,
                ):
                    return entry.function(*first, *args, **kwargs)

            return run() if name in self._take_gradients else self._try(name, run, (args, kwargs))
        return self.restart() if entry.only is None else self._reset(entry.only)

    def _try(self, name: str, run: Callable[[], Any], arguments: Any) -> Any:
        """A method runs under `no_grad` until it takes a gradient. That call is made again."""
        before = self.checkpoint()
        passed = [(x, x.clone()) for x in pytree.tree_leaves(arguments) if isinstance(x, Tensor)]
        try:
            return run()
        except RuntimeError as error:
            if not _HAS_NO_GRAPH.search(str(error)):
                raise
        self._take_gradients.add(name)
        self.install(before)
        for tensor, original in passed:
            fill(tensor, original)
        return run()

    def _current(self) -> dict[str, Any]:
        return self._attributes.tensors | self._attributes.changes()

    def _reset(self, patterns: tuple[str, ...]) -> None:
        now, edits = self.checkpoint()
        state = _copies(self._initial)
        for name, tensor in now.items():
            fill(state[name], tensor)
        # These come last, as they may be views of buffers that otherwise keep their values.
        for pattern in patterns:
            for name in select(pattern, state):
                fill(state[name], self._initial[name])
        self.install((state, self._python.without(patterns, edits or {})))

    def _copy_weights(self) -> None:
        self._weights = _copies(self._originals)
        self._versions = {name: tensor._version for name, tensor in self._weights.items()}


def _copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies that are the same object, or share memory, just where the originals do."""
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    storages = {key: _storage(tensor) for key, tensor in distinct.items()}
    users = Counter(storages.values())
    memo: dict[int, Any] = {}
    twins = {}
    for key, tensor in distinct.items():
        # A deep copy is far slower than a clone. A Parameter's own would part it from
        # its views, so both start from a detached tensor.
        alone = storages[key] is not None and users[storages[key]] == 1 and tensor.is_contiguous()
        twin = tensor.detach().clone() if alone else copy.deepcopy(tensor.detach(), memo)
        twins[key] = nn.Parameter(twin, False) if isinstance(tensor, nn.Parameter) else twin
    return {name: twins[id(tensor)] for name, tensor in tensors.items()}


def _widened(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    memories: dict[tuple[int | None, torch.dtype], Tensor] = {}
    twins = {id(tensor): tensor for tensor in tensors.values()}
    for identity, tensor in twins.items():
        if tensor.dtype in WIDER and tensor.numel():
            key, plain = (_storage(tensor), tensor.dtype), tensor.detach()
            if key not in memories:
                count = plain.untyped_storage().nbytes() // plain.itemsize
                memories[key] = plain.as_strided((count,), (1,), 0).to(WIDER[plain.dtype])
            twin = memories[key].as_strided(plain.shape, plain.stride(), plain.storage_offset())
            twins[identity] = (
                nn.Parameter(twin, False) if isinstance(tensor, nn.Parameter) else twin
            )
    return {name: twins[id(tensor)] for name, tensor in tensors.items()}


def _storage(tensor: Tensor) -> int | None:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage().data_ptr() if plain else None
