"""Checks that a manifest makes sense and is within the limits. Each raises `ValueError`."""

import inspect
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from multientry.state import limits
from multientry.state.forms import FORM
from multientry.state.layout import Block, Buffer
from multientry.state.manifest import FAILED_CHECK, RESET_STATE, Manifest, Method
from multientry.state.signature import (
    PASSING,
    GroupSpec,
    NumberSpec,
    Spec,
    TensorSpec,
    choice,
    leaves,
    optional,
)

_DTYPES = {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_GENERATED_METHODS = 2


def check_counts(fields: dict[str, Any]) -> None:
    """The limits that can be told from the bare JSON, before time goes into reading it."""
    _within(len(fields["methods"]) - _GENERATED_METHODS, limits.METHODS, "methods")
    _within(len(fields["buffers"]), limits.BUFFERS, "buffers")
    _within(len(fields["blocks"]) - 1, limits.BUFFERS, "blocks of state")


def check_manifest(manifest: Manifest, methods_in_file: set[str]) -> None:
    _require(manifest.version >= 1, f"there is no format version {manifest.version}")
    for block in manifest.blocks:
        _check_tensor(block.dtype, block.shape)
        _require(block.offset >= 0, f"{block.name!r} has a negative offset")
    _within(sum(b.nbytes for b in manifest.blocks[:-1]), limits.STATE_BYTES, "bytes of state")
    for buffer in manifest.buffers:
        _check_buffer(buffer, manifest.blocks)
    buffers = _distinct(buffer.name for buffer in manifest.buffers)
    _check_python_state(manifest, buffers)
    methods = _distinct(method.name for method in manifest.methods)
    _require(RESET_STATE in methods, f"it lacks {RESET_STATE}")
    for method in manifest.methods:
        _require(method.name in methods_in_file, f"the file has no method {method.name!r}")
        _require(not method.checks or FAILED_CHECK in methods_in_file, f"it lacks {FAILED_CHECK}")
        _check_method(method, buffers, len(manifest.blocks))


def _check_tensor(dtype: str, shape: Sequence[int]) -> None:
    _require(dtype in _DTYPES, f"{dtype!r} is not a dtype")
    _within(len(shape), limits.TENSOR_RANK, "dimensions in a tensor")
    _require(all(0 <= size < 2**31 for size in shape), f"{list(shape)} is not a shape")
    _within(math.prod(shape), limits.TENSOR_ELEMENTS, "elements in a tensor")


def _check_buffer(buffer: Buffer, blocks: tuple[Block, ...]) -> None:
    outside = f"{buffer.name!r} does not lie in a block of state"
    _require(0 <= buffer.block < len(blocks), outside)
    block = blocks[buffer.block]
    _check_tensor(block.dtype, buffer.shape)
    _require(len(buffer.strides) == len(buffer.shape), outside)
    _require(all(0 <= step < 2**31 for step in (buffer.start, *buffer.strides)), outside)
    reach = sum((n - 1) * step for n, step in zip(buffer.shape, buffer.strides, strict=True))
    _require(0 in buffer.shape or buffer.start + reach < math.prod(block.shape), outside)


def _check_python_state(manifest: Manifest, buffers: set[str]) -> None:
    items = [item for form in manifest.python.forms for item in form.items]
    named = {item.buffer for item in items if item.kind != "literal"}
    named |= {name for item in items for name in item.buffers()}
    _require(buffers >= named.union(manifest.python.buffers), "its Python state lacks a buffer")
    for buffer in manifest.buffers:
        is_number = not buffer.shape and manifest.blocks[buffer.block].dtype == "int64"
        _require(is_number or buffer.name != FORM, f"{FORM} is not one number")


def _check_method(method: Method, buffers: set[str], blocks: int) -> None:
    _require(method.name.isprintable(), f"{method.name!r} cannot name a method")
    known = buffers.issuperset(method.reads + method.writes)
    known = known and all(0 <= block < blocks for block in method.blocks)
    _require(known, f"{method.name!r} touches state that is not there")
    parameters = method.signature.parameters
    _distinct(parameter.name for parameter in parameters)
    order = [PASSING[parameter.passing] for parameter in parameters]
    _require(order == sorted(order), f"the parameters of {method.name!r} are out of order")
    _check_spec(method.signature.result, 0)
    for parameter in parameters:
        inspect.Parameter(parameter.name, inspect.Parameter.POSITIONAL_ONLY)
        _check_spec(parameter.spec, 0)
        count = len(list(leaves(parameter.spec, "")))
        fits = parameter.default is None or len(parameter.default) == count
        _require(fits, f"the default of {parameter.name!r} does not fit it")


def _check_spec(spec: Spec, depth: int) -> None:
    _within(depth, limits.NESTING, "levels of nesting")
    if isinstance(spec, TensorSpec):
        _check_tensor(spec.dtype, [size.minimum for size in spec.shape])
        for size in spec.shape:
            _require(size.minimum <= size.maximum and size.scale > 0, "a range of sizes is empty")
    elif isinstance(spec, NumberSpec):
        _require(not isinstance(spec.fixed, int) or abs(spec.fixed) <= 2**63, "an int is too large")
    elif isinstance(spec, GroupSpec):
        keyed = spec.type in ("dict", "namedtuple", "optional", "choice")
        fits = len(_distinct(spec.keys)) == (len(spec.items) if keyed else 0)
        _require(fits, f"the keys of a {spec.type} do not fit its items")
        is_union = spec.type in ("optional", "choice")
        if is_union:
            _require(len(spec.items) > 1, f"a result that is {spec.type} has no value")
            usual = optional(spec.items[1]) if spec.type == "optional" else choice(spec.items[1:])
            _require(spec == usual, f"a result that is {spec.type} does not say what it holds")
        for item in spec.items:
            _check_spec(item, depth + (not is_union))


def _distinct(names: Iterable[Any]) -> set[Any]:
    seen = set()
    for name in names:
        _require(name not in seen, f"the name {name!r} is used twice")
        seen.add(name)
    return seen


def _within(count: int, limit: int, things: str) -> None:
    _require(count <= limit, f"it has {count:,} {things}, and the limit is {limit:,}")


def _require(condition: bool, cause: str) -> None:
    if not condition:
        raise ValueError(cause)
