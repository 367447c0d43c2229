"""Generating tokens from a program that causal_lm or encoder_decoder exported."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from multientry.state.errors import Error

_METHODS = ("prefill", "step", "position", "rewind", "capacity", "chunk", "stop_tokens")


def generate(
    session: Any,
    prompt: Any,
    max_new_tokens: int | None = None,
    *,
    stop: int | Iterable[int] | None = None,
    choose: Callable[[torch.Tensor], Any] | None = None,
) -> Iterator[int]:
    """Feeds a prompt of any length after what the session holds, and streams the next tokens.

    It ends after `max_new_tokens`, or with a token in `stop`: by default the model's own end
    tokens. `choose` picks a token from (vocabulary,) logits, and is greedy by default. At any
    moment the session holds the prompt and each token yielded, so a later call carries on.

        for token in recipes.generate(session, tokenizer.encode("Once upon"), 50):
            print(tokenizer.decode(token), end="")
    """
    missing = [name for name in _METHODS if not hasattr(session, name)]
    if missing:
        raise Error(
            f"generate needs a session with the methods {', '.join(missing)}.",
            "Load a file that recipes.causal_lm or recipes.encoder_decoder exported.",
        )
    if max_new_tokens is not None and (not isinstance(max_new_tokens, int) or max_new_tokens < 0):
        raise Error(
            f"max_new_tokens is {max_new_tokens!r}.", "Pass 0 or more, or None for no limit."
        )
    ends = session.stop_tokens() if stop is None else [stop] if isinstance(stop, int) else stop
    logits = _feed(session, _token_ids(prompt))
    tokens = _continue(session, logits, {int(end) for end in ends}, choose or _greedy)
    return (token for token in itertools.islice(tokens, max_new_tokens))


def _token_ids(prompt: Any) -> torch.Tensor:
    remedy = "Pass a list of token ids, or a tensor of shape (n,) or (1, n)."
    try:
        tokens = torch.atleast_2d(torch.as_tensor(prompt))
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"The prompt is a {type(prompt).__name__}. {remedy}") from error
    if tokens.numel() == 0:
        raise Error("The prompt is empty.", "Pass at least one token, such as the start token.")
    if tokens.shape[:-1] != (1,) or tokens.is_floating_point():
        raise Error(f"The prompt is {tokens.dtype} of shape {tuple(tokens.shape)}. {remedy}")
    return tokens.long()


def _feed(session: Any, tokens: torch.Tensor) -> torch.Tensor:
    """Feeds all of the tokens, or none."""
    start, capacity = session.position(), session.capacity()
    if start + tokens.shape[1] > capacity:
        raise Error(
            f"The cache is too full for a prompt of {tokens.shape[1]} tokens: it holds {start} of "
            f"{capacity}.",
            "Call reset or rewind, or export with a larger max_length.",
        )
    try:
        for piece in tokens.split(session.chunk(), dim=1):
            logits = session.prefill(piece)
    except Error:
        session.rewind(start)
        raise
    return logits


def _continue(
    session: Any, logits: torch.Tensor, ends: set[int], choose: Callable[[torch.Tensor], Any]
) -> Iterator[int]:
    while True:
        token = int(choose(logits[0]))
        logits = session.step(torch.tensor([[token]]))
        yield token
        if token in ends:
            return


def _greedy(logits: torch.Tensor) -> Any:
    # NumPy's argmax is vectorised, and torch's is not.
    return logits.numpy().argmax()
