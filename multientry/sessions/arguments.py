"""Checking a call against a method's signature, and flattening it for the runtime.

Each part of a signature becomes a closure once, so that a call pays only for its comparisons.
"""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from multientry.sessions.binding import pytree_children
from multientry.sessions.notation import size_text, spec_text, value_text
from multientry.sessions.parameters import binder
from multientry.sessions.tensors import CPU, Unfit, as_tensor, dense, is_writable, share_memory
from multientry.state.errors import Error
from multientry.state.signature import (
    NUMBER_DTYPES,
    GroupSpec,
    LiteralSpec,
    NumberSpec,
    Signature,
    Spec,
    TensorSpec,
    dtype_named,
)
from multientry.terminal import printable

# Takes a value, and adds to two lists: the runtime's inputs, and what the caller gave for each.
_Check = Callable[[Any, list[Tensor], list[Any]], None]
Flatten = Callable[[Sequence[Any], dict[str, Any]], tuple[list[Tensor], list[Any]]]


def flattener(name: str, signature: Signature) -> Flatten:
    """A function from `args` and `kwargs` to the runtime's inputs, and what each came from."""
    parameters = signature.parameters
    checks = [_check(p.spec, f"Argument {p.name}", name) for p in parameters]
    bind = binder(name, signature)
    by_position = all(p.passing in ("positional", "either") for p in parameters)
    count = len(parameters) if by_position else -1
    inputs = signature.inputs()
    joint_checks = [*_size_checks(name, inputs), *_memory_checks(name, inputs)]

    def flatten(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Tensor], list[Any]]:
        if kwargs or len(args) != count:
            args = bind(args, kwargs)
        tensors: list[Tensor] = []
        given: list[Any] = []
        for index, check in enumerate(checks):
            check(args[index], tensors, given)
        for joint_check in joint_checks:
            joint_check(given)
        return tensors, given

    return flatten


def _check(spec: Spec, path: str, method: str) -> _Check:
    def refusal(came: str, remedy: str = "") -> Error:
        remedy = remedy or f"Pass {spec_text(spec)}."
        return Error(f"{printable(path)} of {method} is {came}.", remedy)

    if isinstance(spec, TensorSpec):
        return _tensor_check(spec, refusal)
    if isinstance(spec, NumberSpec):
        return _number_check(spec, refusal)
    if isinstance(spec, LiteralSpec):
        return _literal_check(spec, refusal)
    steps = spec.steps()
    items = [_check(i, path + step, method) for i, step in zip(spec.items, steps, strict=True)]
    return _group_check(spec, items, refusal)


def _tensor_check(spec: TensorSpec, refusal: Callable[..., Error]) -> _Check:
    dtype, rank, strided = dtype_named(spec.dtype), len(spec.shape), torch.strided
    smallest = tuple(size.minimum for size in spec.shape)
    allowed = [range(size.minimum, size.maximum + 1) for size in spec.shape]

    def fits(shape: tuple[int, ...]) -> bool:
        return len(shape) == rank and all(map(range.__contains__, allowed, shape))

    def check(value: Any, tensors: list[Tensor], given: list[Any]) -> None:
        tensor = value
        if not (
            type(value) is Tensor
            and value.is_cpu
            and value.layout is strided
            and not (value.requires_grad or value.is_nested)
        ):
            try:
                tensor = as_tensor(value)
            except Unfit as unfit:
                raise refusal(str(unfit) or value_text(value)) from None
        if tensor.dtype is not dtype or not (tensor.shape == smallest or fits(tensor.shape)):
            raise refusal(value_text(tensor))
        tensors.append(dense(tensor))
        given.append(value)

    return check


def _number_check(spec: NumberSpec, refusal: Callable[..., Error]) -> _Check:
    dtype, fixed = NUMBER_DTYPES[spec.type], spec.fixed
    exact: type = {"bool": bool, "int": int, "float": float}[spec.type]
    alike = {"bool": np.bool_, "int": numbers.Integral, "float": numbers.Real}[spec.type]

    def check(value: Any, tensors: list[Tensor], given: list[Any]) -> None:
        # A bool is no stand-in for an int: x[True] is not x[1].
        if type(value) is not exact and (isinstance(value, bool) or not isinstance(value, alike)):
            raise refusal(value_text(value))
        try:
            number = exact(value)
            if exact is int and not -(2**63) <= number < 2**63:
                raise OverflowError
        except OverflowError:
            raise refusal(value_text(value), "Pass a number that fits in 64 bits.") from None
        if fixed is not None and number != fixed and (number == number or fixed == fixed):
            raise refusal(value_text(number), _fixed_remedy(fixed))
        tensors.append(torch.scalar_tensor(number, dtype=dtype, device=CPU))
        given.append(value)

    return check


