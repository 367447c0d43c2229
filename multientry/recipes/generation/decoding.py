"""Generating tokens from a program that one of the language recipes exported."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from multientry.recipes.generation.sampling import Sampler
from multientry.state.errors import Error

_METHODS = ("prefill", "step", "position", "rewind", "capacity", "chunk", "stop_tokens")
# Prompt lookup matches the last three tokens, or else the last two.
_MATCH_LENGTHS = (3, 2)

# A token from the logits, the tokens of this call so far, and the position that it will have.
Choose = Callable[[torch.Tensor, list[int], int], int]


def generate(
    session: Any,
    prompt: Any,
    max_new_tokens: int | None = None,
    *,
    stop: int | Iterable[int] | None = None,
    choose: Callable[[torch.Tensor], Any] | None = None,
    sample: bool | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    lookup: int = 0,
) -> Iterator[int]:
    """Feeds a prompt of any length after what the session holds, and streams the next tokens.

    It ends after `max_new_tokens`, or with a token in `stop`: by default the model's own end
    tokens. The session then holds the prompt and each token yielded, so a later call carries on.

        for token in recipes.generate(session, tokenizer.encode("Once upon"), 50):
            print(tokenizer.decode(token), end="")

    It is greedy by default. It samples if given `sample=True`, `temperature`, `top_k`, `top_p` or
    `seed`, and takes the other settings from the model's generation_config. Or `choose` picks each
    token from the raw (vocabulary,) logits.

    `lookup` drafts up to that many tokens at a time from the text so far, and checks them in one
    call. It changes no token, and is faster where the reply repeats the prompt.
    """
    missing = [name for name in _METHODS if not hasattr(session, name)]
    if missing:
        raise Error(
            f"generate needs a session with the methods {', '.join(missing)}.",
            "Load a file that recipes.causal_lm or recipes.encoder_decoder exported.",
        )
    if torch.is_tensor(session.position()):
        raise Error("generate runs one conversation.", "Call a batch's prefill and step yourself.")
    if max_new_tokens is not None and (not isinstance(max_new_tokens, int) or max_new_tokens < 0):
        raise Error(
            f"max_new_tokens is {max_new_tokens!r}.", "Pass 0 or more, or None for no limit."
        )
    config = config_of(session)
    _check_lookup(session, config, lookup)
    settings: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    settings |= {"repetition_penalty": repetition_penalty, "sample": sample, "seed": seed}
    if choose and (given := [name for name, value in settings.items() if value is not None]):
        raise Error(f"generate got both choose and {given[0]}.", "Pass one or the other.")
    pick: Choose = (lambda x, *_: int(choose(x))) if choose else Sampler(config, **settings)
    ends = session.stop_tokens() if stop is None else [stop] if isinstance(stop, int) else stop
    ends, tokens = {int(end) for end in ends}, _token_ids(prompt)
    logits = _feed(session, tokens, config.get("vocabulary"))
    limit = math.inf if max_new_tokens is None else max_new_tokens
    return _continue(session, logits[0], tokens[0].tolist(), pick, ends, limit, lookup)


def config_of(session: Any) -> dict[str, Any]:
    """Empty for a file of the first release, or one whose user gave that name to their method."""
    try:
        config = json.loads(session.generation_config())
    except (Error, TypeError, ValueError):
        return {}
    return config if isinstance(config, dict) else {}


def _check_lookup(session: Any, config: dict[str, Any], lookup: int) -> None:
    if not isinstance(lookup, int) or isinstance(lookup, bool) or lookup < 0:
        raise Error(f"lookup is {lookup!r}.", "Pass how many tokens to draft, such as 8.")
    if lookup and not config.get("can_rewind", True):
        raise Error("Recurrent state cannot take back a wrong draft.", "Leave out lookup.")
    if lookup and not hasattr(session, "prefill_all"):
        raise Error("lookup needs the logits of every position.", "Export with all_logits=True.")


def _token_ids(prompt: Any) -> torch.Tensor:
    remedy = "Pass a list of token ids, or a tensor of shape (n,) or (1, n)."
    try:
        tokens = torch.atleast_2d(torch.as_tensor(prompt))
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"The prompt is a {type(prompt).__name__}.", remedy) from error
    if tokens.numel() == 0:
        raise Error("The prompt is empty.", "Pass at least one token, such as the start token.")
    if tokens.shape[:-1] != (1,) or tokens.is_floating_point():
        raise Error(f"The prompt is {tokens.dtype} of shape {tuple(tokens.shape)}.", remedy)
    return tokens.long()


def _feed(session: Any, tokens: torch.Tensor, vocabulary: int | None) -> torch.Tensor:
    """Feeds all of the tokens, or none. They are checked first, as some state cannot go back."""
    start, capacity = session.position(), session.capacity()
    if start + tokens.shape[1] > capacity:
        raise Error(
            f"The cache is too full for a prompt of {tokens.shape[1]} tokens: it holds {start} of "
            f"{capacity}.",
            "Call reset or rewind, or export with a larger max_length.",
        )
    if vocabulary and not 0 <= tokens.min() <= tokens.max() < vocabulary:
        raise Error(
            f"A token id is outside the vocabulary, which goes from 0 to {vocabulary - 1}.",
            "Use the model's own tokenizer.",
        )
    try:
        for piece in tokens.split(session.chunk(), dim=1):
            logits = session.prefill(piece)
    except Error:
        session.rewind(start)
        raise
    return logits


def _continue(
    session: Any,
    logits: torch.Tensor,
    history: list[int],
    choose: Choose,
    ends: set[int],
    limit: float,
    lookup: int,
) -> Iterator[int]:
    position, token = session.position(), None
    lookup, capacity = min(lookup, session.chunk() - 1), session.capacity()
    while limit > 0:
        token = choose(logits, history, position) if token is None else token
        history.append(token)
        room = 0 if token in ends else int(min(lookup, limit - 1, capacity - position - 1))
        accepted, draft = [token], _draft(history, room)
        if not draft:
            logits, token = session.step(torch.tensor([accepted]))[0], None
            yield accepted[0]
        else:
            rows = session.prefill_all(torch.tensor([accepted + draft]))[0]
            for guess in draft:
                token = choose(rows[len(accepted) - 1], history, position + len(accepted))
                if token != guess or token in ends:
                    break
                history.append(token)
                accepted.append(token)
                token = None
            logits = rows[len(accepted) - 1]
            yield from _one_by_one(session, accepted, position)
        if accepted[-1] in ends:
            return
        limit, position = limit - len(accepted), position + len(accepted)


def _draft(history: list[int], most: int) -> list[int]:
    """What followed the last few tokens when they last came."""
    for length in _MATCH_LENGTHS if most > 0 else ():
        for end in range(len(history) - 1, length - 1, -1):
            if history[end - 1] == history[-1] and history[end - length : end] == history[-length:]:
                return history[end : end + most]
    return []


def _one_by_one(session: Any, tokens: list[int], start: int) -> Iterator[int]:
    """Keeps the accepted tokens in the session, or as many as were taken before a close."""
    end = start + len(tokens)
    session.rewind(end)
    for count, token in enumerate(tokens, 1):
        try:
            yield token
        except GeneratorExit:
            if session.position() == end:
                session.rewind(start + count)
            raise
