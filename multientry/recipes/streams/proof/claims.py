"""What must hold of a model's calls at every length of a path, for the stages to be right."""

from collections.abc import Iterator
from fractions import Fraction

import torch
import z3

from multientry.recipes.streams.observe.recording import RESIZING, Call, Operand, Recording, writes
from multientry.recipes.streams.proof import formulas
from multientry.recipes.streams.proof.following import Follower
from multientry.recipes.streams.proof.formulas import INDICES, LENGTH, OPERATIONS, Formula
from multientry.recipes.streams.proof.paths import Path
from multientry.recipes.streams.proof.sizes import PlannedSizes
from multientry.recipes.streams.trees import leaves_of

# A score this far below the others gets a weight of zero.
_CLOSED = -1000
# A multiple of every usual block, at which sizes are in proportion to their rates.
_FAR = 2**20 * 3**4 * 5**3 * 7**2


def add_claims(recording: Recording, follower: Follower, planned: PlannedSizes) -> None:
    """Narrows the path to the lengths at which each argument is as the plan takes it to be."""
    path = follower.path
    for call in _needed_calls(recording, follower):
        numbers = list(follower.numbers.get(call, ()))
        for operand in call.operands:
            if operand not in follower.elements:
                continue
            sizes = follower.sizes[operand]
            if len(sizes) == 2 and call.is_signal:
                _check_mask(call, operand, follower)
            elif not sizes:
                numbers.append(follower.elements[operand])
            elif call.name in RESIZING:
                numbers += [size for size in sizes.values() if size is not None]
        for formula in numbers:
            _claim_number(formula, call, follower)
    # A call that the model skips must be one that the plan has do nothing.
    made = {call.key for call in recording.calls}
    for call in planned.calls.values():
        if call.is_signal and call.key not in made:
            source = next(operand for operand in call.operands if operand.is_signal)
            pairs = zip(
                planned.of(source).values(), planned.of(call.results[0]).values(), strict=False
            )
            for before, after in pairs:
                if before is not None and after is not None:
                    path.assume(before == after, call.place)


def _needed_calls(recording: Recording, follower: Follower) -> list[Call]:
    """Those that results and sizes come from. Formulas already cover masks and single numbers."""
    needed = {*leaves_of(Operand, recording.result), *follower.measured}
    calls = []
    for call in reversed(recording.calls):
        is_write = call.is_signal and writes(call.name)
        results = [result for result in call.results if result in needed]
        if is_write or any(r.is_signal or len(follower.sizes.get(r, ())) == 1 for r in results):
            calls.append(call)
            needed.update(call.operands)
    return calls[::-1]


def _claim_number(formula: Formula, call: Call, follower: Follower) -> None:
    """A number is fixed, or says how long the call's result is. Otherwise each value is a path."""
    path = follower.path
    if _is_fixed(formula, path):
        return
    if not formulas.follows_from_length(formula):
        raise path.refusal(f"an argument of {call.name} depends on the signal's length", call.place)
    inputs, outputs = (
        [
            size
            for each in operands
            for size in follower.sizes.get(each, {}).values()
            if size is not None
        ]
        for operands in (call.operands, call.results)
    )
    if not any(_is_fixed(gap, path) for gap in _gaps(formula, inputs, outputs)):
        path.pin(formula, call.place)


def _gaps(number: Formula, inputs: list[Formula], outputs: list[Formula]) -> Iterator[Formula]:
    """For each way in which a number can set a size, the difference between the two."""
    for after in outputs:
        yield _in_proportion(number, after)
        for before in inputs:
            yield _in_proportion(after - number, before)
            yield after - OPERATIONS["minimum"](number, before)
    for before in inputs:
        yield _in_proportion(number, before)


def _in_proportion(first: Formula, second: Formula) -> Formula:
    def rise(formula: Formula) -> Fraction:
        change = formulas.at_length(formula, 2 * _FAR) - formulas.at_length(formula, _FAR)
        return z3.simplify(formulas.real(change)).as_fraction()

    scale = (rise(first) / (rise(second) or 1)).limit_denominator(2**16)
    return first * scale.denominator - second * scale.numerator


def _is_fixed(formula: Formula, path: Path) -> bool:
    return path.all_meet(formula == formulas.at_length(formula, path.length))


def _check_mask(call: Call, operand: Operand, follower: Follower) -> None:
    """The plan read the window from a mask of this size. It must be the same for any other."""
    path, mask = follower.path, follower.elements_of(operand)
    row, column = INDICES
    frames = min(operand.shape[axis] for axis in mask.sizes)
    here = z3.substitute(mask.formula, (LENGTH, z3.IntVal(path.length)))

    def by_distance(distance: Formula) -> Formula:
        behind, ahead = (OPERATIONS["maximum"](x, z3.IntVal(0)) for x in (distance, -distance))
        return z3.substitute(here, (row, behind), (column, ahead))

    claims = [mask.formula == by_distance(row - column)]
    corners = operand.value.movedim(list(mask.sizes), (-2, -1))
    for sign, corner in ((1, corners[..., -1, 0]), (-1, corners[..., 0, -1])):
        is_beyond = sign * (row - column) >= frames
        stays = mask.formula == by_distance(z3.IntVal(sign * (frames - 1)))
        if operand.dtype == torch.bool or bool(((corner == 0) | (corner == 1)).all()):
            claims.append(z3.Implies(is_beyond, stays))
        elif bool((corner <= _CLOSED).all()):
            claims.append(z3.Implies(is_beyond, z3.Or(stays, mask.formula <= _CLOSED)))
    if not all(path.all_meet(z3.Implies(mask.inside, claim)) for claim in claims):
        raise path.refusal(
            "its mask may open another window later in a long signal",
            call.place,
            "Make the mask from the distances between torch.arange(frames), or with triu and tril.",
        )
