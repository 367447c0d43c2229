"""Noticing a method that seeds or rewinds PyTorch's own generator, which the file does not have.

No operator shows a call of `torch.manual_seed` or `torch.set_rng_state`. So while a method is
traced, that generator gets a new seed at each draw, and has to keep it until the next.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from multientry.lowering.upstream.tracing import untraced
from multientry.state.errors import Refusal

_UNLIKELY_SEED = 0x6D75_6C74_6965_6E74
_EXPECTED: ContextVar[int] = ContextVar("expected")


@contextmanager
def refusing_reseeding() -> Iterator[None]:
    with untraced():
        before = torch.get_rng_state()
    _expect(_UNLIKELY_SEED)
    try:
        yield
        check_not_reseeded()
    finally:
        with untraced():
            torch.set_rng_state(before)


def check_not_reseeded() -> None:
    if torch.initial_seed() != _EXPECTED.get():
        raise Refusal(
            "seeds or rewinds PyTorch's generator, which the file does not use.",
            "Leave out torch.manual_seed, set_rng_state, fork_rng and checkpointing. To repeat "
            "numbers, keep them in a variable, or call the file's manual_seed before this method.",
        )
    _expect(_EXPECTED.get() + 1)


def _expect(seed: int) -> None:
    _EXPECTED.set(seed)
    torch.default_generator.manual_seed(seed)
