"""Generating tokens from a program that one of the language recipes exported."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch

from multientry.recipes.generation import beams
from multientry.recipes.generation.options import Options, settings_of
from multientry.recipes.generation.rules import Rules
from multientry.recipes.generation.sampling import draw
from multientry.state.errors import Error

_METHODS = ("prefill", "step", "position", "rewind", "capacity", "chunk", "stop_tokens")
# Prompt lookup matches the last three tokens, or else the last two.
_MATCH_LENGTHS = (3, 2)

# A token from the logits, the tokens so far, and the position that it will have.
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
    num_beams: int = 1,
) -> Iterator[int]:
    """Feeds a prompt of any length after what the session holds, and streams the next tokens.

    It ends after `max_new_tokens`, or with a token in `stop`: by default the model's own limit and
    end tokens. The session holds the prompt and each token yielded, so a later call carries on.

        for token in recipes.generate(session, tokenizer.encode("Once upon"), 50):
            print(tokenizer.decode(token), end="")

    It is greedy by default. It samples if given `sample=True`, `temperature`, `top_k`, `top_p` or
    `seed`, and searches if given `num_beams`. The rest of the model's generation_config applies as
    in transformers. Or `choose` picks each token from the raw (vocabulary,) logits.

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
    options = Options(
        max_new_tokens=max_new_tokens,
        stop=stop,
        choose=choose,
        sample=sample,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        lookup=lookup,
        num_beams=num_beams,
    )
    return reply(session, [], prompt, options, settings_of(session))


def reply(
    session: Any, earlier: list[int], prompt: Any, options: Options, settings: dict[str, Any]
) -> Iterator[int]:
    """`earlier` has tokens that the session holds, which count as repeats too."""
    settings = options.over(settings)
    _check_lookup(session, settings, options.lookup)
    stop = session.stop_tokens() if options.stop is None else options.stop
    ends = {int(end) for end in ([stop] if isinstance(stop, int) else stop)}
    tokens = _token_ids(prompt)
    limit = _limit(options, settings, session.position() + tokens.shape[1])
    logits = feed(session, tokens, settings.get("vocabulary"))[0]
    history = earlier + tokens[0].tolist()
    if choose := options.choose:
        return _continue(
            session, logits, history, lambda x, *_: int(choose(x)), ends, limit, options.lookup
        )
    return _by_the_rules(session, logits, history, options, settings, ends, limit)


def _limit(options: Options, settings: dict[str, Any], start: int) -> float:
    """The most tokens in a reply that begins at position `start`."""
    for limit in (options.max_new_tokens, settings.get("max_new_tokens")):
        if limit is not None:
            return limit
    if start >= settings.get("max_length", math.inf):
        raise Error(
            f"The text has {start} tokens, and the model's generation_config ends it at "
            f"{settings['max_length']}.",
            "Pass max_new_tokens.",
        )
    return settings.get("max_length", math.inf) - start


def _by_the_rules(
    session: Any,
    logits: torch.Tensor,
    history: list[int],
    options: Options,
    settings: dict[str, Any],
    ends: set[int],
    limit: float,
) -> Iterator[int]:
    for allowed in _rest_of_opening(session, settings, history):
        if limit == 0:
            return
        history.append(allowed[int(logits[allowed].argmax())])
        logits, limit = session.step(torch.tensor([history[-1:]]))[0], limit - 1
        yield history[-1]
    start = session.position()
    source = [] if hasattr(session, "encode") else history.copy()
    if settings.get("has_input_tokens"):
        source = session.input_tokens()[0].tolist()
    if options.has_beams and limit > 0:
        # With no room at all, the first step is refused with the cache's own message.
        room = max(session.capacity() - start, 1)
        rules = Rules(settings, ends, start, min(limit, room), source)
        for token in beams.search(session, logits.numpy(), history, rules, options.num_beams):
            session.step(torch.tensor([[token]]))
            yield token
        return
    rules = Rules(settings, ends, start, limit, source)
    random = numpy.random.default_rng(options.seed)
    samples = options.samples and settings.get("temperature") != 0

    def choose(logits: torch.Tensor, history: list[int], position: int) -> int:
        scores = rules(logits.numpy(), history, position)
        # NumPy's argmax is vectorised, and torch's is not.
        return draw(scores, settings, random) if samples else int(scores.argmax())

    yield from _continue(session, logits, history, choose, ends, limit, options.lookup)


def _rest_of_opening(session: Any, settings: dict[str, Any], history: list[int]) -> list[list[int]]:
    """The tokens allowed at each forced place that is still to come, such as a language and a task.

    Places count from the start token, which a prompt of earlier text may come before.
    """
    place = session.position()
    if hasattr(session, "start_token") and session.start_token() in history:
        place = history[::-1].index(session.start_token()) + 1
    rest: list[list[int]] = []
    while allowed := settings.get("forced", {}).get(str(place + len(rest))):
        rest.append(allowed)
    return rest


def _check_lookup(session: Any, settings: dict[str, Any], lookup: int) -> None:
    if lookup and not settings.get("can_rewind", True):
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


def feed(session: Any, tokens: torch.Tensor, vocabulary: int | None = None) -> torch.Tensor:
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
    position, capacity = session.position(), session.capacity()
    lookup = min(lookup, session.chunk() - 1)
    # The next token, if checking a draft has already chosen it.
    token = None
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
