"""Exporting an entry's samples, and running them beside eager in each of the sweep's modes."""

import itertools
import math
import tempfile
from pathlib import Path

import torch
from attrs import evolve, frozen
from sweep_comparison import (
    FINITE_WEIGHTS,
    SPREADS_NAN,
    UNDEFINED,
    determined,
    difference,
    is_among,
)
from sweep_samples import is_elementwise, samples
from torch.export import Dim

import multientry

MODES = ("fixed", "extreme", "strided", "dynamic", "state")
# Each of these modes needs an export of its own, so it takes only a part of the samples.
SHARE = {"strided": 1 / 4, "dynamic": 1 / 3, "state": 1 / 2}


@frozen
class Outcome:
    """`verdict` is "match", "refused" or "wrong"."""

    mode: str
    verdict: str
    detail: str = ""


def _sprinkled(*numbers):
    def change(x):
        choice = torch.randint(max(3 * len(numbers), x.numel() // 2), x.shape)
        for index, number in enumerate(numbers):
            x = x.masked_fill(choice == index, number)
        return x

    return change


EXTREMES = {
    "NaN": _sprinkled(math.nan),
    "infinities": _sprinkled(math.inf, -math.inf),
    "zeros": lambda x: x * torch.randint(2, x.shape),
    "huge": lambda x: x * 1e30,
    "tiny": lambda x: x * 1e-30,
}


@torch.no_grad()
def try_entry(name, modes=MODES, count=6, seed=0, backend="xnnpack"):
    """The outcomes of an entry's samples. It has none if eager draws random numbers for all."""
    chosen, outcomes = samples(name, count, seed), []

    def share(mode, candidates):
        return list(itertools.islice(candidates, math.ceil(count * SHARE[mode]) * (mode in modes)))

    if "fixed" in modes or "extreme" in modes:
        for sample, run in _exported(chosen, _declare_fixed, backend):
            if "fixed" in modes:
                outcomes.append(_call("fixed", name, sample, run, sample.tensors))
            if "extreme" in modes and not isinstance(run, multientry.Error):
                outcomes += _extremes(name, sample, run)
    viewed = (each for each in map(_on_views, chosen) if _eager(each.function, each.tensors))
    for sample, run in _exported(share("strided", viewed), _declare_fixed, backend):
        outcomes.append(_call("strided", name, sample, run, sample.tensors))
    resizable = share("dynamic", filter(_dynamic_dims, chosen))
    for sample, run in _exported(resizable, _declare_dynamic, backend):
        size, dims = _dynamic_dims(sample)
        for length in (size, size + 2, 1, 0, size - 1):
            tensors = _resized(sample.tensors, dims, length)
            outcomes.append(_call("dynamic", name, sample, run, tensors, f"size {length}"))
    for sample, run in _exported(share("state", filter(_writes, chosen)), _declare_state, backend):
        outcomes.append(_call_on_state(sample, run))
    return [outcome for outcome in outcomes if outcome]


def _exported(chosen, declare, backend):
    """Each sample with its method, or with the error that refuses it. One file holds them all."""
    if not chosen:
        return []
    builder = multientry.Builder()
    for number, sample in enumerate(chosen):
        declare(builder, f"sample{number}", sample)
    try:
        with tempfile.TemporaryDirectory() as folder:
            builder.export(backend, verify=False).save(Path(folder, "samples.pte"))
            session = multientry.load(Path(folder, "samples.pte"))
    except multientry.Error as error:
        if len(chosen) == 1:
            return [(chosen[0], error)]
        return [pair for sample in chosen for pair in _exported([sample], declare, backend)]
    return [(sample, (session, f"sample{number}")) for number, sample in enumerate(chosen)]


def _declare_fixed(builder, name, sample, shapes=None):
    def method(s, tensors):
        return sample.function(*tensors)

    builder.method(method, example=(_copies(sample.tensors),), dynamic_shapes=shapes, name=name)


def _declare_dynamic(builder, name, sample):
    size, dims = _dynamic_dims(sample)
    dim = Dim("n", max=size + 2)
    _declare_fixed(builder, name, sample, ([dict.fromkeys(own, dim) for own in dims],))


def _declare_state(builder, name, sample):
    def method(s, tensors):
        sample.in_place(getattr(s, f"{name}_target"), *tensors)

    builder.buffer(f"{name}_target", sample.tensors[0])
    builder.method(method, example=(_copies(sample.tensors[1:]),), name=name)


def _on_views(sample):
    """Each tensor becomes a view with an offset, whose dimensions lie in the reverse order."""

    def view(x):
        order = list(reversed(range(x.dim())))
        return torch.stack([x.permute(order)] * 2)[1].permute(order)

    return evolve(sample, function=lambda *tensors: sample.function(*map(view, tensors)))


def _copies(tensors):
    return [x.clone() for x in tensors]


def _eager(function, tensors):
    """The result and the arguments afterwards, or None if eager raises."""
    tensors = _copies(tensors)
    try:
        return function(*tensors), tensors
    except Exception:
        return None


def _doubled(tensors):
    return [x.double() if x.dtype == torch.float32 else x for x in tensors]


def _call(mode, name, sample, run, tensors, variant=""):
    def outcome(verdict, detail):
        return Outcome(mode, verdict, f"{variant} {sample.text}: {detail}".strip())

    if isinstance(run, multientry.Error):
        return outcome("refused", run.cause)
    if is_among(name, UNDEFINED.get(variant, ())):
        return None
    (session, method), ours = run, _copies(tensors)
    eager = _eager(sample.function, tensors)
    try:
        got = session.call(method, ours), ours
    except multientry.Error as error:
        return eager and outcome("refused", error.cause)
    if eager is None:
        return None

    def compared(pair):
        return pair and (determined(name, pair[0], tensors), pair[1])

    exact = _eager(sample.function, _doubled(tensors))
    found = difference(compared(got), compared(eager), compared(exact), _excuse(name, variant))
    return outcome("wrong", found) if found else Outcome(mode, "match")


def _excuse(name, variant):
    """What an entry may give in place of eager's result, for one kind of extreme values."""
    if variant in ("NaN", "infinities") and is_among(name, SPREADS_NAN):
        return lambda got, eager, exact: got.isnan() | ~(got.isfinite() | eager.isfinite())
    if variant in ("infinities", "huge") and not is_elementwise(name):
        # Whether a sum that meets infinity ends as inf, -inf or NaN depends on its order.
        return lambda got, eager, exact: ~(got.isfinite() | eager.isfinite())
    return None


def _extremes(name, sample, run):
    if not any(x.is_floating_point() and x.numel() for x in sample.tensors):
        return
    for variant, change in EXTREMES.items():
        tensors = [change(x) if x.is_floating_point() else x for x in sample.tensors]
        if variant in ("NaN", "infinities") and is_among(name, FINITE_WEIGHTS):
            tensors[1:] = sample.tensors[1:]
        yield _call("extreme", name, sample, run, tensors, variant)


def _dynamic_dims(sample):
    """A size that eager lets vary, and the dimensions of each tensor that must vary with it."""
    shapes = [x.shape for x in sample.tensors]
    for dim, size in reversed(list(enumerate(shapes[0] if shapes else ()))):
        alone = [[dim], *([] for _ in shapes[1:])]
        together = [[d for d, own in enumerate(shape) if own == size] for shape in shapes]
        for dims in (alone, together):
            if size > 1 and _eager(sample.function, _resized(sample.tensors, dims, size + 2)):
                return size, dims
    return None


def _resized(tensors, dims, length):
    """A tensor grows by repeating its slices, each scaled so that no two elements tie."""
    resized = []
    for x, own in zip(tensors, dims, strict=True):
        grows = x.is_floating_point() and any(length > x.shape[dim] for dim in own)
        for dim in own:
            x = x.index_select(dim, torch.arange(length) % x.shape[dim])
        noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0))
        resized.append(x * (1 - noise / 4) if grows else x)
    return resized


def _writes(sample):
    """Whether eager runs the in-place variant, and leaves its target's shape as it is."""
    eager = sample.in_place and _eager(sample.in_place, sample.tensors)
    return eager and eager[1][0].shape == sample.tensors[0].shape


def _call_on_state(sample, run):
    if isinstance(run, multientry.Error):
        return Outcome("state", "refused", f"{sample.text}: {run.cause}")
    (session, method), (target, *others) = run, sample.tensors
    for _ in range(2):
        tensors = [target, *others]
        eager, exact = (_eager(sample.in_place, each) for each in (tensors, _doubled(tensors)))
        session.call(method, _copies(others))
        target = session.state[f"{method}_target"].clone()
        if found := difference(target, eager[1][0], exact and exact[1][0]):
            return Outcome("state", "wrong", f"{sample.text}: {found}")
    return Outcome("state", "match")
