"""`multientry profile`, which makes up a method's arguments from its signature."""

from collections import namedtuple
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from multientry.profiling import Profile, profile
from multientry.sessions.session import Session, load
from multientry.state.errors import Error, Refusal
from multientry.state.manifest import Method
from multientry.state.signature import LiteralSpec, NumberSpec, Spec, TensorSpec, dtype_named

_IN_PYTHON = "Give it arguments and state in Python, with multientry.profile(session, name, ...)."


def profiles(path: Path, name: str | None) -> Iterator[Profile | Error]:
    """Of one method, or of each that the user wrote. A method that cannot run gives its error."""
    session = load(path)
    methods = session._runner.manifest.public_methods()
    if name is not None and name not in methods:
        raise session._unknown(name)
    chosen = [methods[name]] if name else [m for m in methods.values() if m.role == "method"]
    if not chosen:
        raise Error(f"{path} has no method that computes anything.", "Name one to profile it.")
    for method in chosen:
        yield _with_invented_arguments(session, method)


def _with_invented_arguments(session: Session, method: Method) -> Profile | Error:
    """The largest sizes come first, and so do ints of 0."""
    for is_large, whole in ((True, 0), (True, 1), (False, 0), (False, 1)):
        generator = torch.Generator().manual_seed(0)
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for parameter in method.signature.parameters:
            value = _invented(parameter.spec, is_large, whole, generator)
            if parameter.passing in ("keyword", "kwargs"):
                kwargs |= value if parameter.passing == "kwargs" else {parameter.name: value}
            else:
                args += value if parameter.passing == "args" else [value]
        try:
            return profile(session, method.name, *args, **kwargs)
        except Refusal as error:
            refusal = error
    cause = f"takes none of the arguments that were made up for it. It {refusal.cause}"
    return Refusal(cause, _IN_PYTHON, method=method.name, line=refusal.line)


def _invented(spec: Spec, is_large: bool, whole: int, generator: torch.Generator) -> Any:
    if isinstance(spec, LiteralSpec):
        return spec.value
    if isinstance(spec, NumberSpec):
        usual = {"bool": not whole, "int": whole, "float": 0.5}[spec.type]
        return usual if spec.fixed is None else spec.fixed
    if isinstance(spec, TensorSpec):
        dtype = dtype_named(spec.dtype)
        shape = [size.maximum if is_large else size.minimum for size in spec.shape]
        if dtype.is_floating_point or dtype.is_complex:
            # Positive numbers suit a logarithm, and numbers below 1 a probability.
            return (torch.rand(shape, generator=generator) * 0.9 + 0.05).to(dtype)
        return torch.full(shape, True if dtype == torch.bool else whole).to(dtype)
    items = [_invented(item, is_large, whole, generator) for item in spec.items]
    if spec.type == "dict":
        return dict(zip(spec.keys, items, strict=True))
    if spec.type == "namedtuple":
        return namedtuple("Arguments", map(str, spec.keys))(*items)
    return items if spec.type == "list" else tuple(items)
