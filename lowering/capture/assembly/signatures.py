"""What a method takes and returns, over all of its traces."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from attrs import evolve

from multientry.lowering.capture.forms.inputs import TraceInputs
from multientry.lowering.capture.model.dimensions import Dimension, Scaled
from multientry.lowering.capture.model.trees import describe, flatten, map_specs
from multientry.lowering.capture.tracing.trace import Trace
from multientry.lowering.ir.graph import Op
from multientry.lowering.ir.sizes import Ranges
from multientry.state.errors import Error, Refusal
from multientry.state.signature import (
    PASSING,
    Leaf,
    NumberSpec,
    Parameter,
    Size,
    TensorSpec,
)

_PASSING: dict[Any, Any] = {kind: name for name, kind in PASSING.items()}


def accepted_sizes(name: str, traces: Sequence[Trace]) -> dict[Dimension, tuple[int, int]]:
    """The values of each dimension that some trace accepts."""
    bounds = {}
    for dimension in traces[0].dimensions:
        each = [trace.ranges.bounds(trace.dimensions[dimension]) for trace in traces]
        low, high = min(b[0] for b in each), max(b[1] for b in each)
        if not low <= dimension.example <= high:
            raise Error(
                f"The example does not fit {name}: {dimension.name} is {dimension.example}, and "
                f"the code needs {low} to {high}.",
                "Pass an example that the method accepts.",
            )
        if low == high and dimension.low < dimension.high and not dimension.automatic:
            checks = [node.line for node in traces[0].nodes if node.op is Op.ASSERT]
            raise Refusal(
                f"works only if {dimension.name} is {low}, but that size is dynamic.",
                "Take it out of dynamic_shapes, or write the code for any size.",
                method=name,
                line=checks[0] if checks else "",
            )
        bounds[dimension] = (low, high)
    return bounds


def bounded(ranges: Ranges, spec: Leaf, result: Any) -> Leaf:
    if not isinstance(spec, TensorSpec):
        return spec
    bounds = map(ranges.bounds, result.shape)
    return evolve(spec, shape=tuple(Size(int(max(low, 0)), high) for low, high in bounds))


def parameters(
    given: TraceInputs,
    fixed_numbers: dict[int, Any],
    bounds: dict[Dimension, tuple[int, int]],
    mutated: set[int],
) -> Iterator[Parameter]:
    def size(fixed: Size, scaled: Scaled | None) -> Size:
        if scaled is None:
            return fixed
        low, high = (bound * scaled.scale + scaled.shift for bound in bounds[scaled.dimension])
        return (
            fixed
            if low == high
            else Size(low, high, scaled.dimension.name, scaled.scale, scaled.shift)
        )

    def refine(spec: Leaf, position: int) -> Leaf:
        if isinstance(spec, TensorSpec):
            dynamic = given.sizes[position]
            shape = tuple(size(fixed, dynamic.get(dim)) for dim, fixed in enumerate(spec.shape))
            return evolve(spec, shape=shape, mutated=position in mutated)
        if isinstance(spec, NumberSpec):
            return evolve(spec, fixed=fixed_numbers.get(position))
        return spec

    method = given.method
    positions = iter(range(len(given.sizes)))
    for name, example in method.arguments().items():
        parameter = method.signature().parameters[name]
        spec = map_specs(describe(example, name), positions, refine)
        yield Parameter(name, spec, _PASSING[parameter.kind], _default(parameter.default, example))


def _default(default: Any, example: Any) -> tuple[Any, ...] | None:
    """The leaves of a default that the method accepts as exported, and that JSON can hold."""

    def widened(spec: Leaf, like: Any) -> Leaf:
        is_widened = isinstance(spec, NumberSpec) and isinstance(like, float)
        return NumberSpec("float") if is_widened else spec

    try:
        likes = itertools.chain(flatten(example), itertools.repeat(None))
        spec = map_specs(describe(default, ""), likes, widened)
    except Error:
        return None
    own = list(flatten(default))
    if spec != describe(example, "") or any(torch.is_tensor(x) and x.is_complex() for x in own):
        return None
    return tuple(x.tolist() if isinstance(x, torch.Tensor) else x for x in own)
