"""Telling whether a file's value is eager's, and saying how it is not."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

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


_DEFAULT = Tolerance(1e-3, 1e-5)
_BY_DTYPE = {torch.float16: Tolerance(2e-2, 2e-3), torch.bfloat16: Tolerance(1e-1, 2e-2)}
# Quantised kernels round activations to 8 bits, where the least error can tip one by a whole step.
# That step is a share of the largest activation.
_QUANTIZED = Tolerance(1e-1, 2e-2, of_largest=True)


def default_tolerance(dtypes: Iterable[torch.dtype], quantize: str | None) -> Tolerance:
    """That of the coarsest arithmetic in a program, whose error reaches all that follows it."""
    candidates = [_BY_DTYPE.get(dtype, _DEFAULT) for dtype in dtypes]
    return max([_QUANTIZED if quantize else _DEFAULT, *candidates], key=lambda t: t.rtol)


@frozen
class Difference:
    """`where` is such as "buffer cache", "result[0]" or "argument x"."""

    where: str
    detail: str


def differences(where: str, actual: Any, eager: Any, tolerance: Tolerance) -> Iterator[Difference]:
    if isinstance(eager, dict) and isinstance(actual, dict) and eager.keys() == actual.keys():
        for key in eager:
            yield from differences(f"{where}[{key!r}]", actual[key], eager[key], tolerance)
    elif _is_sequence(eager) and _is_sequence(actual) and len(eager) == len(actual):
        for index, item in enumerate(eager):
            yield from differences(f"{where}[{index}]", actual[index], item, tolerance)
    elif detail := _leaf_detail(actual, eager, tolerance):
        yield Difference(where, detail)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list)


def _leaf_detail(actual: Any, eager: Any, tolerance: Tolerance) -> str:
    if isinstance(actual, Tensor) and isinstance(eager, Tensor):
        if (actual.dtype, actual.shape) == (eager.dtype, eager.shape):
            return "" if torch.equal(actual, eager) else _tensor_detail(actual, eager, tolerance)
    elif isinstance(actual, float) and isinstance(eager, int | float):
        close = math.isclose(actual, eager, rel_tol=tolerance.rtol, abs_tol=tolerance.atol)
        if close or (math.isnan(actual) and math.isnan(eager)):
            return ""
    elif type(actual) is type(eager) and actual == eager:
        return ""
    return f"it is {value_text(actual)} in the file, and {value_text(eager)} in eager"


def _tensor_detail(actual: Tensor, eager: Tensor, tolerance: Tolerance) -> str:
    ours, theirs = actual.reshape(-1), eager.reshape(-1)
    (wrong,) = (ours != theirs).nonzero(as_tuple=True)
    if len(wrong) and (eager.is_floating_point() or eager.is_complex()):
        wide = torch.complex128 if eager.is_complex() else torch.float64
        wrong = wrong[~_close(ours[wrong].to(wide), theirs[wrong].to(wide), tolerance)]
    if not len(wrong):
        return ""
    first = [_number_text(side[wrong[0]].item()) for side in (ours, theirs)]
    values = f"the file has {first[0]}, and eager has {first[1]}"
    if eager.numel() == 1:
        return values
    index = [int(i) for i in torch.unravel_index(wrong[0], eager.shape)]
    return f"{len(wrong):,} of {eager.numel():,} elements differ. At {index} {values}"


def _close(ours: Tensor, theirs: Tensor, tolerance: Tolerance) -> Tensor:
    finite = theirs.isfinite()
    sizes = theirs.abs()
    pick = torch.max if tolerance.of_largest else torch.median
    typical = pick(sizes[finite]) if finite.any() else 0
    allowed = tolerance.atol + tolerance.rtol * sizes.clamp(min=typical)
    return (finite & ((ours - theirs).abs() <= allowed)) | (ours.isnan() & theirs.isnan())


def _number_text(number: complex) -> str:
    return str(number) if isinstance(number, int) else f"{number:.7g}"
