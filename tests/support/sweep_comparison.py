"""Whether a file's results are eager's, as far as the operator determines them."""

import fnmatch

import torch
from torch.utils import _pytree as pytree

RELATIVE, OF_THE_LARGEST = 1e-4, 1e-5
# XNNPACK takes subnormal numbers for zero.
SMALLEST = torch.finfo(torch.float32).tiny


def _singular(u, values, vh):
    """Each pair of vectors may have either sign, and those past the rank are any that fit."""
    count = values.shape[-1]
    product = u[..., :count] * values.unsqueeze(-2) @ vh[..., :count, :]
    return values, product, u.mH @ u, vh @ vh.mH


def _eigen(values, vectors):
    return values, vectors * values.unsqueeze(-2) @ vectors.mH, vectors.mH @ vectors


def _unless_failed(result, info):
    return result[info == 0], info != 0


DETERMINED = {
    "svd": lambda u, values, v: _singular(u, values, v.mH),
    "linalg.svd": _singular,
    "linalg.eigh": _eigen,
    **dict.fromkeys(("linalg.cholesky_ex", "linalg.inv_ex", "linalg.solve_ex"), _unless_failed),
}
# Eager does not say which of several equal elements these point to.
UNORDERED_TIES = ("topk", "kthvalue", "median", "nanmedian", "mode")
# Given NaN or infinity, these may give NaN in places where eager has a number.
# docs/operators.md explains each.
SPREADS_NAN = (
    *("fft.*", "stft", "*_aa", "*dot_product*attention*", "*interpolate.*linear"),
    *("geqrf", "ormqr", "svd", "pinverse", "cholesky_*", "triangular_solve", "linalg.*"),
)
# Eager's own results are an accident of its algorithm for these variants of a sample.
UNDEFINED = {
    "NaN": ("mode", "unique"),
    "huge": (
        *("*grid_sampl*", "*polygamma*", "*attention*", "nn.MultiheadAttention", "nn.Transformer*"),
        *("*layer_norm", "*group_norm", "*batch_norm*", "*instance_norm"),
        *("nn.LayerNorm", "nn.GroupNorm", "nn.BatchNorm*", "nn.InstanceNorm*"),
    ),
    "infinities": ("linalg.lstsq*",),
    # A power of 1.5 takes these through subnormal numbers.
    "tiny": ("nn.LPPool*",),
    "zeros": ("linalg.cond",),
}
# Eager multiplies the weights by the padding, and a file may skip it. So their weights stay finite.
FINITE_WEIGHTS = ("nn.functional.conv*",)


def determined(name, result, tensors):
    """The part of a result that any right implementation must give."""
    if name in DETERMINED:
        return DETERMINED[name](*result)
    if name in UNORDERED_TIES and isinstance(result, tuple) and _has_ties(tensors[0]):
        return result[0]
    return result


def _has_ties(x):
    return x.nan_to_num().unique().numel() < x.numel()


def is_among(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def difference(got, eager, exact=None, excused=None):
    """Words for the first difference, or None.

    `exact` is eager's result in float64. `excused(got, eager, exact)` marks elements to pass over.
    """
    ours, theirs = pytree.tree_leaves(got), pytree.tree_leaves(eager)
    if len(ours) != len(theirs):
        return f"{len(ours)} results for {len(theirs)}"
    exacts = theirs if exact is None else pytree.tree_leaves(exact)
    for number, (one, other, precise) in enumerate(zip(ours, theirs, exacts, strict=True)):
        if not torch.is_tensor(other):
            if repr(one) != repr(other):
                return f"result {number} is {one!r} for {other!r}"
        elif found := _difference(one, other, precise, excused):
            return f"result {number} {found}"
    return None


def _difference(got, eager, exact, excused):
    if (got.dtype, got.shape) != (eager.dtype, eager.shape):
        return f"is {got.dtype}{list(got.shape)} for {eager.dtype}{list(eager.shape)}"
    agrees = got == eager
    if (eager.is_floating_point() or eager.is_complex()) and eager.numel():
        exact = exact if exact.shape == eager.shape else eager
        # A sum's error follows its terms, which may be far larger than the sum.
        floor = OF_THE_LARGEST * _largest(eager) + SMALLEST + 2 * _largest(eager - exact)
        for wanted in (eager, exact.to(eager.dtype)):
            agrees |= got.isclose(wanted, RELATIVE, floor, equal_nan=True)
        if eager.is_complex():  # With one part not finite, a file's other part is NaN.
            agrees |= ~got.isfinite() & ~eager.isfinite()
        if excused:
            agrees |= excused(got, eager, exact)
    if agrees.all():
        return None
    place = tuple((~agrees).nonzero()[0].tolist())
    return f"at {list(place)} is {got[place].item():.7g} for {eager[place].item():.7g}"


def _largest(x):
    return x.abs().nan_to_num(0, 0, 0).max().item()
