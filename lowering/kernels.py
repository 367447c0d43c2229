"""Which operators stock ExecuTorch has kernels for, and how they are called."""

import functools
from typing import Any

from executorch.exir.operator.convert import to_out_variant
from executorch.runtime import Runtime
from torch._ops import OpOverload


def is_custom(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.namespace not in ("aten", "prims")


@functools.cache
def out_variant(op: OpOverload) -> OpOverload | None:
    """The overload that takes its results as arguments, which is the form that kernels have."""
    try:
        return to_out_variant(op)[0]  # type: ignore[no-any-return]
    except (RuntimeError, AssertionError):
        return None


@functools.cache
def has_kernel(op: OpOverload) -> bool:
    variant = out_variant(op)
    return variant is not None and variant.name() in _registered()


@functools.cache
def _registered() -> set[str]:
    return Runtime.get().operator_registry.operator_names  # type: ignore[no-any-return]


def positional(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Every argument of a call, in the order of the schema."""
    rest = op._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def by_name(op: OpOverload, args: tuple[Any, ...]) -> dict[str, Any]:
    names = (argument.name for argument in op._schema.arguments)
    return dict(zip(names, positional(op, args, {}), strict=True))
