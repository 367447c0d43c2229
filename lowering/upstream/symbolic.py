"""PyTorch's symbolic sizes."""

from typing import Any

import sympy
import torch

# `ShapeEnv.create_symbol` needs a source to name its symbol after.
from torch._dynamo.source import ConstantSource

# `dynamic_shapes` holds these for `2 * dim` and for `Dim.AUTO`.
from torch.export.dynamic_shapes import ShapesCollection
from torch.export.dynamic_shapes import _DerivedDim as DerivedDim
from torch.export.dynamic_shapes import _DimHint as DimHint
from torch.export.dynamic_shapes import _DimHintType as DimHintType
from torch.fx.experimental.sym_node import SymNode

# The sizes of fake tensors are written in these sympy functions, which have Python's semantics.
from torch.utils._sympy import functions
from torch.utils._sympy.functions import FloorDiv, Max, Min

# Interval arithmetic that knows those functions.
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

__all__ = [
    "ConstantSource",
    "DerivedDim",
    "DimHint",
    "DimHintType",
    "FloorDiv",
    "Max",
    "Min",
    "ValueRanges",
    "bound_sympy",
    "functions",
]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def original_expression(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """`node.expr` replaces a symbol by what a check has shown it to equal, and this does not."""
    return number.node._expr


def dims_in(collection: ShapesCollection, tensor: Any) -> Any:
    """The public way to read a collection needs a module with a matching `forward`."""
    return collection._shapes.get(id(tensor))


def evaluate_statically(shape_env: Any, expression: Any) -> Any:
    """The value that the ranges and the checks so far prove, or None. It adds no guard."""
    if expression.has(sympy.oo, -sympy.oo, sympy.nan):  # Its intervals fail on these.
        return None
    return shape_env._maybe_evaluate_static(expression)


def symbolic_number(shape_env: Any, expression: Any, kind: type) -> Any:
    """A `SymFloat` or a `SymBool`."""
    node = SymNode(expression, shape_env, kind, None)
    return torch.SymBool(node) if kind is bool else torch.SymFloat(node)
