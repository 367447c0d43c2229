"""What a method takes and returns."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from attrs import frozen

from multientry.state.errors import Error


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise Error(f"{name!r} is not a dtype.")
    return dtype


PASSING = {
    "positional": inspect.Parameter.POSITIONAL_ONLY,
    "either": inspect.Parameter.POSITIONAL_OR_KEYWORD,
    "args": inspect.Parameter.VAR_POSITIONAL,
    "keyword": inspect.Parameter.KEYWORD_ONLY,
    "kwargs": inspect.Parameter.VAR_KEYWORD,
}
# A Python number goes into the runtime as a tensor with no dimensions, because the runtime
# refuses a plain number that differs from the example's. Android cannot make a bool tensor.
NUMBER_DTYPES = {"bool": torch.int64, "int": torch.int64, "float": torch.float64}


@frozen
class Size:
    """One size of a tensor. It is fixed if its minimum is its maximum.

    An argument's dynamic size is `scale * d + shift`, for one integer `d` that all sizes of that
    `dimension` share. A result's sizes have bounds alone.
    """

    minimum: int
    maximum: int
    dimension: str | None = None
    scale: int = 1
    shift: int = 0


@frozen
class TensorSpec:
    """A tensor. The method writes to a `mutated` argument."""

    dtype: str
    shape: tuple[Size, ...]
    mutated: bool = False
    kind: Literal["tensor"] = "tensor"


@frozen
class NumberSpec:
    """A Python number. An argument that is `fixed` takes that value alone."""

    type: Literal["bool", "int", "float"]
    fixed: bool | int | float | None = None
    kind: Literal["number"] = "number"


@frozen
class LiteralSpec:
    """A string or None, fixed at export. Only a string among the results reaches the runtime."""

    value: str | None
    kind: Literal["literal"] = "literal"


@frozen
class GroupSpec:
    """A container. `keys` are a dict's keys or a named tuple's fields, in the items' order.

    A result that is None on some paths is "optional": a bool that says it is present, and a value.
    One that differs in another way is a "choice": an int that says which option holds, and then all
    the options. The leaves of what is absent travel too, and mean nothing.

    A list of "numbers" or of "tensors" whose length varies is one tensor, with a row for each item.
    A list of tuples is "zipped" from such lists, and a "mapping" has those of its keys and values.
    """

    type: Literal[
        "tuple",
        "list",
        "dict",
        "namedtuple",
        "optional",
        "choice",
        "numbers",
        "tensors",
        "zipped",
        "mapping",
    ]
    items: "tuple[TensorSpec | NumberSpec | LiteralSpec | GroupSpec, ...]"
    keys: tuple[str | int, ...] = ()
    kind: Literal["group"] = "group"

    def steps(self) -> list[str]:
        """How Python reaches each item."""
        keys = self.keys or range(len(self.items))
        by_index = self.type not in ("namedtuple", "optional", "choice")
        return [f"[{key!r}]" if by_index else f".{key}" for key in keys]


Leaf = TensorSpec | NumberSpec | LiteralSpec
Spec = TensorSpec | NumberSpec | LiteralSpec | GroupSpec


def optional(value: Spec) -> GroupSpec:
    return GroupSpec("optional", (NumberSpec("bool"), value), ("is_present", "value"))


def choice(options: Sequence[Spec]) -> GroupSpec:
    keys = (f"option_{number}" for number in range(len(options)))
    return GroupSpec("choice", (NumberSpec("int"), *options), ("which", *keys))


@frozen
class Parameter:
    """One parameter of the Python method.

    The spec of `*args` is a tuple, and that of `**kwargs` a dict. `default` holds the leaves of
    the default value, tensors as nested lists. It is None if the parameter has no default, or
    one that does not fit the spec.
    """

    name: str
    spec: Spec
    passing: Literal["positional", "either", "args", "keyword", "kwargs"] = "either"
    default: tuple[Any, ...] | None = None


@frozen
class Signature:
    parameters: tuple[Parameter, ...]
    result: Spec

    def inputs(self) -> list[tuple[str, TensorSpec | NumberSpec]]:
        """The arguments that the runtime takes, in its order, each with the user's name for it."""
        return [
            (path, leaf)
            for parameter in self.parameters
            for path, leaf in leaves(parameter.spec, parameter.name)
            if not isinstance(leaf, LiteralSpec)
        ]

    def outputs(self) -> list[tuple[str, Leaf]]:
        """The results that the runtime returns, in its order."""
        return [(p, leaf) for p, leaf in leaves(self.result, "result") if leaf != LiteralSpec(None)]


def leaves(spec: Spec, path: str) -> Iterator[tuple[str, Leaf]]:
    """The leaves, depth first, each with the Python expression that reaches it from `path`."""
    if not isinstance(spec, GroupSpec):
        yield path, spec
        return
    for step, item in zip(spec.steps(), spec.items, strict=True):
        yield from leaves(item, path + step)
