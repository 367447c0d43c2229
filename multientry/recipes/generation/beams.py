"""Beam search over one session, with transformers' length penalty and stopping.

The prompt's rows and the encoder's output stay where they are. Each beam keeps only the rows of its
own tokens, and they are copied into the cache for its next step.
"""

from typing import Any

import numpy
import torch
from attrs import frozen

from multientry.recipes.generation.rules import Rules, Scores, log_softmax
from multientry.state.errors import Error

_ROWS = "cache.layers."
_OF_THE_ENCODER = "cache.cross."


@frozen(eq=False)
class _Beam:
    """`score` is the log-probability of `tokens`. `logits` and `state` are those after them."""

    score: float
    tokens: list[int]
    logits: Scores
    state: dict[str, torch.Tensor]


def search(session: Any, logits: Scores, history: list[int], rules: Rules, width: int) -> list[int]:
    """The best reply. The session is left as it was."""
    before = session.snapshot()
    try:
        return _Search(session, history, rules, width).run(logits)
    finally:
        session.restore(before)


class _Search:
    def __init__(self, session: Any, history: list[int], rules: Rules, width: int) -> None:
        self._session, self._history, self._rules, self._width = session, history, rules, width
        self._views = {
            name: view
            for name, view in session.state._live().items()
            if name.startswith("cache.") and not name.startswith(_OF_THE_ENCODER)
        }
        self._length_penalty = rules.settings.get("length_penalty", 1.0)
        # The best replies that have ended, each with its score divided by the length penalty.
        self._finished: list[tuple[float, list[int]]] = []

    def run(self, logits: Scores) -> list[int]:
        beams = [_Beam(0, [], logits, self._saved(0))]
        for length in range(1, int(self._rules.limit) + 1):
            going_on = []
            for rank, (score, beam, token) in enumerate(self._candidates(beams)):
                if token not in self._rules.ends and length < self._rules.limit:
                    going_on.append((score, beam, token))
                elif rank < self._width:
                    self._finish(score / length**self._length_penalty, [*beam.tokens, token])
            if not going_on or self._is_settled(going_on[0][0], length):
                break
            beams = [self._extended(*each) for each in going_on[: self._width]]
        if not self._finished:
            raise Error("No token has a finite score.", "Check the model's weights and settings.")
        return self._finished[0][1]

    def _candidates(self, beams: list[_Beam]) -> list[tuple[float, _Beam, int]]:
        """The best next tokens of all beams: so many that enough go on, whichever of them end."""
        position = self._rules.start + len(beams[0].tokens)
        rows = [
            self._rules(log_softmax(beam.logits), self._history + beam.tokens, position)
            + numpy.float32(beam.score)
            for beam in beams
        ]
        scores, vocabulary = torch.from_numpy(numpy.concatenate(rows)), len(rows[0])
        count = max(2, 1 + len(self._rules.ends)) * self._width
        best = scores.topk(min(count, len(scores)))
        return [
            (score, beams[index // vocabulary], index % vocabulary)
            for score, index in zip(best.values.tolist(), best.indices.tolist(), strict=True)
            if score > -torch.inf
        ]

    def _finish(self, score: float, tokens: list[int]) -> None:
        self._finished.append((score, tokens))
        self._finished.sort(key=lambda reply: -reply[0])
        del self._finished[self._width :]

    def _is_settled(self, best_score: float, length: int) -> bool:
        """Whether the best beam that goes on is not expected to beat a reply that has ended."""
        if len(self._finished) < self._width:
            return False
        early_stopping = self._rules.settings.get("early_stopping", False)
        may_gain_by_length = early_stopping == "never" and self._length_penalty > 0
        best_length = self._rules.limit if may_gain_by_length else length
        hope = best_score / best_length**self._length_penalty
        return early_stopping is True or hope <= self._finished[-1][0]

    def _extended(self, score: float, beam: _Beam, token: int) -> _Beam:
        for name, view in self._views.items():
            if name.startswith(_ROWS):
                view.index_copy_(2, self._rows(view, len(beam.tokens)), beam.state[name])
            else:
                view.copy_(beam.state[name])
        logits = self._session.step(torch.tensor([[token]]))[0].numpy()
        return _Beam(score, [*beam.tokens, token], logits, self._saved(len(beam.tokens) + 1))

    def _saved(self, count: int) -> dict[str, torch.Tensor]:
        return {
            name: view.index_select(2, self._rows(view, count))
            if name.startswith(_ROWS)
            else view.clone()
            for name, view in self._views.items()
        }

    def _rows(self, view: torch.Tensor, count: int) -> torch.Tensor:
        """Those of the reply's first `count` tokens. In a ring they wrap round."""
        length = view.shape[2]
        return (self._rules.start + torch.arange(min(count, length))) % length
