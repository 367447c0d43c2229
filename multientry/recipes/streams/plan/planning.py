"""Turning the recordings of a model into stages, a call at a time."""

import contextlib
from typing import Any

import torch
from attrs import evolve, frozen

from multientry.recipes.streams.observe.recording import Call, Operand, writes
from multientry.recipes.streams.observe.trials import Trials
from multientry.recipes.streams.plan import moves, upsampling
from multientry.recipes.streams.plan.attention import FUSED, add_attention
from multientry.recipes.streams.plan.framewise import add_framewise
from multientry.recipes.streams.plan.moves import Move
from multientry.recipes.streams.plan.positions import add_positions
from multientry.recipes.streams.plan.tracks import Stages, Track, track_of
from multientry.recipes.streams.runtime.chunks import Ref
from multientry.recipes.streams.runtime.clocks import Clock, Timing
from multientry.recipes.streams.runtime.stages import Apply, Recurrence
from multientry.recipes.streams.runtime.stream import Output, Stream
from multientry.recipes.streams.trees import leaves_of
from multientry.state.errors import Error

_RULES = moves.RULES | upsampling.RULES
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@frozen(eq=False)
class Plan:
    """`clocks` counts the frames of each tensor that streams.

    A signal of `shortest` frames gives each of them one. Past `longest`, a table of positions ends.
    """

    stream: Stream
    clocks: dict[Operand, Clock]
    shortest: int
    longest: float


def plan(trials: Trials, axis: int) -> Plan | None:
    """None if the model returns no signal."""
    first = trials.main.signal
    signal = Ref(first.shape, first.dtype, axis)
    planner = _Planner(trials, {first: track_of(signal, Timing())})
    for call in trials.main.calls:
        if call.is_signal:
            planner.add(call)
        elif any(operand.is_signal for operand in call.operands):
            planner.add_factory(call)
    outputs = planner.outputs(trials.main.result)
    if outputs is None:
        return None
    stages = planner.stages
    stream = Stream(
        stages.named,
        signal,
        outputs,
        shortest=stages.shortest,
        reflected=stages.reflected,
        equal=tuple(stages.equal),
    )
    return Plan(stream, planner.clocks(), stages.shortest, stages.longest)


