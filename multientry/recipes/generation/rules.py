"""The settings that change a token's score, applied as transformers does and in its order."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy
import numpy.typing
from attrs import frozen

Scores = numpy.typing.NDArray[numpy.float32]


@frozen(eq=False)
class Rules:
    """The rules for one reply, which starts at position `start` and has up to `limit` tokens.

    `settings` has transformers' names. `source` is the model's input, if that is text.
    """

    settings: Mapping[str, Any]
    ends: Collection[int]
    start: int
    limit: float
    source: Sequence[int] = ()

    def __call__(self, logits: Scores, history: list[int], position: int) -> Scores:
        """The scores for the token at `position`, which follows the tokens of `history`."""
        setting, scores, count = self.settings.get, logits.copy(), position - self.start
        ends = _within(scores, self.ends)
        for sequence, bias in setting("sequence_bias", ()):
            if _ends_with(history, sequence[:-1]):
                scores[_within(scores, sequence[-1:])] += bias
        _penalise(scores, self.source, 1 / setting("encoder_repetition_penalty", 1))
        _penalise(scores, history, setting("repetition_penalty", 1))
        _ban(scores, _followers(history, history, setting("no_repeat_ngram_size", 0)))
        _ban(scores, _followers(self.source, history, setting("encoder_no_repeat_ngram_size", 0)))
        for *before, last in setting("bad_words_ids", ()):
            if _ends_with(history, before) and (before or last not in self.ends):
                _ban(scores, [last])
        if count < setting("min_new_tokens", setting("min_length", 0) - self.start):
            _ban(scores, ends)
        if position == 1 and "forced_bos_token_id" in self.settings:
            _force(scores, setting("forced_bos_token_id"))
        if count == self.limit - 1 and "forced_eos_token_id" in self.settings:
            _force(scores, setting("forced_eos_token_id"))
        if setting("remove_invalid_values"):
            scores = numpy.nan_to_num(scores)
        free_tokens, factor = setting("exponential_decay_length_penalty", (math.inf, 1))
        if count > free_tokens:
            finite = [end for end in ends if math.isfinite(scores[end])]
            scores[finite] += abs(scores[finite]) * (factor ** (count - free_tokens) - 1)
        _ban(scores, setting("suppress_tokens", ()))
        starts_with_bos = self.start == 1 and "forced_bos_token_id" in self.settings
        if count == int(starts_with_bos):
            _ban(scores, setting("begin_suppress_tokens", ()))
        if setting("return_timestamps"):
            self._order_timestamps(scores, history[len(history) - count :])
        return log_softmax(scores) if setting("renormalize_logits") else scores

    def _order_timestamps(self, scores: Scores, reply: list[int]) -> None:
        """A transcript is a run of segments: a time, some text, and a later time."""
        first_time = self.settings["no_timestamps_token_id"] + 1
        times = [token for token in reply if token >= first_time]
        follows_time = bool(reply) and reply[-1] >= first_time
        has_closed_segment = follows_time and len(reply) > 1 and reply[-2] < first_time
        scores[first_time - 1] = -math.inf
        if has_closed_segment:
            scores[: min(self.ends)] = -math.inf
            scores[first_time : times[-1]] = -math.inf
        elif follows_time:
            scores[first_time:] = -math.inf
        elif times:
            scores[first_time : times[-1] + 1] = -math.inf
        if not reply:
            latest = self.settings.get("max_initial_timestamp_index", len(scores))
            scores[:first_time] = scores[first_time + latest + 1 :] = -math.inf
        # A time comes next if all times together are likelier than any one word.
        if log_total(scores[first_time:]) > scores[:first_time].max():
            scores[:first_time] = -math.inf


def log_total(scores: Scores) -> Any:
    """The logarithm of the sum of their exponentials."""
    top = scores.max(initial=-math.inf)
    return top + numpy.log(numpy.exp(scores - top).sum()) if math.isfinite(top) else top


def log_softmax(scores: Scores) -> Scores:
    return scores - log_total(scores)


def _within(scores: Scores, tokens: Collection[int]) -> list[int]:
    return [token for token in tokens if 0 <= token < len(scores)]


def _ban(scores: Scores, tokens: Collection[int]) -> None:
    if tokens:
        scores[_within(scores, tokens)] = -math.inf


def _force(scores: Scores, tokens: Any) -> None:
    scores.fill(-math.inf)
    scores[tokens] = 0


def _penalise(scores: Scores, tokens: Sequence[int], penalty: float) -> None:
    if penalty != 1:
        seen = _within(scores, set(tokens))
        scores[seen] = numpy.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)


def _ends_with(history: list[int], tokens: Sequence[int]) -> bool:
    return not tokens or history[-len(tokens) :] == list(tokens)


def _followers(text: Sequence[int], history: list[int], size: int) -> list[int]:
    """The tokens after which `history` would end with a run of `size` tokens from `text`."""
    if size < 1 or len(history) < size - 1:
        return []
    before = history[len(history) - size + 1 :]
    ends = range(size - 1, len(text))
    return [text[end] for end in ends if text[end - size + 1 : end] == before]
