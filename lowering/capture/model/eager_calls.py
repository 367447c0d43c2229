"""Running the user's calls in eager, with live state, and leaving the model as it was."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from multientry.lowering.capture.model.attributes import Attributes, select
from multientry.lowering.capture.model.declarations import (
    Declarations,
    MethodDeclaration,
    ResetDeclaration,
)
from multientry.lowering.capture.model.encoders import zeros_in_padded_rows
from multientry.lowering.upstream.pytrees import pytree
from multientry.state.errors import Error
from multientry.state.manifest import RESET_STATE

# A method's name, its arguments and its keyword arguments.
Call = tuple[str, tuple[Any, ...], dict[str, Any]]


def calibration_calls(given: Any, declarations: Declarations) -> tuple[Call, ...]:
    remedy = 'Pass a list of calls, each a tuple such as ("step", x).'
    if not isinstance(given, Iterable) or isinstance(given, str | Tensor | Mapping):
        raise Error(f"calibration is a {type(given).__name__}.", remedy)
    names = [RESET_STATE, *(entry.name for entry in declarations.entry_points)]
    calls: list[Call] = []
    for number, call in enumerate(given):
        if not (isinstance(call, tuple | list) and call and isinstance(call[0], str)):
            raise Error(f"Calibration call {number} does not start with a method's name.", remedy)
        if call[0] not in names:
            raise Error(
                f"Calibration call {number} is to {call[0]!r}, which is not a method.",
                f"Call one of {', '.join(names)}.",
            )
        calls.append((call[0], tuple(call[1:]), {}))
    if not calls:
        raise Error("calibration holds no call.", remedy)
    return tuple(calls)


def run_calls(
    declarations: Declarations,
    attributes: Attributes,
    state: Collection[str],
    calls: Iterable[Call],
    weights: Mapping[str, Tensor] | None = None,
) -> Iterator[Any]:
    """The result of each call, which the next may change. `weights` stand in for the model's."""
    entries = {entry.name: entry for entry in declarations.entry_points}
    initial = {
        name: tensor
        for name, tensor in attributes.tensors.items()
        if name in state or not isinstance(tensor, nn.Parameter)
    }
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=()):
        try:
            attributes.assign({**_copies(initial), **(weights or {})})
            for number, (name, *arguments) in enumerate(calls):
                entry, result = entries.get(name), None
                if isinstance(entry, MethodDeclaration):
                    result = _called(entry, declarations.model, number, *arguments)
                elif isinstance(entry, ResetDeclaration) and entry.only is not None:
                    chosen = {n: initial[n] for p in entry.only for n in select(p, initial)}
                    attributes.assign(_copies(chosen))
                elif entry is None or isinstance(entry, ResetDeclaration):
                    attributes.restore()
                    attributes.assign({**_copies(initial), **(weights or {})})
                yield result
        finally:
            attributes.restore()


def _called(method: MethodDeclaration, model: nn.Module, number: int, *arguments: Any) -> Any:
    args, kwargs = pytree.tree_map_only(Tensor, Tensor.clone, arguments)
    try:
        with zeros_in_padded_rows(model):
            return method.function(*[model] * method.takes_model, *args, **kwargs)
    except Exception as error:
        if "does not require grad" in str(error):
            raise Error(
                f"Call {number} is to {method.name}, which takes gradients. Calibration has none.",
                "Call a method that only runs the layers, such as one that predicts.",
            ) from error
        raise Error(
            f"Call {number}, to {method.name}, fails in eager with {type(error).__name__}: {error}",
            "Pass calls that the methods accept in that order, with a reset where one is needed.",
        ) from error


def _copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies that are the same object, or share memory, just where the originals do."""
    twins = copy.deepcopy({id(tensor): tensor.detach() for tensor in tensors.values()})
    for tensor in {id(t): t for t in tensors.values() if isinstance(t, nn.Parameter)}.values():
        twins[id(tensor)] = nn.Parameter(twins[id(tensor)], False)
    return {name: twins[id(tensor)] for name, tensor in tensors.items()}
