"""Which operators stock ExecuTorch has kernels for, and how they are called."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from executorch.runtime import Runtime

from multientry.lowering.upstream.operators import OpOverload, name_of, schema_of

_PYTORCHS_OWN = ("aten", "prims", "quantized", "torch_nn")
_FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory")
ORDINARY_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
# These only move elements, whatever their dtype.
_MOVERS = ("alias_copy", "as_strided_copy", "empty", "index_select", "index_put_", "zeros")
_FOR_COMPLEX = ("_fft_c2r", "_fft_r2c", "_to_copy", "add", "cat", "div", "view_as_real_copy")


def is_custom(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.namespace not in _PYTORCHS_OWN


@functools.cache
def out_variant(op: OpOverload) -> OpOverload | None:
    """The overload that takes its results as arguments, which is the form that kernels have."""
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    variants = (o for o in overloads if any(argument.is_out for argument in schema_of(o).arguments))
    return next((variant for variant in variants if inputs(variant) == inputs(op)), None)


def inputs(op: OpOverload) -> list[str]:
    """What an operator has in common with its in-place and `out=` forms."""
    ignored = () if is_custom(op) else _FACTORY_OPTIONS
    return [str(a.type) for a in schema_of(op).arguments if not a.is_out and a.name not in ignored]


def takes(op: OpOverload, dtype: torch.dtype, result: torch.dtype) -> bool:
    """Whether a kernel that makes a `result` can be handed a tensor of this dtype."""
    if name_of(op) == "_to_copy" and dtype != result and (dtype.is_complex or result.is_complex):
        return dtype == result.to_real() and not dtype.is_complex
    if dtype in ORDINARY_DTYPES or is_custom(op) or name_of(op) in _MOVERS:
        return True
    return dtype in (torch.complex64, torch.complex128) and name_of(op) in _FOR_COMPLEX


@functools.cache
def has_kernel(op: OpOverload) -> bool:
    variant = out_variant(op)
    return variant is not None and variant.name() in _registered()


@functools.cache
def _registered() -> set[str]:
    return Runtime.get().operator_registry.operator_names


def positional(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Every argument of a call, in the order of the schema."""
    rest = schema_of(op).arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def call_with(op: OpOverload, args: Sequence[Any], call: Callable[..., Any] | None = None) -> Any:
    """Calls an operator, or `call` in its place, with the arguments that `positional` gives."""
    given = list(zip(schema_of(op).arguments, args, strict=True))
    keywords = {argument.name: arg for argument, arg in given if argument.kwarg_only}
    return (call or op)(*args[: len(args) - len(keywords)], **keywords)


def by_name(op: OpOverload, args: tuple[Any, ...]) -> dict[str, Any]:
    names = (argument.name for argument in schema_of(op).arguments)
    return dict(zip(names, positional(op, args, {}), strict=True))
