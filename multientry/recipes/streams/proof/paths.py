"""Sets of lengths, as conditions on the signal's length."""

import bisect
from typing import Any

import z3
from attrs import frozen

from multientry.recipes.streams.observe.recording import refusal_at, users_place
from multientry.recipes.streams.proof.formulas import LENGTH, Formula, at_length
from multientry.state.errors import Error

Place = tuple[str, int]
# No stream gets this long: it is 180 years of sound at 48 kHz.
ENDLESS = 2**48
MOST_PATHS = 256
# In z3's own units of work, which do not depend on the machine.
_EFFORT = 20_000_000
_KEEP_SIZES = (
    "Use the length only to pad, cut and reshape, with whole-number arithmetic or math.ceil. "
    "Keep it out of NumPy, loops and the keys of a cache."
)


@frozen(eq=False)
class Condition:
    """Something that holds of the length, and the line that depends on it."""

    formula: Formula
    place: Place


class Lengths:
    """The lengths that meet all of some conditions."""

    def __init__(self, *conditions: Formula) -> None:
        self._solver = z3.Solver()
        self._solver.set("rlimit", _EFFORT)
        self._solver.add(*conditions)

    def narrow(self, condition: Formula) -> None:
        self._solver.add(condition)

    def may_meet(self, *conditions: Formula) -> bool:
        """False only if that is proved."""
        self._solver.push()
        self._solver.add(*conditions)
        answer = self._solver.check()
        self._solver.pop()
        return answer != z3.unsat

    def all_meet(self, condition: Formula) -> bool:
        return z3.is_true(z3.simplify(condition)) or not self.may_meet(z3.Not(condition))

    def least(self) -> int | None:
        if not self.may_meet():
            return None
        high = 64
        while not self.may_meet(high >= LENGTH):
            high *= 16
        return bisect.bisect_left(range(high), True, key=lambda n: self.may_meet(n >= LENGTH))

    def greatest(self, bound: int) -> int:
        """The greatest one below `bound`."""
        below = bound > LENGTH
        return bisect.bisect_left(
            range(bound), True, key=lambda n: not self.may_meet(below, n < LENGTH)
        )


class Path(Lengths):
    """The lengths at which the model does what it does at `length`, as far as it has run."""

    def __init__(self, model_name: str, length: int, domain: Formula) -> None:
        super().__init__(domain)
        self.model_name = model_name
        self.length = length
        self.conditions: list[Condition] = []
        self._known: dict[int, Formula] = {}

    @property
    def formula(self) -> Formula:
        return z3.And([condition.formula for condition in self.conditions])

    def assume(self, formula: Formula, place: Place | None = None) -> None:
        formula = z3.simplify(formula)
        if formula.get_id() in self._known:
            return
        self._known[formula.get_id()] = formula
        # Where a float rounds otherwise than the formula, only this one length is known.
        if not z3.is_true(at_length(formula, self.length)):
            formula = self.length == LENGTH
        if not self.all_meet(formula):
            self.conditions.append(Condition(formula, place or users_place()))
            self.narrow(formula)

    def decide(self, formula: Formula, holds: bool) -> bool:
        self.assume(formula if holds else z3.Not(formula))
        return holds

    def pin(self, formula: Formula, place: Place | None = None) -> None:
        """The model uses this number in a way that has no formula, so each value is a path."""
        value = at_length(formula, self.length)
        if self.may_meet(z3.Or(formula > value + MOST_PATHS, formula < value - MOST_PATHS)):
            raise self.refusal("what it computes depends on the signal's length", place)
        self.assume(formula == value, place)

    def refusal(self, cause: str, place: Any = None, remedy: str = _KEEP_SIZES) -> Error:
        return refusal_at(place or users_place(), self.model_name, cause, remedy)
