"""The formula that the plan gives for each size of each tensor."""

from fractions import Fraction

import z3

from multientry.recipes.streams.observe.recording import Call, Operand
from multientry.recipes.streams.observe.trials import Trials
from multientry.recipes.streams.proof.formulas import Formula, frames_of
from multientry.recipes.streams.runtime.clocks import Clock

# By axis, for the axes that vary. None stands for a size that has no formula.
Sizes = dict[int, Formula | None]


class PlannedSizes:
    """`clocks` has the clock of each stream in the main recording."""

    def __init__(self, trials: Trials, clocks: dict[Operand, Clock]) -> None:
        self._trials = trials
        self._clocks = clocks
        self._formulas = {clock: frames_of(clock) for clock in dict.fromkeys(clocks.values())}
        self.calls = {call.key: call for call in trials.main.calls}
        self._sizes: dict[Operand, Sizes] = {}

    def of(self, operand: Operand) -> Sizes:
        if operand not in self._sizes:
            twins = self._trials.twins(operand).items()
            shapes = {length: twin.shape for length, twin in twins if twin}
            found: Sizes = {}
            for axis in range(len(operand.shape)):
                sizes = {n: shape[axis] for n, shape in shapes.items() if axis < len(shape)}
                if len(set(sizes.values())) > 1:
                    found[axis] = self._fitted(sizes, operand)
            self._sizes[operand] = found
        return self._sizes[operand]

    def of_results(self, call: Call) -> list[Sizes] | None:
        """For a call of any recording. None if the main one has no such call."""
        twin = self.calls.get(call.key)
        if twin is None or len(twin.results) != len(call.results):
            return None
        return [self.of(result) for result in twin.results]

    def _fitted(self, sizes: dict[int, int], operand: Operand) -> Formula | None:
        """A tensor that is no stream, such as a mask, keeps pace with one that is."""
        own = [self._clocks[operand]] if operand in self._clocks else []
        short, long = min(sizes), max(sizes)
        for clock in [*own, *self._formulas]:
            if clock.at(long) == clock.at(short):
                continue
            scale = Fraction(sizes[long] - sizes[short], clock.at(long) - clock.at(short))
            extra = sizes[short] - scale * clock.at(short)
            is_whole = scale.denominator == 1
            if is_whole and all(scale * clock.at(n) + extra == size for n, size in sizes.items()):
                return z3.simplify(int(scale) * self._formulas[clock] + int(extra))
        return None
