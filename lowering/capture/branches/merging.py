"""Merging the paths through a region of Python code, so that what follows it is traced once."""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import sympy
import torch
from attrs import frozen
from torch import Tensor

from multientry.lowering.capture.branches.paths import (
    Failure,
    Fork,
    Path,
    Paths,
    outcomes_of,
)
from multientry.lowering.capture.model import containers
from multientry.lowering.capture.model.attributes import Attributes, Holder, Place
from multientry.lowering.capture.model.containers import ABSENT
from multientry.lowering.capture.model.stand_in import is_a
from multientry.lowering.capture.model.structure import (
    DTYPES,
    ConstantLeaf,
    Pieces,
    UnstorableObject,
    constant_leaf,
    kind_of,
    put_together,
    take_apart,
)
from multientry.lowering.capture.python.errors import is_caught, is_eagers
from multientry.lowering.capture.python.numbers import public, raw
from multientry.lowering.capture.python.stacking import Stack, as_stack
from multientry.lowering.capture.python.syntax import Region
from multientry.lowering.capture.python.tracer import internal
from multientry.lowering.capture.tensors.copies import CopyNoticed
from multientry.lowering.capture.tensors.recorder import Checkpoint, Recorder, View
from multientry.lowering.capture.tensors.symbols import CallRefused
from multientry.lowering.ir.graph import Body, Node, Op, Value
from multientry.lowering.ir.sizes import interval, plain


class Unmergeable(Exception):
    """The paths differ in more than their numbers and their tensors."""


@frozen(eq=False)
class Outcome:
    """What a region returned, and the new value at each place that it assigned."""

    result: Any
    edits: dict[Place, Any]


