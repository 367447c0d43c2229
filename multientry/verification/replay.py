"""Running calls on a session and in eager side by side, and shortening a sequence that differs."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from multientry.lowering.capture.model.trees import flatten
from multientry.sessions.binding import captured_log
from multientry.sessions.parameters import binder
from multientry.sessions.session import Session
from multientry.state.errors import Error
from multientry.verification.calls import Arguments, Call
from multientry.verification.comparison import Difference, Tolerance, differences
from multientry.verification.eager import Eager
from multientry.verification.rounding import Rounding

# How many sequences are tried, shortest first, after no more calls can be dropped.
_SEARCHED = 100


class Diverged(Exception):
    def __init__(self, calls: Sequence[Call], found: Sequence[Difference]) -> None:
        self.calls, self.found = tuple(calls), tuple(found)


class Replay:
    """A session and eager, in step. A method that finds a difference raises `Diverged`.

    `call_file` runs a call on the session's state. Replace it to run the calls another way.
    """

    def __init__(self, session: Session, eager: Eager, tolerance: Tolerance) -> None:
        self.session, self.eager, self.tolerance = session, eager, tolerance
        self.call_file: Callable[[str, Arguments], Any] = self._call_session
        self._signatures = {m.name: m.signature for m in session._runner.manifest.methods}
        self._loaded = session.snapshot()
        self._calls: list[Call] = []
        self._rounding = Rounding(eager, self._signatures)
        self.compared: Counter[str] = Counter()
        self.rejected: Counter[str] = Counter()
        self.last_rejection: dict[str, str] = {}

    def run(self, calls: Iterable[Call]) -> None:
        self.restart()
        for call in calls:
            self.step(call)

    def restart(self) -> None:
        self.session.restore(self._loaded)
        self.eager.restart()
        self._calls = []
        self._rounding = Rounding(self.eager, self._signatures)
        self._expect_none(self._state_differences())

    def step(self, call: Call, rejects_nan: bool = False) -> bool:
        """Makes a call on both sides. If eager rejects it, returns False and changes neither."""
        before, nans = self.eager.checkpoint(), _nans(self.eager.state()) if rejects_nan else 0
        theirs = call.fresh_arguments()
        try:
            expected = self.eager.call(call.method, *theirs)
            if rejects_nan and _nans([expected, theirs, self.eager.state()]) > nans:
                raise ArithmeticError("the result is not a number")
        except Exception as error:
            self.eager.install(before)
            if call.scripted:
                self._expect_refusal(call, error)
            self.rejected[call.method] += 1
            self.last_rejection[call.method] = _summary(error)
            return False
        self._calls.append(call)
        ours = call.fresh_arguments()
        try:
            actual = self.call_file(call.method, ours)
        except Error as error:
            if self.eager.is_past_max_length():
                self.eager.install(before)
                self._calls.pop()
                return False
            detail = f"eager accepts it, but the file does not. {error}"
            raise Diverged(self._calls, [Difference("the call", detail, error.line)]) from None
        found = [*self._state_differences()]
        found += differences("result", actual, expected, self.tolerance)
        found += self._argument_differences(call.method, ours, theirs)
        if not self._is_rounding(found):
            self._expect_none(found)
        self.compared[call.method] += 1
        return True

    def shortest(self, failure: Diverged) -> Diverged:
        """The shortest failing sequence found among the subsequences of this one."""
        whole, size = failure.calls, len(failure.calls) // 2
        while size:
            calls = failure.calls
            # The last call is the one that shows the difference.
            starts = range(0, len(calls) - 1, size)
            candidates = (calls[:i] + calls[min(i + size, len(calls) - 1) :] for i in starts)
            shorter = _first(self.failure_of, candidates)
            failure, size = shorter or failure, size if shorter else size // 2
        lengths = range(1, len(failure.calls))
        searched = itertools.chain.from_iterable(itertools.combinations(whole, n) for n in lengths)
        return _first(self.failure_of, itertools.islice(searched, _SEARCHED)) or failure

    def failure_of(self, calls: Sequence[Call]) -> Diverged | None:
        try:
            self.run(calls)
        except Diverged as failure:
            return failure
        return None

    def _call_session(self, method: str, arguments: Arguments) -> Any:
        args, kwargs = arguments
        with captured_log():
            return self.session.call(method, *args, **kwargs)

    def _expect_refusal(self, call: Call, error: Exception) -> None:
        try:
            self.call_file(call.method, call.fresh_arguments())
            detail = f"the file accepts it, but eager does not ({_summary(error)})."
            found = [Difference("the call", detail)]
        except Error:
            found = [*self._state_differences()]
            if self._is_rounding(found):
                return
        if found:
            raise Diverged([*self._calls, call], found)

    def _state_differences(self) -> Iterator[Difference]:
        actual = self.session.state._live()
        for name, tensor in self.eager.state().items():
            if name not in actual:  # No call reads it in this form of the state.
                continue
            pair = actual[name], tensor
            if name in self.tolerance.rounded:
                pair = pair[0].float(), pair[1].float()
            yield from differences(f"buffer {name}", *pair, self.tolerance)
        for name in self.eager.stray_writes():
            yield Difference(f"buffer {name}", "eager changes it, but it is not state in the file.")

    def _argument_differences(
        self, method: str, ours: Arguments, theirs: Arguments
    ) -> Iterator[Difference]:
        signature = self._signatures[method]
        parameters, bind = signature.parameters, binder(method, signature)
        for parameter, actual, eager in zip(parameters, bind(*ours), bind(*theirs), strict=True):
            yield from differences(f"argument {parameter.name}", actual, eager, self.tolerance)

    def _is_rounding(self, found: Sequence[Difference]) -> bool:
        return self.tolerance.allows_rounding and self._rounding.explains(found, self._calls)

    def _expect_none(self, found: Iterable[Difference]) -> None:
        if listed := list(found):
            raise Diverged(self._calls, listed)


def _first(
    attempt: Callable[[Sequence[Call]], Diverged | None], candidates: Iterator[Sequence[Call]]
) -> Diverged | None:
    return next(filter(None, map(attempt, candidates)), None)


def _nans(tree: Any) -> int:
    tensors = [leaf for leaf in flatten(tree) if isinstance(leaf, torch.Tensor)]
    return sum(int(torch.count_nonzero(tensor != tensor)) for tensor in tensors)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(". ")
