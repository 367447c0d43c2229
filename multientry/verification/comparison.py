"""Telling whether a file's value is eager's, and saying how it is not."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from attrs import evolve, field, frozen
from torch import Tensor

from multientry.lowering.capture.model.attributes import Attributes
from multientry.lowering.capture.model.declarations import Declarations
from multientry.lowering.capture.model.trees import children_of
from multientry.sessions.notation import value_text
from multientry.state.manifest import Manifest
from multientry.state.signature import TensorSpec, dtype_named


@frozen
class Tolerance:
    """Floats agree within `atol + rtol * scale`. Integers and bools must be equal.

    The scale is the size of eager's element, or the median size of the elements that differ at
    all, if that is larger: a sum that nearly cancels carries the rounding error of its terms.
    """

    rtol: float
    atol: float
    # Takes the largest size in place of the median.
    of_largest: bool = False
    # Also allows for what changes in eager when a float32 loses this many bits to noise.
    noise_bits: int = 0
    # In a tensor where eager has NaN or infinity, the file may have NaN in other places too.
    spreads_nan: bool = False
    # The buffers of integers that stand for floats, and are compared as such.
    rounded: frozenset[str] = frozenset()


_DEFAULT = Tolerance(1e-3, 1e-5, noise_bits=5)
_BY_DTYPE = {
    torch.float16: Tolerance(2e-2, 2e-3, noise_bits=13),
    torch.bfloat16: Tolerance(1e-1, 2e-2, noise_bits=13),
}
# Quantised kernels round activations to 8 bits, where the least error can tip one by a whole step.
# That step is a share of the largest activation.
_QUANTIZED = Tolerance(1e-1, 2e-2, of_largest=True, noise_bits=13)
OUR_BACKENDS = ("xnnpack", "portable")
# The `where` of a difference in whether a call is accepted.
THE_CALL = "the call"


def default_tolerance(
    declarations: Declarations, attributes: Attributes, manifest: Manifest
) -> Tolerance:
    """That of the coarsest arithmetic in a program, whose error reaches all that follows it."""
    signatures = [method.signature for method in manifest.methods]
    specs = [spec for s in signatures for _, spec in (*s.inputs(), *s.outputs())]
    dtypes = {dtype_named(spec.dtype) for spec in specs if isinstance(spec, TensorSpec)}
    dtypes |= {tensor.dtype for tensor in attributes.tensors.values()}
    if manifest.backend not in OUR_BACKENDS:  # Delegates for GPUs and NPUs compute in 16 bits.
        dtypes.add(torch.float16)
    first = _QUANTIZED if manifest.quantize or declarations.rounded else _DEFAULT
    candidates = [first, *(_BY_DTYPE.get(dtype, _DEFAULT) for dtype in dtypes)]
    return evolve(max(candidates, key=lambda each: each.rtol), rounded=declarations.rounded)


@frozen(eq=False)
class Excess:
    """Two flat tensors, and the `positions` at which they are further apart than is `allowed`.

    `amounts` says by how much.
    """

    actual: Tensor
    eager: Tensor
    positions: Tensor
    allowed: Tensor
    amounts: Tensor


@frozen(eq=False)
class Difference:
    """`where` is such as "buffer cache", "result[0]" or "argument x". `detail` is full sentences.

    `line` is the user's, if the difference itself shows one. `loses_nan` says that the file has a
    number where eager has NaN.
    """

    where: str
    detail: str
    line: str = ""
    loses_nan: bool = False
    excess: Excess | None = field(default=None, repr=False)

    def is_within(self, where: str) -> bool:
        return self.where == where or self.where.startswith(f"{where}[")


def named_leaves(where: str, tree: Any) -> Iterator[tuple[str, Any]]:
    """The leaves of a nested value, under the names that `differences` gives them."""
    if not isinstance(tree, dict | tuple | list):
        yield where, tree
        return
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from named_leaves(f"{where}[{key!r}]", item)


def differences(where: str, actual: Any, eager: Any, tolerance: Tolerance) -> Iterator[Difference]:
    if not isinstance(eager, dict) and (children := children_of(eager)) is not None:
        eager = tuple(children.values())
    if not isinstance(actual, dict) and (children := children_of(actual)) is not None:
        actual = tuple(children.values())
    if isinstance(eager, dict) and isinstance(actual, dict) and eager.keys() == actual.keys():
        for key in eager:
            yield from differences(f"{where}[{key!r}]", actual[key], eager[key], tolerance)
    elif _is_sequence(eager) and _is_sequence(actual) and len(eager) == len(actual):
        for index, item in enumerate(eager):
            yield from differences(f"{where}[{index}]", actual[index], item, tolerance)
    elif isinstance(actual, float) and isinstance(eager, int | float):
        yield from _element_differences(where, widest(actual), widest(eager), tolerance)
    elif _are_alike_tensors(actual, eager):
        yield from _element_differences(where, actual, eager, tolerance)
    elif isinstance(eager, Tensor) or type(actual) is not type(eager) or actual != eager:
        detail = f"it is {value_text(actual)} in the file, and {value_text(eager)} in eager."
        yield Difference(where, detail)


def widest(number: Tensor | float) -> Tensor:
    is_complex = isinstance(number, Tensor) and number.is_complex()
    return torch.as_tensor(number, dtype=torch.complex128 if is_complex else torch.float64)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list)


def _are_alike_tensors(one: Any, other: Any) -> bool:
    are_tensors = isinstance(one, Tensor) and isinstance(other, Tensor)
    return are_tensors and (one.dtype, one.shape) == (other.dtype, other.shape)


def _element_differences(
    where: str, actual: Tensor, eager: Tensor, tolerance: Tolerance
) -> Iterator[Difference]:
    ours, theirs = actual.reshape(-1), eager.reshape(-1)
    wrong = _unequal(ours, theirs)
    if not len(wrong):
        return
    gaps = distance(ours[wrong], theirs[wrong])
    allowed = _allowed(theirs[wrong], tolerance)
    is_beyond = gaps > allowed
    if tolerance.spreads_nan and not theirs.isfinite().all():
        is_beyond &= ~ours[wrong].isnan() & (ours[wrong].isfinite() | theirs[wrong].isfinite())
    wrong = wrong[is_beyond]
    if not len(wrong):
        return
    excess = Excess(ours, theirs, wrong, allowed[is_beyond], (gaps - allowed)[is_beyond])
    first = [_number_text(side[wrong[0]].item()) for side in (ours, theirs)]
    detail = f"the file has {first[0]}, and eager has {first[1]}."
    if eager.numel() > 1:
        index = [int(i) for i in torch.unravel_index(wrong[0], eager.shape)]
        detail = f"{len(wrong):,} of {eager.numel():,} elements differ. At {index} {detail}"
    loses_nan = bool(theirs[wrong].isnan().any())
    yield Difference(where, detail, loses_nan=loses_nan, excess=excess)


def _unequal(ours: Tensor, theirs: Tensor) -> Tensor:
    """The positions. NumPy finds those of a large cache five times as fast."""
    if ours.dtype is torch.float32 and type(theirs) is Tensor:
        return torch.from_numpy(np.flatnonzero(ours.numpy(force=True) != theirs.numpy(force=True)))
    return (ours != theirs).nonzero()[:, 0]


def distance(ours: Tensor, theirs: Tensor) -> Tensor:
    """For each element. NaN is near only to NaN, and an infinity only to itself."""
    if not (theirs.is_floating_point() or theirs.is_complex()):
        return (ours != theirs).double()
    ours, theirs = widest(ours), widest(theirs)
    gaps = torch.where(ours.isfinite() & theirs.isfinite(), (ours - theirs).abs(), torch.inf)
    return gaps.masked_fill((ours == theirs) | (ours.isnan() & theirs.isnan()), 0)


def _allowed(theirs: Tensor, tolerance: Tolerance) -> Tensor:
    """For elements that are not equal."""
    if not (theirs.is_floating_point() or theirs.is_complex()):
        return torch.zeros(theirs.shape)
    finite = theirs.isfinite()
    sizes = widest(theirs).abs().masked_fill(~finite, 0)
    pick = torch.max if tolerance.of_largest else torch.median
    typical = pick(sizes[finite]) if finite.any() else 0
    return tolerance.atol + tolerance.rtol * sizes.clamp(min=typical)


def _number_text(number: complex) -> str:
    return str(number) if isinstance(number, int) else f"{number:.7g}"
