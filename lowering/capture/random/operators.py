"""PyTorch's random operators, each as a function of the stream.

One function serves every form of an operator: `_like`, in place, and with `out=`. It takes the
stream, the result's shape and dtype, and the operator's arguments by name.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from multientry.lowering.capture.random import choices, searches
from multientry.lowering.capture.random.stream import Shape, Stream
from multientry.lowering.upstream.operators import OpOverload, name_of

Arguments = dict[str, Any]
Sampler = Callable[[Stream, Shape, torch.dtype, Arguments], Tensor]


def _digits(dtype: torch.dtype) -> int:
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _uniform(stream: Stream, shape: Shape, dtype: torch.dtype, given: Arguments) -> Tensor:
    if dtype.is_complex:
        return torch.view_as_complex(_uniform(stream, (*shape, 2), dtype.to_real(), given))
    low, high = given.get("from", 0), given.get("to", 1)
    stream.require(low <= high, "a uniform range ends before it starts")
    unit, steps = stream.uniform(shape, dtype), 2.0 ** _digits(dtype)
    if dtype.itemsize < 4:  # Rounding to the nearest could give 1.
        unit = (unit * steps).floor() / steps
    if (low, high) == (0, 1):
        return unit
    scaled = (unit * (high - low) + low).to(dtype)
    return torch.where(scaled == high, low, scaled)


def _normal(stream: Stream, shape: Shape, dtype: torch.dtype, given: Arguments) -> Tensor:
    mean, spread = given.get("mean", 0), given.get("std", 1)
    stream.require(spread >= 0, "a standard deviation must not be negative")
    stream.require(dtype.is_floating_point or dtype.is_complex, "normal numbers are floats")
    if dtype.is_complex:
        unit = torch.view_as_complex(stream.normal((*shape, 2), dtype.to_real()) * math.sqrt(0.5))
    else:
        unit = stream.normal(shape, dtype)
    return unit * spread + mean if "std" in given else unit


def _integers(stream: Stream, shape: Shape, dtype: torch.dtype, given: Arguments) -> Tensor:
    low: Any = given.get("low", given.get("from", 0))
    high: Any = given.get("high", given.get("to"))
    if dtype.is_floating_point:
        least, greatest = -(2**63), 2**63 - 1
    elif dtype == torch.bool:
        least, greatest = 0, 1
    else:
        least, greatest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    if high is None:
        high = (2 ** _digits(dtype) if dtype.is_floating_point else greatest) + 1
    high = high.long().item() if isinstance(high, Tensor) else high
    stream.require(low < high, "a range of random integers is empty")
    if greatest < 2**63 - 1:
        fits = (low >= least) & (high <= greatest + 1)
        stream.require(fits, f"a range of random integers does not fit {dtype}")
    return stream.integers(shape, low, high)


def _bernoulli(stream: Stream, shape: Shape, dtype: torch.dtype, given: Arguments) -> Tensor:
    chance: Any = given.get("p", given["self"])
    stream.require((chance >= 0) & (chance <= 1), "a probability must be from 0 to 1")
    if isinstance(chance, Tensor):
        return stream.uniform(shape, chance.dtype) < chance.expand(shape)
    return stream.uniform(shape, torch.float32) < chance


def _exponential(stream: Stream, shape: Shape, dtype: torch.dtype, given: Arguments) -> Tensor:
    stream.require(given["lambd"] > 0, "an exponential's rate must be positive")
    return stream.uniform(shape, _floating(stream, dtype)).log() * (-1 / given["lambd"])


def _geometric(stream: Stream, shape: Shape, dtype: torch.dtype, given: Arguments) -> Tensor:
    stream.require(0 < given["p"] < 1, "a geometric's probability must be between 0 and 1")
    return (stream.uniform(shape, torch.float64).log() / math.log1p(-given["p"])).ceil()


def _cauchy(stream: Stream, shape: Shape, dtype: torch.dtype, given: Arguments) -> Tensor:
    stream.require(given["sigma"] > 0, "a Cauchy distribution's scale must be positive")
    angle = (stream.uniform(shape, _floating(stream, dtype)).double() - 0.5) * math.pi
    return angle.tan() * given["sigma"] + given["median"]


def _log_normal(stream: Stream, shape: Shape, dtype: torch.dtype, given: Arguments) -> Tensor:
    stream.require(given["std"] > 0, "a standard deviation must be positive")
    return _normal(stream, shape, _floating(stream, dtype), given).exp()


def _gamma(stream: Stream, shape: Shape, dtype: torch.dtype, given: Arguments) -> Tensor:
    return searches.gamma(stream, given["self"]).clamp(min=torch.finfo(dtype).tiny)


def _floating(stream: Stream, dtype: torch.dtype) -> torch.dtype:
    stream.require(dtype.is_floating_point, f"this distribution cannot fill {dtype}")
    return dtype


def _of(function: Callable[..., Tensor], *names: str) -> Sampler:
    return lambda stream, _shape, _dtype, given: function(stream, *(given[n] for n in names))


_SAMPLERS: dict[str, Sampler] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), _uniform),
    **dict.fromkeys(("randn", "randn_like", "normal", "normal_functional"), _normal),
    **dict.fromkeys(("randint", "randint_like", "random"), _integers),
    "bernoulli": _bernoulli,
    "exponential": _exponential,
    "geometric": _geometric,
    "cauchy": _cauchy,
    "log_normal": _log_normal,
    "randperm": _of(choices.permutation, "n"),
    "multinomial": _of(choices.multinomial, "self", "num_samples", "replacement"),
    "_standard_gamma": _gamma,
    "_sample_dirichlet": _of(searches.dirichlet, "self"),
    "poisson": _of(searches.poisson, "self"),
    "binomial": _of(searches.binomial, "count", "prob"),
}
_GIVE_INTEGERS = ("randint", "randperm", "multinomial")


def _overloads(name: str) -> list[OpOverload]:
    packet = getattr(torch.ops.aten, name, None)
    return [getattr(packet, overload) for overload in packet.overloads()] if packet else []


SAMPLED = frozenset(op for name in _SAMPLERS for op in _overloads(name) + _overloads(f"{name}_"))


def sample(stream: Stream, op: OpOverload, given: Arguments) -> Tensor:
    """The numbers that one of `SAMPLED` returns or writes. They never depend on strides."""
    name = name_of(op).removesuffix("_")
    tensors = [x for key, x in given.items() if isinstance(x, Tensor) and key != "out"]
    if "size" in given:
        shape = given["size"]
    elif name == "normal":
        shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    else:
        shape = tensors[0].shape if tensors else ()
    if "out" in given:
        dtype = given["out"].dtype
    elif isinstance(given.get("dtype"), torch.dtype):
        dtype = given["dtype"]
    elif name in _GIVE_INTEGERS:
        dtype = torch.int64
    else:
        dtype = tensors[0].dtype if tensors else torch.get_default_dtype()
    return _SAMPLERS[name](stream, shape, dtype, given).to(dtype)


def native_dropout(stream: Stream, x: Tensor, chance: float) -> tuple[Tensor, Tensor]:
    """The mask is the one that `dropout` gets in eager, where it calls `bernoulli_`."""
    is_kept = _bernoulli(stream, x.shape, torch.bool, {"self": x, "p": 1 - chance})
    return x * (is_kept.to(x.dtype) / (1 - chance)), is_kept


def rrelu(stream: Stream, x: Tensor, noise: Tensor, low: float, high: float) -> Tensor:
    slopes = _uniform(stream, x.shape, x.dtype, {"from": low, "to": high})
    return x * noise.copy_(torch.where(x <= 0, slopes, 1))
