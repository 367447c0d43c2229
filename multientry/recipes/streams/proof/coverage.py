"""Finding each path that a model takes, and comparing it with the stages."""

import math
import traceback
from collections.abc import Callable
from typing import Any

import torch
import z3
from torch import nn

from multientry.lowering.upstream.pytrees import pytree
from multientry.notes import note
from multientry.recipes.streams.eager_check import agrees_on
from multientry.recipes.streams.observe.recording import (
    RESIZING,
    Call,
    Operand,
    Recording,
    line_at,
    record,
    users_place,
)
from multientry.recipes.streams.observe.trials import REJECTIONS, Trials, same
from multientry.recipes.streams.plan.attention import FUSED
from multientry.recipes.streams.plan.planning import Plan
from multientry.recipes.streams.proof.builtins import followable_copy
from multientry.recipes.streams.proof.claims import add_claims
from multientry.recipes.streams.proof.following import Follower, LeftThePlan
from multientry.recipes.streams.proof.formulas import LENGTH, Formula, at_length, frames_of
from multientry.recipes.streams.proof.paths import ENDLESS, MOST_PATHS, Lengths, Path, Place
from multientry.recipes.streams.proof.sizes import PlannedSizes
from multientry.state.errors import Error

# The model is not run on a signal for which one of its tensors would have more elements.
_MOST_ELEMENTS = 2**26
_ALIKE = "Treat signals of all lengths alike, or wrap the model so that it never takes this branch."


def prove_for_all_lengths(
    model: nn.Module, plan: Plan, signal_of: Callable[[int], torch.Tensor], trials: Trials
) -> None:
    """Refuses the model, or has the stream refuse the lengths that could not be checked."""
    _Search(model, plan, signal_of, trials).run()


