"""How signatures and values are written in errors and in help."""

import inspect
import itertools
import reprlib
from typing import Any

import torch

from multientry.state.forms import Item
from multientry.state.manifest import Manifest
from multientry.state.signature import (
    PASSING,
    LiteralSpec,
    NumberSpec,
    Signature,
    Size,
    Spec,
    TensorSpec,
    dtype_name,
)
from multientry.terminal import printable


class _Verbatim(str):
    """Text that `inspect` shows without quotes."""

    __repr__ = str.__str__


def size_text(size: Size) -> str:
    if size.minimum == size.maximum:
        return str(size.minimum)
    bounds = f"{size.minimum}..{size.maximum}"
    if size.dimension is None:
        return bounds
    scale = f"{size.scale}*" if size.scale != 1 else ""
    shift = f"{size.shift:+}" if size.shift else ""
    return f"{scale}{printable(size.dimension)}{shift}={bounds}"


def spec_text(spec: Spec) -> str:
    """Such as `float32[1, n=1..64]`, `int` or `{'mask': bool[4]}`."""
    if isinstance(spec, TensorSpec):
        sizes = ", ".join(map(size_text, spec.shape))
        return f"{'mutated ' if spec.mutated else ''}{spec.dtype}[{sizes}]"
    if isinstance(spec, NumberSpec):
        return spec.type if spec.fixed is None else f"{spec.type} fixed at {spec.fixed!r}"
    if isinstance(spec, LiteralSpec):
        return repr(spec.value)
    items = [spec_text(item) for item in spec.items]
    if spec.type == "dict":
        return "{" + ", ".join(f"{k!r}: {v}" for k, v in zip(spec.keys, items, strict=True)) + "}"
    if spec.type == "optional":
        return f"{items[-1]} | None"
    if spec.type == "choice":
        return " | ".join(items[1:])
    if spec.type == "namedtuple":
        items = [f"{printable(str(k))}={v}" for k, v in zip(spec.keys, items, strict=True)]
    return f"[{', '.join(items)}]" if spec.type == "list" else f"({', '.join(items)})"


def value_text(value: Any) -> str:
    """What a caller passed, in the notation of `spec_text`."""
    if isinstance(value, torch.Tensor) and not value.is_nested:
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    if isinstance(value, dict):
        return f"a dict with keys {reprlib.repr(list(value))}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an int of {value.bit_length()} bits"
    if value is None or isinstance(value, int | float | str):
        return reprlib.repr(value)
    return f"a value of type {type(value).__name__}"


def item_text(item: Item, manifest: Manifest) -> str:
    """What a value of Python state is, such as `None`, `int` or `float32[1, 0..64]`."""
    if item.kind != "tensor":
        return repr(item.value) if item.kind == "literal" else item.kind
    buffer = next(buffer for buffer in manifest.buffers if buffer.name == item.buffer)
    pairs = itertools.zip_longest(
        item.shape, buffer.shape[len(buffer.shape) - len(item.shape) :], fillvalue=""
    )
    sizes = (str(size) if isinstance(size, int) else f"0..{most}" for size, most in pairs)
    return f"{manifest.blocks[buffer.block].dtype}[{', '.join(sizes)}]"


def items_with_forms(manifest: Manifest) -> list[tuple[Item, str]]:
    """Each distinct item of Python state, with the forms that have it, counted from 1."""
    # The text is part of the key because True, 1 and 1.0 are equal.
    found: dict[tuple[Item, str], list[int]] = {}
    for position, form in enumerate(manifest.python.forms, 1):
        for item in form.items:
            found.setdefault((item, repr(item.value)), []).append(position)
    count = len(manifest.python.forms)
    rows = [
        (item, "all" if len(numbers) == count else ", ".join(map(str, numbers)))
        for (item, _), numbers in found.items()
    ]
    return sorted(rows, key=lambda row: row[0].name)


def python_signature(signature: Signature) -> inspect.Signature:
    parameters: list[inspect.Parameter] = []
    # A default that does not fit the example is dropped, and Python allows none before such a gap.
    gap = False
    for parameter in reversed(signature.parameters):
        by_position = parameter.passing in ("positional", "either")
        gap = gap or (by_position and parameter.default is None)
        default: Any = inspect.Parameter.empty
        shown = not gap if by_position else parameter.passing == "keyword"
        if shown and parameter.default is not None:
            plain = isinstance(parameter.spec, NumberSpec | LiteralSpec)
            default = parameter.default[0] if plain else _Verbatim("...")
        annotation = _Verbatim(spec_text(parameter.spec))
        kind = PASSING[parameter.passing]
        parameters.append(
            inspect.Parameter(parameter.name, kind, default=default, annotation=annotation)
        )
    result = _Verbatim(spec_text(signature.result))
    return inspect.Signature(parameters[::-1], return_annotation=result)
