"""Reading `dynamic_shapes`, which is written as for torch.export."""

import inspect
import math
from typing import Any

import sympy
import torch
from attrs import frozen
from torch.export import Dim, ShapesCollection

from multientry.lowering.capture.model.declarations import MethodDeclaration
from multientry.lowering.capture.model.trees import children_of, flatten, map_leaves
from multientry.lowering.upstream.symbolic import DerivedDim, DimHint, DimHintType, dims_in
from multientry.state import limits
from multientry.state.errors import Error


@frozen
class Dimension:
    """A dynamic size. One that is `automatic` may turn out to be fixed."""

    name: str
    low: int
    high: float
    example: int
    automatic: bool = False


@frozen
class Scaled:
    """The size `scale * dimension + shift`."""

    dimension: Dimension
    scale: int = 1
    shift: int = 0


def dynamic_sizes(method: MethodDeclaration) -> list[dict[int, Scaled]]:
    """For each leaf of the arguments, its dynamic sizes by dimension."""
    arguments, shapes = method.arguments(), method.dynamic_shapes
    if isinstance(shapes, ShapesCollection):
        shapes = map_leaves(lambda leaf: dims_in(shapes, leaf), arguments)
    reader = _Reader(method.name)
    by_name = _by_parameter(method, arguments, shapes)
    return [
        sizes
        for name, value in arguments.items()
        for sizes in reader.read(value, by_name.get(name), name)
    ]


def _by_parameter(method: MethodDeclaration, arguments: dict[str, Any], shapes: Any) -> Any:
    if isinstance(shapes, tuple | list) and len(shapes) > 0:
        rest, by_name = list(shapes), {}
        for name, parameter in method.signature().parameters.items():
            if parameter.kind is inspect.Parameter.VAR_POSITIONAL and rest:
                count = len(arguments[name])
                nested = len(rest) == 1 and count > 1
                by_name[name], rest = (rest[0], []) if nested else (rest[:count], rest[count:])
            elif rest:
                by_name[name] = rest.pop(0)
        if not rest and len(shapes) >= min(len(method.example), len(arguments)):
            return by_name
    elif not shapes or (isinstance(shapes, dict) and shapes.keys() <= arguments.keys()):
        return shapes or {}
    raise Error(
        f"The dynamic_shapes of {method.name} do not fit its arguments ({', '.join(arguments)}).",
        "Pass a tuple with an entry for each, or a dict by name.",
    )


class _Reader:
    def __init__(self, method: str) -> None:
        self.method = method
        self.dimensions: dict[str, Dimension] = {}

    def read(self, value: Any, shapes: Any, path: str) -> list[dict[int, Scaled]]:
        children = children_of(value)
        if shapes is None or (children is None and not isinstance(value, torch.Tensor)):
            return [{} for _ in flatten(value)]
        keys = range(-value.dim(), value.dim()) if children is None else children
        entries = children_of(shapes) or {}
        if isinstance(shapes, tuple | list) and children and not isinstance(value, dict):
            entries = dict(zip([*children, None], shapes, strict=False))
        if children_of(shapes) is None or not all(key in keys for key in entries):
            raise self.misfit(path, f"{shapes!r} does not have its structure")
        if children is not None:
            parts = [self.read(x, entries.get(k), f"{path}[{k!r}]") for k, x in children.items()]
            return [sizes for part in parts for sizes in part]
        sizes = {d % value.dim(): self.size(value.shape[d], e, path, d) for d, e in entries.items()}
        return [{dim: size for dim, size in sizes.items() if size is not None}]

    def size(self, example: int, entry: Any, path: str, dim: int) -> Scaled | None:
        if isinstance(entry, DimHint) and entry.type is not DimHintType.STATIC:
            bounds = (entry.min or 0, math.inf if entry.max is None else entry.max)
            automatic = entry.type is DimHintType.AUTO
            return self.scaled(Dimension(f"{path}.shape[{dim}]", *bounds, example, automatic), path)
        if entry is None or isinstance(entry, DimHint) or entry == example:
            return None
        if not isinstance(entry, Dim):
            raise self.misfit(path, f"its size {example} is not {entry!r}")
        root, scale, shift = entry, 1, 0
        if isinstance(entry, DerivedDim):
            root, shift = entry.root, int(entry.fn(sympy.Integer(0)))
            scale = int(entry.fn(sympy.Integer(1))) - shift
        if (example - shift) % scale:
            raise self.misfit(path, f"its size {example} is not of the form {entry.__name__}")
        high = root.max if isinstance(root.max, int) and root.max < 2**62 else math.inf
        low = max(root.min, -(shift // scale))
        dimension = Dimension(root.__name__, low, high, (example - shift) // scale)
        return self.scaled(dimension, path, scale, shift)

    def scaled(self, dimension: Dimension, path: str, scale: int = 1, shift: int = 0) -> Scaled:
        name, low, high, example = dimension.name, dimension.low, dimension.high, dimension.example
        if math.inf > high * scale + shift > limits.TENSOR_ELEMENTS:
            raise Error(
                f"{name} lets a size of {path} reach {high * scale + shift:,}, and the limit is "
                f"{limits.TENSOR_ELEMENTS:,}.",
                "Give it the largest max that calls need, since scratch is planned for that.",
                method=self.method,
            )
        if not low <= example <= high:
            raise self.misfit(path, f"{name} is {example} there, outside {low} to {high}")
        if self.dimensions.setdefault(name, dimension) != dimension:
            earlier = self.dimensions[name].example
            raise self.misfit(
                path, f"{name} is {example} there, but was {earlier} or had other bounds"
            )
        return Scaled(dimension, scale, shift)

    def misfit(self, path: str, reason: str) -> Error:
        return Error(
            f"The example of {self.method} does not fit dynamic_shapes at {path}: {reason}.",
            "Change one of the two.",
        )
