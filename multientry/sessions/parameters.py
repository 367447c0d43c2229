"""Matching a call's positions and keywords to a method's parameters, as Python does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from multientry.sessions.notation import python_signature
from multientry.sessions.results import assembler
from multientry.sessions.tensors import CPU
from multientry.state.errors import Error
from multientry.state.signature import Parameter, Signature, TensorSpec, dtype_named, leaves

_REQUIRED = object()


def binder(
    method: str, signature: Signature
) -> Callable[[Sequence[Any], dict[str, Any]], list[Any]]:
    """A function from `args` and `kwargs` to one value for each parameter.

    `inspect.Signature.bind` does the same, but takes as long as a whole small call.
    """
    parameters = signature.parameters
    steps = [(p.name, p.passing, _default(p)) for p in parameters]
    positions = sum(p.passing in ("positional", "either") for p in parameters)
    takes_more = any(p.passing == "args" for p in parameters)

    def refusal(cause: str) -> Error:
        return Error(f"{cause}.", f"Call it as {method}{python_signature(signature)}.")

    def bind(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        if len(args) > positions and not takes_more:
            counted = "1 argument" if positions == 1 else f"{positions} arguments"
            raise refusal(f"{method} takes {counted} by position, not {len(args)}")
        values, unused = list(args[:positions]), dict(kwargs)
        for name, passing, _ in steps[: len(values)] if unused else ():
            if passing == "either" and name in unused:
                raise refusal(f"Argument {name} of {method} was passed twice")
        missing = None
        value: Any
        for name, passing, default in steps[len(values) :]:
            if passing == "args":
                value = tuple(args[positions:])
            elif passing == "kwargs":
                value, unused = unused, {}
            else:
                value = default if passing == "positional" else unused.pop(name, default)
            if value is _REQUIRED:
                missing = missing or name
            values.append(value)
        if unused:
            raise refusal(f"{method} takes no keyword {next(iter(unused))!r}")
        if missing:
            raise refusal(f"Argument {missing} of {method} is missing")
        return values

    return bind


def _default(parameter: Parameter) -> Any:
    if parameter.default is None:
        return _REQUIRED
    values = []
    for (_, spec), value in zip(leaves(parameter.spec, ""), parameter.default, strict=True):
        if isinstance(spec, TensorSpec):
            # Python would keep what a call wrote to a default, as state that no file holds.
            if spec.mutated:
                return _REQUIRED
            value = torch.tensor(value, dtype=dtype_named(spec.dtype), device=CPU)
            # Nested lists end at the first size of zero.
            value = value.reshape((*value.shape, *(s.minimum for s in spec.shape[value.dim() :])))
        values.append(value)
    return assembler(parameter.spec, lambda leaf: True)(values)
