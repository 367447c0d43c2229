"""Noting the torch calls that a model makes on a signal."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from attrs import frozen
from torch import nn
from torch.overrides import TorchFunctionMode

from multientry.lowering.upstream.pytrees import pytree
from multientry.state.errors import Error

_VALUE_READERS = (
    "__array__", "__bool__", "__float__", "__index__", "__int__", "item", "numpy", "tolist",
)  # fmt: skip


@frozen
class Ref:
    """A tensor that was computed from the signal. Number 0 is the signal itself."""

    number: int


@frozen(eq=False)
class Call:
    """One call that read the signal. In `arguments`, each tensor made from it is a Ref."""

    layer: str
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    results: tuple[Ref, ...]

    @property
    def name(self) -> str:
        return self.function.__name__

    def refusal(self, cause: str, remedy: str) -> Error:
        return Error(f"{self.layer} cannot stream: {cause}. {remedy}")


@frozen(eq=False)
class Recording:
    calls: list[Call]
    tensors: list[torch.Tensor]
    result: Any


def record(model: nn.Module, signal: torch.Tensor) -> Recording:
    """Runs the model. Whatever it computes from its weights alone is left in as a constant."""
    recorder = _Recorder(signal.clone())
    with ExitStack() as stack:
        for name, module in model.named_modules():
            kind = type(module).__name__
            label = f"Layer {name} ({kind})" if name else kind
            stack.enter_context(module.register_forward_pre_hook(recorder.entering(label)))
            stack.enter_context(module.register_forward_hook(recorder.leaving))
        with recorder:
            result = model(recorder.tensors[0])
    return Recording(recorder.calls, recorder.tensors, recorder.with_refs(result))


def tensors_of(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def refs_of(tree: Any) -> list[Ref]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Ref)]


class _Recorder(TorchFunctionMode):
    def __init__(self, signal: torch.Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        # Holding every tensor keeps its id from being reused.
        self.tensors = [signal]
        self._refs = {id(signal): Ref(0)}
        self._layers: list[str] = []

    def entering(self, label: str) -> Callable[..., None]:
        return lambda *_: self._layers.append(label)

    def leaving(self, *_: Any) -> None:
        self._layers.pop()

    def with_refs(self, tree: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, lambda t: self._refs.get(id(t), t), tree)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        arguments = self.with_refs((tuple(args), kwargs or {}))
        result = function(*args, **(kwargs or {}))
        if not refs_of(arguments):
            return result
        made = tensors_of(result)
        refs = tuple(Ref(len(self.tensors) + index) for index in range(len(made)))
        call = Call(self._layers[-1], function, arguments, refs)
        if call.name in _VALUE_READERS:
            raise call.refusal("it reads the signal's values into Python", "Use tensor operations.")
        if call.name == "__setitem__":
            raise call.refusal("it assigns to part of a tensor", "Build the tensor with torch.cat.")
        if made:
            self.calls.append(call)
            self.tensors += made
            self._refs |= {id(tensor): ref for tensor, ref in zip(made, refs, strict=True)}
        return result
