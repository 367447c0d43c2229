"""Running the declared methods in eager PyTorch, on a model that is put back afterwards."""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor, nn

from multientry.lowering.capture.model import containers
from multientry.lowering.capture.model.attributes import Attributes, borrowed
from multientry.lowering.capture.model.declarations import (
    ConstantDeclaration,
    Declarations,
    MethodDeclaration,
    ResetDeclaration,
    select,
)
from multientry.lowering.capture.model.trees import map_leaves
from multientry.state.manifest import RESET_STATE

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# Makes a context for the user's code to run in.
Context = Callable[[], AbstractContextManager[Any]]


@contextlib.contextmanager
def lent_to_eager(declarations: Declarations) -> Iterator[Attributes]:
    """The model, to run without gradients. It and the random state are put back afterwards."""
    with eager_settings(), borrowed(declarations) as attributes:
        yield attributes


@contextlib.contextmanager
def eager_settings() -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng(devices=()),
        # Otherwise `torch.cond` compiles its branches, which takes seconds.
        torch.compiler.set_stance("force_eager"),
    ):
        yield


@frozen(eq=False)
class _Call:
    name: str
    arguments: Arguments
    context: Context


@frozen(eq=False)
class Checkpoint:
    """The state that `calls` reach from `buffers`, or from the initial state if that is None.

    Python objects cannot all be copied, so their state is reached by making the calls again.
    """

    buffers: Mapping[str, Tensor] | None = None
    calls: tuple[_Call, ...] = ()


class EagerRunner:
    """Calls the methods of a borrowed model, with copies in place of the tensors of its state.

    `buffers` names the tensors that are state, and `variables` the state that is kept in Python.
    `weights` stand in for other tensors of the model, by name. Call `restart` first.

    A method runs under `no_grad`, unless it is in `learners`: a call failed so, and passed with
    gradients. `checkpoint` is the state after the last call that succeeded.
    """

    def __init__(
        self,
        declarations: Declarations,
        attributes: Attributes,
        buffers: Collection[str],
        variables: Collection[str] = (),
        weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        self._model, self._attributes = declarations.model, attributes
        self._entries = {entry.name: entry for entry in declarations.entry_points}
        self._buffers = [name for name in buffers if name in attributes.tensors]
        self._variables = variables
        held = [name for name in attributes.tensors if is_within(name, variables)]
        self.initial = {name: attributes.tensors[name] for name in (*self._buffers, *held)}
        self.weights = dict(weights or {})
        self.learners: set[str] = set()
        self.checkpoint = Checkpoint()

    def restart(self) -> None:
        self._assign(copies(self.initial))
        self.checkpoint = Checkpoint()

    def return_to(self, checkpoint: Checkpoint) -> None:
        """Undoes whatever calls have done since, also a call that failed halfway."""
        self._assign(copies(self.initial if checkpoint.buffers is None else checkpoint.buffers))
        for call in checkpoint.calls:
            self._run(call, nullcontext)
        if checkpoint.calls and not self._variables:
            now = self.values()
            checkpoint = Checkpoint(copies({name: now[name] for name in self._buffers}))
        self.checkpoint = checkpoint

    def values(self) -> dict[str, Any]:
        """What the name of each of the model's tensors holds now."""
        return self._attributes.tensors | self._attributes.changes()

    def call(
        self,
        name: str,
        arguments: Arguments,
        context: Context = nullcontext,
        observer: Context = nullcontext,
    ) -> tuple[Any, Arguments]:
        """The result, and the method's own copy of the arguments. After an error, use `return_to`.

        `context` may change what the method computes. `observer` may not, so a call that is made
        again goes without it.
        """
        call, before = _Call(name, arguments, context), self.checkpoint
        try:
            outcome = self._run(call, observer)
        except RuntimeError:
            if name in self.learners:
                raise
            self.return_to(before)
            outcome = self._run_with_gradients(call, observer)
        self.checkpoint = evolve(self.checkpoint, calls=(*self.checkpoint.calls, call))
        return outcome

    def _run_with_gradients(self, call: _Call, observer: Context) -> tuple[Any, Arguments]:
        self.learners.add(call.name)
        try:
            return self._run(call, observer)
        except BaseException:
            self.learners.remove(call.name)
            raise

    def _run(self, call: _Call, observer: Context) -> tuple[Any, Arguments]:
        args, kwargs = arguments = map_leaves(_cloned, call.arguments)
        entry = None if call.name == RESET_STATE else self._entries[call.name]
        if isinstance(entry, ConstantDeclaration):
            return entry.value, arguments
        if isinstance(entry, MethodDeclaration):
            first = (self._model,) if entry.takes_model else ()
            with torch.set_grad_enabled(call.name in self.learners), call.context(), observer():
                return entry.function(*first, *args, **kwargs), arguments
        if isinstance(entry, ResetDeclaration) and entry.only is not None:
            self._reset(entry.only)
        else:
            self._assign(copies(self.initial))
        return None, arguments

    def _assign(self, state: Mapping[str, Tensor]) -> None:
        self._attributes.restore()
        self._attributes.assign({**self.weights, **state})

    def _reset(self, patterns: tuple[str, ...]) -> None:
        attributes, now, state = self._attributes, self.values(), copies(self.initial)
        for name in self._buffers:
            _fill(state[name], now[name])
        # These come last, as they may be views of buffers that otherwise keep their values.
        for pattern in patterns:
            for name in select(pattern, state):
                _fill(state[name], self.initial[name])
        reset = [name for pattern in patterns for name in select(pattern, self._variables)]
        with attributes.keyed_by_originals():
            edits = attributes.edits()
        self._assign(state)
        kept: dict[Any, dict[Any, Any]] = {}
        for (holder, key), value in edits.items():
            name = attributes.name((holder, key))
            if is_within(name, self._variables) and not is_within(name, reset):
                kept.setdefault(holder, {})[key] = value
        with attributes.keyed_by_originals():
            for holder, changes in kept.items():
                containers.update(holder.container, changes)


def is_within(name: str, variables: Collection[str]) -> bool:
    """Whether a dotted name is that of one of the variables, or of a part of one."""
    return any(name.startswith(own) and name[len(own) :][:1] in ".?@" for own in variables)


def copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies that are the same object, or share memory, just where the originals do."""
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    storages = {key: storage_of(tensor) for key, tensor in distinct.items()}
    users = Counter(storages.values())
    memo: dict[int, Any] = {}
    twins = {}
    for key, tensor in distinct.items():
        # A deep copy is far slower than a clone. A Parameter's own would part it from
        # its views, so both start from a detached tensor.
        alone = storages[key] is not None and users[storages[key]] == 1 and tensor.is_contiguous()
        twin = tensor.detach().clone() if alone else copy.deepcopy(tensor.detach(), memo)
        if type(twin) is Tensor and type(tensor) not in (Tensor, nn.Parameter):
            # `detach` need not keep a subclass, whose `__torch_function__` is a part of the model.
            twins[key] = twin.as_subclass(type(tensor))
            vars(twins[key]).update(vars(tensor))
        else:
            twins[key] = nn.Parameter(twin, False) if isinstance(tensor, nn.Parameter) else twin
    return {name: twins[id(tensor)] for name, tensor in tensors.items()}


def storage_of(tensor: Tensor) -> int | None:
    """The address of a plain tensor's memory."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else None


def _cloned(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


def _fill(view: Tensor, value: Tensor) -> None:
    """`view.copy_(value)`, also where `view` has an expanded dimension, which torch refuses."""
    once = tuple(slice(None if stride else 1) for stride in view.stride())
    view[once].copy_(value[once])