class _Planner:
    """A tensor that cannot stream has an Error for a track, raised if a result depends on it."""

    def __init__(self, trials: Trials, tracks: dict[Operand, Track | Error]) -> None:
        self.stages = Stages()
        self._trials, self._tracks = trials, tracks
        self._final_states: set[Operand] = set()
        # The calls that made each tensor with two time axes, such as attention's scores.
        self._scores: dict[Operand, list[Call]] = {}

    def add(self, call: Call) -> None:
        try:
            self._tracks.update(zip(call.results, self._planned(call), strict=True))
        except Error as error:
            # A write may reach a result through another view of the same memory.
            if writes(call.name) and isinstance(self._tracks.get(call.operands[0]), Track):
                raise
            self._tracks.update(dict.fromkeys(call.results, error))

    def add_factory(self, call: Call) -> None:
        """`zeros_like(x)` keeps pace with `x`. If it cannot, its readers see it as a constant."""
        with contextlib.suppress(Error):
            self._tracks.update(zip(call.results, self._planned(call), strict=True))

    def clocks(self) -> dict[Operand, Clock]:
        tracks = self._tracks.items()
        return {operand: track.whole for operand, track in tracks if isinstance(track, Track)}

    def outputs(self, result: Any, path: tuple[Any, ...] = ()) -> Any:
        """The result without recurrent layers' final states, which the program keeps itself."""
        if isinstance(result, dict):
            named = {key: self.outputs(value, (*path, key)) for key, value in result.items()}
            return {key: value for key, value in named.items() if value is not None} or None
        if isinstance(result, tuple):
            found = [self.outputs(value, (*path, at)) for at, value in enumerate(result)]
            kept = [output for output in found if output is not None]
            return kept[0] if len(kept) == 1 else tuple(kept) or None
        if result is None or not result.is_signal or result in self._final_states:
            return None
        track = self.stages.windowed(self._unfolded(result, result.maker))
        return Output(track.ref, track.timing, path)

    def _track(self, operand: Operand, reader: Call) -> Track:
        """Tensors that do not follow from the signal are planned only once a stream needs them."""
        if operand not in self._tracks:
            maker, inputs = operand.maker, operand.maker.operands if operand.maker else ()
            if maker and any(self._is_stream(each) and not each.is_signal for each in inputs):
                self.add(maker)
            else:
                peers = [track for track in self._tracks.values() if isinstance(track, Track)]
                found = add_positions(operand, reader, peers, self._trials, self.stages)
                self._tracks[operand] = found
        track = self._tracks[operand]
        if isinstance(track, Error):
            raise track
        return track

    def _is_stream(self, operand: Operand) -> bool:
        return operand.is_signal or bool(self._trials.time_axes(operand))

    def _unfolded(self, operand: Operand, reader: Call) -> Track:
        track = self._track(operand, reader)
        if track.ref.folds > 1:
            raise reader.refusal(
                "its time axis is joined to an earlier axis", "Reshape it to keep the two apart."
            )
        return track

    def _planned(self, call: Call) -> list[Any]:
        def track(operand: Operand) -> Track:
            return self._track(operand, call)

        earlier = [c for operand in call.operands for c in self._scores.get(operand, ())]
        calls = [*dict.fromkeys(earlier), call]
        if call.is_signal and all(len(self._trials.time_axes(r)) == 2 for r in call.results):
            self._scores |= dict.fromkeys(call.results, calls)
            refusal = call.refusal(
                f"{call.name} pairs each frame with every other", "Do not return attention weights."
            )
            return [refusal] * len(call.results)
        # Each of the calls that are known by name works on its first stream.
        streams = [o for o in call.operands if o.is_signal] or call.operands[:1]
        subject = streams[0]
        if earlier or (call.name == FUSED and track(subject).ref.axis == len(subject.shape) - 2):
            return [add_attention(calls, track, self._trials, self.stages)]
        is_first = subject is call.operands[0] and bool(call.arguments[0])
        if call.name in _RULES and len(streams) == 1 and (is_first or "cat" in call.name):
            if self._is_stream(subject) and (moved := self._moved(call, subject)):
                return [moved]
        elif call.name in _RECURRENT and track(subject).ref.axis == int(call.arguments[0][-1]):
            return self._recurrent(call, subject)
        elif call.name == "cumsum" and (total := self._running_total(call, subject)):
            return [total]
        return add_framewise(call, track, self._trials, self.stages)

    def _recurrent(self, call: Call, source: Operand) -> list[Any]:
        (_, *others), _ = self._trials.arguments(call)
        if others[-2]:
            raise call.refusal("it is bidirectional", "Use bidirectional=False.")
        if leaves_of(Operand, others):
            raise call.refusal(
                "its initial state depends on the signal", "Start it from zeros, or a parameter."
            )
        track = self.stages.windowed(self._unfolded(source, call))
        result, *final = call.results
        ref = Ref(result.shape, result.dtype, track.ref.axis)
        self.stages.add(Recurrence(call.function, (track.ref, *others), ref, track.timing))
        self._final_states.update(final)
        refusal = call.refusal(
            "the model reads its final state, which needs the whole signal",
            "Use the layer's output, which has every frame.",
        )
        return [track_of(ref, track.timing), *[refusal] * len(final)]

    def _running_total(self, call: Call, source: Operand) -> Track | None:
        result, axis = call.results[0], self._track(source, call).ref.axis
        if call.named(dim=None)["dim"] % len(source.shape) != axis:
            return None
        track = self.stages.windowed(self._unfolded(source, call))
        ref = Ref(result.shape, result.dtype, axis)
        # Eager sums in double precision too.
        total = ref.blank(1).to(torch.float64 if ref.dtype.is_floating_point else ref.dtype)
        self.stages.add(Recurrence(_cumsum, (track.ref, total, axis, ref.dtype), ref, track.timing))
        return track_of(ref, track.timing)

    def _moved(self, call: Call, subject: Operand) -> Track | None:
        """None if the call does nothing along time, whatever the signal's length."""
        track, at = self._track(subject, call), call.operands.index(subject)
        axis, known = track.ref.axis, {}

        def moves_by_length() -> dict[int, list[Move]]:
            for length, twin in self._trials.twins(call).items():
                if length not in known:
                    found = twin and _RULES[call.name](twin, twin.operands[at].shape, axis)
                    known[length] = found or []
            return known

        self._trials.record_around(track.whole)
        if not any(moves_by_length().values()):
            return None
        track = self._unfolded(subject, call)
        varies = call.refusal(
            f"what {call.name} adds or cuts depends on the signal's length",
            "Pad with F.pad, and cut, by fixed amounts or at the end to a whole number of blocks.",
        )
        for index, move in enumerate(next(filter(None, known.values()))):

            def ends(index: int = index, move: Move = move, track: Any = track) -> dict[int, int]:
                found = {}
                for length, all_moves in moves_by_length().items():
                    twin = all_moves[index] if index < len(all_moves) else Move()
                    if twin != move:
                        raise varies
                    found[length] = track.whole.at(length) if twin.end is None else twin.end
                return found

            end = self._trials.clock(ends, track.whole)
            if end is None:
                raise varies
            # Only a recording in which the call pads shows what it pads with.
            widest = max(known, key=lambda n: (ends()[n] - track.whole.at(n), bool(known[n])))
            fill = known[widest][index].fill if known[widest] else move.fill
            track = self._slid(call, self.stages.resized(track, move.left, end, fill), move)
        return track

    def _slid(self, call: Call, track: Track, move: Move) -> Track:
        self._trials.need_frames(call, track.whole.windowed(move.span, move.step))
        # Padding at the start waits for the next window, whose buffer then starts out filled.
        slides = move.step > 1 or (move.rest is not None and call.name != "pad")
        if slides or track.padding <= 0:
            track = self.stages.windowed(track, move.span, move.step)
        if move.rest is None:
            return track
        function, args, kwargs = move.rest
        one, two = (
            function(track.ref.blank(frames), *args, **kwargs)
            for frames in (move.span, move.span + move.step)
        )
        axis = next(axis for axis in range(one.dim()) if one.shape[axis] != two.shape[axis])
        ref, gain = Ref(tuple(one.shape), one.dtype, axis), one.shape[axis]
        self.stages.add(Apply(function, ((track.ref, *args), kwargs), [ref], track.timing))
        return evolve(
            track, ref=ref, timing=track.timing.times(gain), whole=track.whole.times(gain)
        )


def _cumsum(x: torch.Tensor, total: torch.Tensor, axis: int, dtype: torch.dtype) -> Any:
    sums = x.to(total.dtype).cumsum(axis) + total
    return sums.to(dtype), sums.narrow(axis, sums.shape[axis] - 1, 1)