class _Search:
    def __init__(
        self, model: nn.Module, plan: Plan, signal_of: Callable[[int], torch.Tensor], trials: Trials
    ) -> None:
        self._model = model
        self._stream = plan.stream
        self._signal_of = signal_of
        self._trials = trials
        self._sizes = PlannedSizes(trials, plan.clocks)
        self._period = math.lcm(*(clock.period for clock in plan.clocks.values()))
        self._domain = z3.And(
            max(plan.shortest, self._stream.shortest) <= LENGTH,
            min(plan.longest, ENDLESS) >= LENGTH,
            *(frames_of(first) == frames_of(second) for first, second in self._stream.equal),
        )
        self._main = self._new_path(trials.length)

    def run(self) -> None:
        self._follow(self._main)
        left = Lengths(self._domain, z3.Not(self._main.formula))
        for _ in range(MOST_PATHS):
            length = left.least()
            if length is None:
                return
            if length > self._trials.long and self._elements(length) > _MOST_ELEMENTS:
                self._stream.limit = length - 1
                note(
                    f"The file will take signals of up to {length - 1:,} frames. On longer ones, "
                    f"{self._main.model_name} may do otherwise, at {line_at(self._fork(length))}"
                )
                return
            left.narrow(z3.Not(z3.Or(length == LENGTH, self._checked(length))))
        raise self._main.refusal("it takes too many paths by the length", self._fork(length))  # type: ignore[arg-type]

    def _checked(self, length: int) -> Formula:
        """Checks the path that this length is on, and gives its lengths."""
        path = self._new_path(length)
        try:
            recording = record(self._model, self._signal_of(length))
        except REJECTIONS:
            return self._rejected(path)
        is_short = length < self._trials.length
        differing = self._differing_call(recording)
        if differing and not (is_short and self._has_shortcuts(differing)):
            raise self._differs(length, differing)
        tried = {length}
        try:
            if differing:
                raise LeftThePlan(differing)
            self._follow(path)
            # What starts at a position may show only some frames after it.
            later = length + self._trials.length
            if not is_short and path.may_meet(later == LENGTH):
                tried.add(later)
        except LeftThePlan as left:
            if not is_short:
                raise self._differs(length, left.call) from None
            self._narrow_to_main_answers(path)
            last = path.greatest(self._trials.length)
            tried |= {last, (length + last) // 2}
        for each in sorted(tried):
            if agrees_on(self._model, self._stream, self._signal_of(each)) is False:
                if each >= self._stream.reflected:
                    raise self._differs(each, None)
                # A model may have a way of its own with signals that are too short to reflect.
                self._stream.shortest = self._stream.reflected
                return self._stream.reflected > LENGTH
        return path.formula

    def _follow(self, path: Path) -> None:
        follower = self._follower(path)
        try:
            recording = self._record(follower)
        except (*REJECTIONS, AttributeError) as error:
            raise path.refusal(
                f"its use of the signal's length cannot be followed ({error})", _place_of(error)
            ) from error
        for number, place in enumerate(follower.open_questions):
            if not self._only_raises(path.length, number):
                raise path.refusal(
                    "it branches on values that follow from the length", place, _ALIKE
                )
        add_claims(recording, follower, self._sizes)

    def _only_raises(self, length: int, question: int) -> bool:
        """Whether the other answer to a question is an error at once, as with an `assert`."""
        follower = self._follower(self._new_path(length), question)
        try:
            self._record(follower)
        except REJECTIONS:
            return not any(call.is_signal for call in follower.calls[follower.calls_before_flip :])
        except (LeftThePlan, Error):
            pass
        return False

    def _rejected(self, path: Path) -> Formula:
        """The lengths that the model rejects as it does this one."""
        follower = self._follower(path)
        try:
            self._record(follower)
        except LeftThePlan:
            return z3.BoolVal(False)
        except REJECTIONS:
            if follower.is_in_call:
                # The model asked nothing, and an operator found that its sizes do not fit.
                is_long = path.length >= self._trials.length
                path.assume(
                    (LENGTH - path.length) % self._period == 0 if is_long else path.length == LENGTH
                )
        if Lengths(self._domain, path.length <= LENGTH).all_meet(path.formula):
            self._stream.limit = path.length - 1
        return path.formula

    def _differing_call(self, recording: Recording) -> Call | None:
        """A call on the signal that the plan lacks, needs, or has with other constants."""
        calls = {call.key: call for call in recording.calls}
        for call in recording.calls:
            if call.is_signal and call.key not in self._sizes.calls:
                return call
        for call in self._trials.main.calls:
            is_fixed = call.is_signal and call.name not in RESIZING
            if is_fixed and not (
                call.key in calls and self._has_constants_of(call, calls[call.key])
            ):
                return call
        return None

    def _has_constants_of(self, planned: Call, call: Call) -> bool:
        twins = [twin for twin in self._trials.twins(planned).values() if twin]
        mine, *theirs = (pytree.tree_leaves(each.arguments) for each in (call, *twins))
        if len(mine) != len(theirs[0]):
            return False
        return all(
            _is_same(leaf, first) or not all(_is_same(other, first) for other in others)
            for leaf, first, *others in zip(mine, *theirs, strict=False)
        )

    def _has_shortcuts(self, call: Call) -> bool:
        """Short signals may be padded further, and attention may leave out a mask that is open."""
        return call.name in RESIZING or any(c.name == FUSED for c in self._trials.main.calls)

    def _narrow_to_main_answers(self, path: Path) -> None:
        """To the short lengths at which the main path's questions have the answers of this one."""
        path.assume(self._trials.length > LENGTH)
        for condition in self._main.conditions:
            holds = z3.is_true(at_length(condition.formula, path.length))
            path.decide(condition.formula, holds)

    def _differs(self, length: int, call: Call | None) -> Error:
        cause = f"it treats {length:,} frames otherwise than {self._main.length:,}"
        return self._main.refusal(cause, self._fork(length) or (call and call.place), _ALIKE)

    def _fork(self, length: int) -> Place | None:
        """The line at which this length leaves the main path."""
        for condition in self._main.conditions:
            if not z3.is_true(at_length(condition.formula, length)):
                return condition.place
        return None

    def _elements(self, length: int) -> int:
        """Of the model's largest tensor."""

        def count(operand: Operand) -> int:
            growth = (length / self._trials.length) ** len(self._trials.time_axes(operand))
            return int(math.prod(operand.shape) * growth)

        return max(count(result) for call in self._trials.main.calls for result in call.results)

    def _new_path(self, length: int) -> Path:
        return Path(type(self._model).__name__, length, z3.Or(self._domain, length == LENGTH))

    def _follower(self, path: Path, flipped: int = -1) -> Follower:
        return Follower(path, self._sizes, self._stream.signal.axis, flipped)

    def _record(self, follower: Follower) -> Recording:
        signal = self._signal_of(follower.path.length)
        return record(followable_copy(self._model), signal, follower)


def _is_same(first: Any, second: Any) -> bool:
    if not (isinstance(first, Operand) and isinstance(second, Operand)):
        return repr(first) == repr(second)
    if first.is_signal or second.is_signal:
        return first.is_signal == second.is_signal
    return first.dtype == second.dtype and same(first.value, second.value)


def _place_of(error: Exception) -> Place:
    return users_place(reversed(list(traceback.walk_tb(error.__traceback__))))
