"""Telling whether a file's value is eager's, and saying how it is not."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from attrs import field, frozen
from torch import Tensor

from multientry.lowering.capture.model.trees import children_of
from multientry.sessions.notation import value_text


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
    # Also allows for what float32 eager itself loses to float64.
    allows_rounding: bool = False
    # The buffers of integers that stand for floats, and are compared as such.
    rounded: frozenset[str] = frozenset()


_DEFAULT = Tolerance(1e-3, 1e-5, allows_rounding=True)
_BY_DTYPE = {torch.float16: Tolerance(2e-2, 2e-3), torch.bfloat16: Tolerance(1e-1, 2e-2)}
# Quantised kernels round activations to 8 bits, where the least error can tip one by a whole step.
# That step is a share of the largest activation.
_QUANTIZED = Tolerance(1e-1, 2e-2, of_largest=True)


def default_tolerance(dtypes: Iterable[torch.dtype], is_quantized: bool) -> Tolerance:
    """That of the coarsest arithmetic in a program, whose error reaches all that follows it."""
    candidates = [_BY_DTYPE.get(dtype, _DEFAULT) for dtype in dtypes]
    return max([_QUANTIZED if is_quantized else _DEFAULT, *candidates], key=lambda t: t.rtol)


@frozen(eq=False)
class Excess:
    """The flat positions of the floats that are out of tolerance, and by how much each is."""

    positions: Tensor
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
        if not torch.equal(actual, eager):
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
    (wrong,) = (ours != theirs).nonzero(as_tuple=True)
    excess = None
    if len(wrong) and (eager.is_floating_point() or eager.is_complex()):
        amounts = _beyond_tolerance(widest(ours[wrong]), widest(theirs[wrong]), tolerance)
        wrong = wrong[amounts > 0]
        excess = Excess(wrong, amounts[amounts > 0])
    if not len(wrong):
        return
    first = [_number_text(side[wrong[0]].item()) for side in (ours, theirs)]
    detail = f"the file has {first[0]}, and eager has {first[1]}."
    if eager.numel() > 1:
        index = [int(i) for i in torch.unravel_index(wrong[0], eager.shape)]
        detail = f"{len(wrong):,} of {eager.numel():,} elements differ. At {index} {detail}"
    loses_nan = excess is not None and bool(theirs[wrong].isnan().any())
    yield Difference(where, detail, loses_nan=loses_nan, excess=excess)


def _beyond_tolerance(ours: Tensor, theirs: Tensor, tolerance: Tolerance) -> Tensor:
    """For elements that are not equal. NaN matches only NaN, and infinity nothing."""
    finite = theirs.isfinite()
    sizes = theirs.abs()
    pick = torch.max if tolerance.of_largest else torch.median
    typical = pick(sizes[finite]) if finite.any() else 0
    allowed = tolerance.atol + tolerance.rtol * sizes.clamp(min=typical)
    amounts = torch.where(finite & ours.isfinite(), (ours - theirs).abs() - allowed, torch.inf)
    return amounts.masked_fill(ours.isnan() & theirs.isnan(), 0)


def _number_text(number: complex) -> str:
    return str(number) if isinstance(number, int) else f"{number:.7g}"
