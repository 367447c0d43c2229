"""A Python loop whose end is known only at run time, as a loop in the file."""

from collections.abc import Callable
from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from multientry.lowering.capture.branches.merging import Merger, Unmergeable, assign
from multientry.lowering.capture.model.attributes import Place
from multientry.lowering.capture.model.containers import ABSENT
from multientry.lowering.capture.model.structure import Pieces, put_together
from multientry.lowering.capture.tensors.recorder import Memory, View
from multientry.lowering.ir.graph import Body, Op, Value
from multientry.lowering.ir.sizes import plain


def run_loop(
    turn: Callable[[], bool], new_merger: Callable[[], Merger], longest: int | None
) -> bool:
    """Takes turns until one does not know whether another follows, and traces the rest as one.

    `longest` bounds the tensors that grow from turn to turn. Returns whether that worked.
    """
    while (again := new_merger().run(turn)) is True:
        pass
    try:
        if again is not False:
            _Loop(new_merger, turn, longest).write(again)
    except Exception:  # The turns are then traced one by one, which shows any real error again.
        return False
    return True


class _Loop:
    """Each trace of the body shows more that the loop has to carry, until one shows nothing new."""

    def __init__(
        self, new_merger: Callable[[], Merger], turn: Callable[[], bool], longest: int | None
    ) -> None:
        self._new_merger, self._turn, self._longest = new_merger, turn, longest
        self._outer = new_merger()
        self._recorder, self._scope = self._outer.recorder, self._outer.scope
        self._places: list[Place] = []
        self._dropped: dict[Place, Any] = {}
        self._memories: list[Memory] = []
        # The dimensions that change, each as the number of its leaf and its own.
        self._growing: set[tuple[int, int]] = set()

    def write(self, again: Any) -> None:
        recorder, start = self._recorder, self._recorder.checkpoint()
        while not self._attempt(again):
            self._scope.restore()
            recorder.resume(start)

    def _attempt(self, enters: Any) -> bool:
        recorder, writer, outer = self._recorder, self._recorder.writer, self._outer
        start, line = recorder.checkpoint(), writer.line
        before = {place: place[0].old(place[1]) for place in self._places}
        _, (entry, _) = outer.alike(before, before)
        leaves = _leaves(entry)
        first = [*map(outer.value_of, leaves), *map(recorder.current, self._memories)]
        parameters = [self._parameter(number, value) for number, value in enumerate(first)]
        origins, highs = self._origins(leaves), self._at_the_end(first, enters)
        flag = writer.full((), plain(enters), torch.bool)
        with recorder.block() as nodes:
            self._enter(entry, parameters, origins)
            again = self._new_merger().run(self._turn)
            last = self._last(before, start.versions)
            if last is None:
                return False
            results = [*map(outer.value_of, last), *map(recorder.current, self._memories)]
            if not self._fit(results, parameters):
                return False
            origins = [a + b for a, b in zip(origins, self._origins(last), strict=True)]
            highs = list(map(max, highs, self._at_the_end(results, again)))
            again = writer.full((), plain(again), torch.bool)
        stale, writer.line = recorder.copies.stale, line
        self._scope.restore()
        recorder.resume(start)
        finals = [evolve(parameter) for parameter in parameters]
        body = Body(tuple(nodes), (again, *results), tuple(parameters))
        writer.node(Op.LOOP, [flag, *first], finals, blocks=(body,))
        self._enter(entry, finals, origins)
        recorder.copies.stale = stale
        for (number, dim), high in zip(sorted(self._growing), highs, strict=True):
            if isinstance(high, int):
                recorder.symbols.facts += ((finals[number].shape[dim] <= high, True),)
        return True

    def _parameter(self, number: int, first: Value) -> Value:
        shape = list(first.shape)
        for dim in (dim for own, dim in self._growing if own == number):
            high = max(self._longest or 0, self._recorder.writer.ranges.upper(shape[dim]))
            shape[dim] = plain(self._recorder.symbols.run_time_size(0, high))
        return Value(first.dtype, tuple(shape))

    def _enter(self, entry: Pieces, values: list[Value], origins: list[list[View]]) -> None:
        """Gives the variables and the memories these values."""
        for number, dim in sorted(self._growing):
            self._recorder.writer.node(Op.SIZE, [values[number], dim], [values[number].shape[dim]])
        leaves = list(map(self._outer.leaf_of, values, _leaves(entry), origins))
        count = len(entry.numbers)
        built = put_together(entry.skeleton, leaves[:count], leaves[count:])
        assign(dict(zip(self._places, built, strict=True)) | self._dropped)
        self._recorder.versions.update(zip(self._memories, values[len(leaves) :], strict=True))

    def _last(self, before: dict[Place, Any], versions: dict[Memory, Value]) -> list[Any] | None:
        """The leaves that the turn left, or None if it changed more than the loop carries."""
        edits = {p: value for p, value in self._scope.edits().items() if p not in self._dropped}
        found = {place: place[0].old(place[1]) for place in edits}
        places, (_, last) = self._outer.alike(before | found, before | edits)
        local = set(self._recorder.made[self._outer.first_local :])
        written = self._recorder.versions.items()
        memories = [m for m, now in written if m not in local and now is not versions.get(m)]
        if places == self._places and set(memories) <= set(self._memories):
            if dropped := edits.keys() - places:
                self._dropped |= dict.fromkeys(dropped, ABSENT)
                return None
            return _leaves(last)
        self._dropped |= dict.fromkeys(edits.keys() - places, ABSENT)
        self._places, self._growing = places, set()
        self._memories = list(dict.fromkeys(self._memories + memories))
        return None

    def _fit(self, results: list[Value], parameters: list[Value]) -> bool:
        """Whether the results have the shapes of the parameters, apart from sizes that grow."""
        writer, known = self._recorder.writer, len(self._growing)
        for number, (result, parameter) in enumerate(zip(results, parameters, strict=True)):
            for dim, (size, own) in enumerate(zip(result.shape, parameter.shape, strict=True)):
                if (number, dim) in self._growing:
                    self._bound(size, writer.ranges.upper(own))
                elif size != own:
                    self._growing.add((number, dim))
        return len(self._growing) == known

    def _bound(self, size: Any, high: int) -> None:
        symbols = self._recorder.symbols
        if not symbols.solver.decided(plain(size <= high), symbols.facts):
            if self._longest is None:
                raise Unmergeable
            symbols.writer.require(size <= high, f"a tensor would grow past max_length={high}")

    def _at_the_end(self, values: list[Value], again: Any) -> list[Any]:
        """How large each size that changes can be, where no other turn follows."""
        symbols = self._recorder.symbols
        facts = (*symbols.facts, (plain(again), False))
        return [
            symbols.solver.largest(values[n].shape[dim], facts) for n, dim in sorted(self._growing)
        ]

    def _origins(self, leaves: list[Any]) -> list[list[View]]:
        recorder = self._recorder
        return [[recorder.view_of(leaf)] if isinstance(leaf, Tensor) else [] for leaf in leaves]


def _leaves(pieces: Pieces) -> list[Any]:
    return [leaf for _, leaf in pieces.numbers + pieces.tensors]
