"""The distributions that no formula gives from uniform numbers, and that need a loop."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from multientry.lowering.capture.random.stream import Stream


def gamma(stream: Stream, concentration: Tensor) -> Tensor:
    """Marsaglia and Tsang's method, in float64. A round accepts at least 95% of what is left."""
    alpha, shape = concentration.double(), concentration.shape
    is_small = alpha < 1
    scale = torch.where(is_small, alpha + 1, alpha) - 1 / 3

    def attempt(found: Tensor, is_pending: Tensor) -> tuple[Tensor, Tensor]:
        x = stream.normal(shape, torch.float64)
        root = 1 + x / (9 * scale).sqrt()
        cube = root * root * root
        limit = x * x / 2 + scale * (1 - cube + cube.log())
        # A concentration that is not a number is never rejected, so the loop ends.
        is_rejected = (root <= 0) | (stream.uniform(shape, torch.float64).log() >= limit)
        return torch.where(is_pending, scale * cube, found), is_pending & is_rejected

    start = torch.zeros_like(alpha), torch.ones_like(is_small)
    found, _ = stream.loop(lambda _, is_pending: is_pending.any(), attempt, *start)
    shrunk = found * stream.uniform(shape, torch.float64) ** (1 / alpha)
    return torch.where(is_small, shrunk, found).clamp(min=torch.finfo(torch.float64).tiny)


def dirichlet(stream: Stream, concentration: Tensor) -> Tensor:
    parts, limits = gamma(stream, concentration), torch.finfo(concentration.dtype)
    return (parts / parts.sum(-1, keepdim=True)).clamp(limits.tiny, 1 - limits.eps / 2)


def poisson(stream: Stream, rate: Tensor) -> Tensor:
    rate = rate.double()
    stream.require((rate >= 0) & (rate <= 2**32), "a Poisson rate must be from 0 to 2**32")
    first, last = _likely(rate, rate)
    chance = (first.xlogy(rate) - rate - (first + 1).lgamma()).exp()
    return _count(stream, first, last, chance, lambda k: rate / (k + 1))


def binomial(stream: Stream, trials: Tensor, success: Tensor) -> Tensor:
    trials, success = torch.broadcast_tensors(trials.double(), success.double())
    stream.require((trials <= 2**32) & ~success.isnan(), "a binomial takes up to 2**32 trials")
    trials, rarer = trials.clamp(min=0), torch.minimum(success, 1 - success).clamp(min=0)
    first, last = _likely(trials * rarer, trials * rarer * (1 - rarer))
    ways = (trials + 1).lgamma() - (first + 1).lgamma() - (trials - first + 1).lgamma()
    chance = (ways + first.xlogy(rarer) + (trials - first) * (-rarer).log1p()).exp()
    odds, last = rarer / (1 - rarer), torch.minimum(last, trials.floor())
    found = _count(stream, first, last, chance, lambda k: odds * (trials - k) / (k + 1))
    return torch.where(success > 0.5, trials - found, found)


def _likely(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest count that have a chance which float64 can tell from none."""
    reach = variance.sqrt() * math.sqrt(2 * 53 * math.log(2))
    return (mean - reach).floor().clamp(min=0), (mean + reach + 30).ceil()


def _count(
    stream: Stream, first: Tensor, last: Tensor, chance: Tensor, ratio: Callable[[Tensor], Tensor]
) -> Tensor:
    """Counts up from `first` until the chances add up to a uniform number.

    `chance` is that of `first`, and `ratio(k)` is the chance of k + 1 over the chance of k.
    """

    def is_short(k: Tensor, chance: Tensor, rest: Tensor) -> Tensor:
        return (rest > chance) & (k < last)

    def step(k: Tensor, chance: Tensor, rest: Tensor) -> list[Tensor]:
        moves = is_short(k, chance, rest)
        moved = (k + 1, chance * ratio(k), rest - chance)
        return [torch.where(moves, *pair) for pair in zip(moved, (k, chance, rest), strict=True)]

    rest = stream.uniform(first.shape, torch.float64)
    return stream.loop(lambda *now: is_short(*now).any(), step, first, chance, rest)[0]