def _literal_check(spec: LiteralSpec, refusal: Callable[..., Error]) -> _Check:
    def check(value: Any, tensors: list[Tensor], given: list[Any]) -> None:
        if not (value is spec.value or (isinstance(value, str) and value == spec.value)):
            raise refusal(value_text(value), _fixed_remedy(spec.value))

    return check


def _fixed_remedy(value: object) -> str:
    remedy = f"It was fixed at {value!r} at export. Pass that, or export a method for each value."
    bound = " An int stays free if the method bounds it on both sides with torch._check."
    return remedy + (bound if type(value) is int else "")


def _group_check(spec: GroupSpec, items: list[_Check], refusal: Callable[..., Error]) -> _Check:
    keyed = list(zip(spec.keys if spec.type == "dict" else range(len(items)), items, strict=True))
    keys = set(spec.keys)

    def fits(value: Any) -> bool:
        if spec.type == "dict":
            return isinstance(value, Mapping) and value.keys() == keys
        if spec.type == "namedtuple" and getattr(value, "_fields", spec.keys) != spec.keys:
            return False
        return isinstance(value, tuple | list) and len(value) == len(items)

    def check(value: Any, tensors: list[Tensor], given: list[Any]) -> None:
        parts: Any = value if isinstance(value, tuple | list | Mapping) else _parts(value, spec)
        if not fits(parts):
            raise refusal(value_text(value))
        for key, item in keyed:
            item(parts[key], tensors, given)

    return check


def _parts(value: Any, spec: GroupSpec) -> Any:
    """The fields of a dataclass, or the children of another pytree, as export saw them."""
    if not dataclasses.is_dataclass(value):
        return pytree_children(value)
    names = tuple(field.name for field in dataclasses.fields(value))
    return [getattr(value, name) for name in names] if names == spec.keys else None


_Inputs = list[tuple[str, TensorSpec | NumberSpec]]
_JointCheck = Callable[[list[Any]], None]


def _size_checks(name: str, inputs: _Inputs) -> list[_JointCheck]:
    """A check for each dynamic dimension that ties sizes together, or allows only some."""
    uses: dict[str, list[Any]] = {}
    for index, (path, spec) in enumerate(inputs):
        for axis, size in enumerate(spec.shape if isinstance(spec, TensorSpec) else ()):
            if size.dimension is not None:
                uses.setdefault(size.dimension, []).append((index, axis, size, printable(path)))

    def check_of(places: list[Any]) -> _JointCheck:
        def check(given: list[Any]) -> None:
            first = None
            for index, axis, size, path in places:
                actual = given[index].shape[axis]
                value, rest = divmod(actual - size.shift, size.scale)
                if not rest and first is None:
                    first = (value, actual, axis, path)
                elif rest or (first and value != first[0]):
                    came = f"Argument {path} of {name} has size {actual} in dimension {axis}."
                    if first is None:
                        raise Error(came, f"Pass a size of the form {size_text(size)}.")
                    raise Error(
                        came,
                        f"Pass size {size.scale * first[0] + size.shift}, to agree with "
                        f"size {first[1]} in dimension {first[2]} of {first[3]}.",
                    )

        return check

    return [check_of(places) for places in uses.values() if places[1:] or places[0][2].scale > 1]


def _memory_checks(name: str, inputs: _Inputs) -> list[_JointCheck]:
    """A check for each mutated argument. The file takes it to have memory of its own."""
    paths = {i: printable(p) for i, (p, spec) in enumerate(inputs) if isinstance(spec, TensorSpec)}

    def check_of(index: int) -> _JointCheck:
        others = [other for other in paths if other != index]
        subject = f"{name} writes to its argument {paths[index]}"

        def check(given: list[Any]) -> None:
            if not is_writable(given[index]):
                raise Error(f"{subject}, which is read-only or repeats elements.", "Pass a copy.")
            for other in others:
                if share_memory(given[index], given[other]):
                    raise Error(
                        f"{subject}, which shares memory with {paths[other]}.",
                        "Pass a copy of one.",
                    )

        return check

    return [check_of(index) for index in mutated_inputs(inputs)]


def mutated_inputs(inputs: _Inputs) -> list[int]:
    return [
        i for i, (_, spec) in enumerate(inputs) if isinstance(spec, TensorSpec) and spec.mutated
    ]


def dynamic_inputs(inputs: _Inputs) -> list[int]:
    shapes = [spec.shape if isinstance(spec, TensorSpec) else () for _, spec in inputs]
    return [i for i, shape in enumerate(shapes) if any(s.minimum < s.maximum for s in shape)]
