"""Broadcasting where a size proves to be 1 only at run time, as that of a clamped slice may."""

from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.experimental.symbolic_shapes import statically_known_true as certain

from multientry.lowering.capture.rules import rule
from multientry.lowering.capture.rules.views import broadcast_to, require
from multientry.lowering.capture.tensors.recorder import Recorder
from multientry.lowering.ir.sizes import equal, plain
from multientry.lowering.upstream.operators import OpOverload, schema_of

aten = torch.ops.aten
_MISFIT = "the sizes of two operands differ, and this dynamic size does not broadcast when it is 1"


def aligned(recorder: Recorder, op: OpOverload, args: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
    """The arguments of an elementwise operator, with each size either the common one or a fixed 1.

    Left to itself, PyTorch takes a symbolic size never to be 1.
    """
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    target = (args[0] if out is None else out) if schema_of(op).is_mutable else None
    if len(tensors) < 2 or all(isinstance(size, int) for x in tensors for size in x.shape):
        return args

    def common(dim: int) -> Any:
        if isinstance(target, Tensor) and target.dim() >= -dim:
            return target.shape[dim]
        sizes = [x.shape[dim] for x in tensors if x.dim() >= -dim and plain(x.shape[dim]) != 1]
        return min(sizes, key=lambda size: _doubt(recorder, size))

    def align(x: Tensor) -> Tensor:
        shape = list(x.shape)
        for dim in range(-x.dim(), 0):
            own = shape[dim]
            if plain(own) == 1 or equal(plain(own), plain(size := common(dim))):
                continue
            if _may_spread(recorder, own, size):
                shape[dim] = size
            elif not isinstance(plain(own), int) or not isinstance(plain(size), int):
                require(recorder, own == size, _MISFIT)
        is_same = all(plain(a) == plain(b) for a, b in zip(shape, x.shape, strict=True))
        return x if is_same else broadcast_to(recorder, x, shape)

    return tuple(align(arg) if isinstance(arg, Tensor) else arg for arg in args)


@rule(aten.expand.default)
def expand(recorder: Recorder, x: Tensor, shape: list[Any], _implicit: bool) -> Any:
    """PyTorch would take a dynamic size to equal the new one, and never to be 1."""
    own = [1] * (len(shape) - x.dim()) + list(x.shape)
    pairs = [(a, a if plain(b) == -1 else b) for a, b in zip(own, shape, strict=False)]
    if len(shape) < x.dim() or not any(_may_spread(recorder, *pair) for pair in pairs):
        return NotImplemented
    return broadcast_to(recorder, x, [size for _, size in pairs])


def _doubt(recorder: Recorder, size: Any) -> tuple[bool, ...]:
    """Least for the size that is the likeliest to be the result's."""
    expr = plain(size)
    if isinstance(expr, int):
        return ()
    low, high = recorder.writer.ranges.bounds(expr)
    is_derived = not isinstance(expr, sympy.Symbol)
    return (high <= 1, low <= 1, has_free_unbacked_symbols(size), is_derived)


def _may_spread(recorder: Recorder, own: Any, size: Any) -> bool:
    """A `Dim` that meets another is taken to equal it, which spares every call a copy."""
    expr = plain(own)
    if isinstance(expr, int) or (_is_declared(own) and _is_declared(size)):
        return False
    fact = plain(sympy.Ne(expr, 1) | sympy.Eq(expr, plain(size)))
    if isinstance(fact, bool):
        return not fact
    return not (certain(own != 1) or recorder.symbols.holds_throughout(fact))


def _is_declared(size: Any) -> bool:
    return isinstance(plain(size), int | sympy.Symbol) and not has_free_unbacked_symbols(size)