class Merger:
    """Runs one region, once. `doubts` gets the kinds of error that this merge could cause later."""

    def __init__(
        self,
        recorder: Recorder,
        paths: Paths,
        scope: Attributes,
        region: Region,
        lasting: Attributes,
    ) -> None:
        self._lasting = lasting
        self.recorder, self.scope, self.region, self._paths = recorder, scope, region, paths
        self.first_local = len(recorder.made)
        self.doubts: set[type[Exception]] = set()

    def run(self, code: Callable[[], Any]) -> Any:
        start, runs = self.recorder.checkpoint(), 0

        def attempt() -> Outcome | Failure:
            nonlocal runs
            runs += 1
            try:
                return Outcome(code(), internal(self.scope.edits)())
            except (CallRefused, Exception) as error:
                if runs == 1 or not (isinstance(error, CallRefused) or is_eagers(error)):
                    raise
                if is_caught(type(error)):
                    self._give_up("an error leaves it, and may be caught")
                return Failure(error)

        tree = self._paths.explore(attempt, self._undo)
        if isinstance(tree, Path):
            return tree.outcome.result
        if _fails(tree):
            raise next(outcomes_of(tree)).error
        try:
            end = internal(self._merged)(tree, start)
        except (Unmergeable, CopyNoticed):
            self._give_up("its paths leave different kinds of value")
        self.recorder.resume(end.checkpoint)
        assign(end.outcome.edits)
        return end.outcome.result

    @internal
    def _undo(self) -> None:
        self.scope.restore()
        if not all(map(_is_restored, self.scope.natives.values())):
            self._give_up("it changes an object that cannot be put back, such as an iterator")

    def _give_up(self, reason: str) -> NoReturn:
        where = f"the {self.region.kind} at line {self.region.line}"
        self._paths.knowledge.give_up([self.region], f"{where} is not merged, as {reason}")

    def alike(self, one: dict[Any, Any], other: dict[Any, Any]) -> tuple[list[Any], list[Pieces]]:
        """The keys that stay, and their values on both sides.

        A local variable that differs is most often a temporary one, so it is left out.
        """
        keys = [
            key
            for key in one
            if not self._is_local(key)
            or self._apart([one[key]]).skeleton == self._apart([other[key]]).skeleton
        ]
        sides = [self._apart([side[key] for key in keys]) for side in (one, other)]
        is_lost = any(isinstance(value, UnstorableObject) for _, value in sides[0].constants)
        if sides[0].skeleton != sides[1].skeleton or is_lost:
            raise Unmergeable
        self.doubts |= {NameError} if len(keys) < len(one) else set()
        return keys, sides

    def _is_local(self, place: Place | None) -> bool:
        cell = place and place[0].container
        return type(cell) is containers.Cell and id(cell.cell) not in self._lasting.met

    def _apart(self, values: list[Any]) -> Pieces:
        def keep(name: str, value: Any) -> ConstantLeaf | None:
            is_old = id(value) in self.scope.met and not isinstance(value, tuple | Tensor)
            return (
                constant_leaf(value)
                if is_old and not kind_of(value) and not isinstance(value, str)
                else None
            )

        return take_apart((("a variable", value) for value in values), keep)

    def _merged(self, tree: Path | Fork, start: Checkpoint) -> Path:
        if isinstance(tree, Path):
            return tree
        recorder, writer = self.recorder, self.recorder.writer
        for index, (_, side) in enumerate(tree.sides):
            if _fails(side):
                holds = tree.condition if index else ~tree.condition
                writer.node(Op.ASSERT, [holds], check=next(outcomes_of(side)).check)
                nodes, other = tree.sides[1 - index]
                writer.nodes.extend(nodes)
                return self._merged(other, start)
        blocks, ends = [], []
        for nodes, side in tree.sides:
            with writer.block() as block:
                block.extend(nodes)
                ends.append(self._merged(side, start))
            blocks.append(block)
        if any(end.checkpoint.repointed.keys() != start.repointed.keys() for end in ends):
            raise Unmergeable
        self._stack_lists(blocks, ends)
        before = {p: p[0].old(p[1]) for end in ends for p in end.outcome.edits}
        both = (before | end.outcome.edits | {None: end.outcome.result} for end in ends)
        keys, sides = self.alike(*both)
        local = set(recorder.made[self.first_local :])
        memories = [
            m for m in ends[0].checkpoint.versions | ends[1].checkpoint.versions if m not in local
        ]
        leaves = [[leaf for _, leaf in side.numbers + side.tensors] for side in sides]
        pairs = {tuple(map(id, pair)): pair for pair in zip(*leaves, strict=True) if _differ(*pair)}
        origins: dict[Any, list[View]] = defaultdict(list)
        values = []
        for index, (block, end) in enumerate(zip(blocks, ends, strict=True)):
            recorder.resume(end.checkpoint)
            with writer.block() as more:
                read = [self.value_of(pair[index]) for pair in pairs.values()]
                values.append(read + [recorder.versions.get(m, m.first) for m in memories])
            block.extend(more)
            for key, pair in pairs.items():
                if isinstance(pair[index], Tensor):
                    origins[key].append(recorder.view_of(pair[index]))
        recorder.resume(start)
        recorder.copies.stale = ends[0].checkpoint.stale | ends[1].checkpoint.stale
        writer.line = tree.line
        results = self._cond(tree.condition, blocks, list(zip(*values, strict=True)))
        recorder.versions.update(zip(memories, results[len(pairs) :], strict=True))
        made = {
            key: self._leaf(tree.condition, pair, value, origins[key])
            for (key, pair), value in zip(pairs.items(), results, strict=False)
        }
        merged = [made.get(tuple(map(id, pair)), pair[0]) for pair in zip(*leaves, strict=True)]
        count = len(sides[0].numbers)
        built = dict(
            zip(keys, put_together(sides[0].skeleton, merged[:count], merged[count:]), strict=True)
        )
        outcome = Outcome(built[None], {place: built.get(place, ABSENT) for place in before})
        return Path(outcome, recorder.checkpoint())

    def _stack_lists(self, blocks: list[list[Node]], ends: list[Path]) -> None:
        """A local list that the two sides leave at different lengths becomes a stack."""
        recorder = self.recorder
        for holder in self.scope.holders:
            place = holder.place
            if type(holder.container) is not list or not place or not self._is_local(place):
                continue
            lists = [end.outcome.edits.get(place, _items(holder, end)) for end in ends]
            lengths = {len(each) if type(each) is list else None for each in lists}
            if len(lengths) == 1 or self.scope.met[id(holder.container)] > 1:
                continue
            for index in sorted((0, 1), key=lambda i: type(lists[i]) is list and not lists[i]):
                recorder.resume(ends[index].checkpoint)
                with recorder.writer.block() as more:
                    stack = lists[index] = _as_stack(recorder, lists[index], lists[1 - index])
                blocks[index].extend(more)
                edits = {p: x for p, x in ends[index].outcome.edits.items() if p[0] is not holder}
                outcome = Outcome(ends[index].outcome.result, edits | {place: stack})
                ends[index] = Path(outcome, recorder.checkpoint())
            self.doubts.add(Exception)

    def _cond(self, condition: Any, blocks: list[list[Node]], pairs: list[Any]) -> list[Value]:
        symbols = self.recorder.symbols
        differing = list(dict.fromkeys(pair for pair in pairs if pair[0] is not pair[1]))
        bodies = [
            Body(tuple(b), tuple(pair[i] for pair in differing)) for i, b in enumerate(blocks)
        ]
        results = symbols.writer.cond(
            condition, bodies, lambda *r: plain(symbols.run_time_size(*r))
        )
        for result, (one, other) in zip(results, differing, strict=True):
            for size, *sides in zip(result.shape, one.shape, other.shape, strict=True):
                if size not in sides:
                    symbols.solver.choices[size] = (condition, *sides)
        chosen = dict(zip(differing, results, strict=True))
        return [chosen.get(pair, pair[0]) for pair in pairs]

    def value_of(self, leaf: Any) -> Value:
        kind = kind_of(leaf)
        return (
            self.recorder.writer.full((), plain(raw(leaf)), DTYPES[kind])
            if kind
            else self.recorder.read(leaf)
        )

    def leaf_of(self, value: Value, like: Any, origins: list[View]) -> Any:
        """A number or a tensor, as `like` is, which in eager may be any of `origins`."""
        if kind_of(like):
            self.doubts.add(Exception)
            return public(self.recorder.scalars.item(value))
        tensor = self.recorder.tensor(value)
        self.recorder.note_copy(tensor, origins, self.region)
        return tensor

    def _leaf(self, condition: Any, pair: Any, value: Value, origins: list[View]) -> Any:
        leaf, symbols = self.leaf_of(value, pair[0], origins), self.recorder.symbols
        if kind_of(leaf) == "int" and isinstance(symbol := plain(leaf), sympy.Symbol):
            lows, highs = zip(*map(symbols.writer.ranges.bounds, pair), strict=True)
            low, high = (
                x if isinstance(x, int) else s * math.inf
                for x, s in ((min(lows), -1), (max(highs), 1))
            )
            symbols.var_to_range[symbol] = interval(low, high)
            symbols.solver.choices[symbol] = (condition, *map(plain, pair))
        elif is_a(leaf, torch.SymBool):
            (symbol,) = plain(leaf).free_symbols
            symbols.solver.choices[symbol] = (
                condition,
                *(sympy.Piecewise((1, plain(x)), (0, True)) for x in pair),
            )
        return leaf


def assign(edits: dict[Place, Any]) -> None:
    by_holder: dict[Holder, dict[Any, Any]] = defaultdict(dict)
    for (holder, key), value in edits.items():
        by_holder[holder][key] = value
    for holder, changes in by_holder.items():
        containers.update(holder.container, changes)


def _items(holder: Holder, end: Path) -> list[Any]:
    edits = {key: value for (own, key), value in end.outcome.edits.items() if own is holder}
    return [item for _, item in sorted((holder.before | edits).items()) if item is not ABSENT]


def _as_stack(recorder: Recorder, items: Any, other: Any) -> Stack:
    """An empty list takes its kind of item from the other side."""
    if type(items) is list and not items and isinstance(other, Stack):
        empty = recorder.writer.full((0, *other.value.shape[1:]), 0, other.value.dtype)
        return type(other)(value=recorder.tensor(empty))
    stack = items if isinstance(items, Stack) else as_stack(recorder, items)
    if stack is None:
        raise Unmergeable
    return stack


def _differ(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor):
        return one is not other
    return repr(plain(one)) != repr(plain(other))


def _is_restored(native: Holder) -> bool:
    part = native.container
    return not native.changed(part) and (
        part.is_readable() or not is_a(part.item, Iterator) or is_a(part.item, io.IOBase)
    )


def _fails(tree: Path | Fork) -> bool:
    return all(isinstance(outcome, Failure) for outcome in outcomes_of(tree))
