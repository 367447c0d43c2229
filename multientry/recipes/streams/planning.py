"""Turning two recordings of a model, on signals of different lengths, into stages."""

import itertools
from typing import Any

from attrs import evolve, frozen
from torch import nn

from multientry.lowering.upstream.pytrees import pytree
from multientry.recipes.streams import framewise, windows
from multientry.recipes.streams.framewise import FRAMEWISE
from multientry.recipes.streams.recording import Call, Recording, Ref, refs_of
from multientry.recipes.streams.stages import Clock, Framewise, Output, Reach, Recurrence, Window
from multientry.state.errors import Error

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@frozen(eq=False)
class _Track:
    """How one of the model's tensors is streamed.

    `ref` names its frames, which come by `clock`. On a whole signal it has the length that
    `whole` gives. The two differ by the `padding` that `padder` put at the start, which waits
    for the next window, and by frames at the end that only the padding of `culprit` made possible.
    """

    ref: Ref
    axis: int
    clock: Clock
    whole: Clock
    padding: int = 0
    fill: float | None = 0.0
    padder: Call | None = None
    culprit: Call | None = None


def plan(short: Recording, long: Recording, axis: int, name: str) -> tuple[list[nn.Module], Any]:
    """The stages, and the model's result with an Output for each signal in it."""
    if [call.name for call in short.calls] != [call.name for call in long.calls]:
        raise Error(
            f"{name} cannot stream: its Python code runs differently on a longer signal.",
            "Replace a loop over frames with nn.LSTM, nn.GRU or nn.RNN.",
        )
    planner = _Planner(short, long, axis)
    for call, twin in zip(short.calls, long.calls, strict=True):
        planner.add(call, twin)
    outputs = planner.outputs(short.result)
    if outputs is None:
        raise Error(
            f"{name} cannot stream: it returns no signal.", "Return the frames it computes."
        )
    return planner.stages, outputs


class _Planner:
    def __init__(self, short: Recording, long: Recording, axis: int) -> None:
        self.stages: list[nn.Module] = []
        self._short, self._long = short.tensors, long.tensors
        self._tracks = {Ref(0): _Track(Ref(0), axis, Clock(), Clock())}
        self._samples = {Ref(number): tensor for number, tensor in enumerate(short.tensors)}
        self._spare = map(Ref, itertools.count(len(short.tensors)))

    def add(self, call: Call, twin: Call) -> None:
        refs = refs_of(call.arguments)
        if any(ref not in self._tracks for ref in refs):
            raise call.refusal(
                "it reads a recurrent layer's final state, which needs the whole signal",
                "Use that layer's output, which has every frame.",
            )
        first, axis = refs[0].number, self._tracks[refs[0]].axis
        motion = windows.motion(call, self._short[first].shape, axis)
        if call.name in _RECURRENT:
            self._add_recurrence(call)
        elif motion is None:
            self._add_framewise(call, twin)
        else:
            other = windows.motion(twin, self._long[first].shape, axis)
            if other is None or motion != other:
                raise call.refusal(
                    f"what {call.name} adds or cuts depends on the signal's length",
                    "Pad and cut by fixed amounts.",
                )
            self._add_motion(call, self._tracks[refs[0]], motion)

    def outputs(self, result: Any) -> Any:
        """The result without recurrent layers' final states, which the program keeps itself."""
        if isinstance(result, Ref) and result in self._tracks:
            track = self._settled(self._tracks[result])
            if track.whole != track.clock:
                assert track.culprit is not None
                raise track.culprit.refusal(
                    "its padding on the right makes it look ahead", windows.PAD_LEFT
                )
            return Output(result, track.ref, track.axis, track.clock)
        if isinstance(result, dict):
            named = {key: self.outputs(value) for key, value in result.items()}
            return {key: value for key, value in named.items() if value is not None} or None
        if isinstance(result, tuple | list):
            kept = [output for output in map(self.outputs, result) if output is not None]
            return kept[0] if len(kept) == 1 else tuple(kept) or None
        return None

    def _add_recurrence(self, call: Call) -> None:
        source, *others = call.arguments[0]
        *_, bidirectional, batch_first = others
        if bidirectional:
            raise call.refusal("it is bidirectional", "Use bidirectional=False.")
        track = self._settled(self._tracks[source])
        if refs_of(others) or track.axis != int(batch_first):
            raise call.refusal(
                "it does not run along time from a fixed state",
                "Check its batch_first, and the recipe's time_dim.",
            )
        result = call.results[0]
        self.stages.append(Recurrence(call.function, (track.ref, *others), result, track.clock))
        self._tracks[result] = evolve(track, ref=result)

    def _add_framewise(self, call: Call, twin: Call) -> None:
        tracks = {ref: self._settled(self._tracks[ref]) for ref in refs_of(call.arguments)}
        first = next(iter(tracks))
        axes = [self._time_axis(ref) for ref in call.results]
        mixes = call.refusal(f"{call.name} mixes frames, or changes their number", FRAMEWISE)
        if -1 in axes or len({track.whole for track in tracks.values()}) > 1:
            raise mixes
        short, long = (run[first.number].shape for run in (self._short, self._long))
        lengths = (short[tracks[first].axis], long[tracks[first].axis])
        arguments = framewise.with_lengths(call, twin, lengths)
        inputs = {ref: (self._samples[ref], track.axis) for ref, track in tracks.items()}
        if not framewise.is_framewise(call.function, arguments, inputs, axes):
            raise mixes
        # Branches that meet wait for the slowest.
        slowest = min(tracks.values(), key=lambda track: track.clock.offset)
        aligned = {
            ref: self._window(track, Reach(), slowest.clock) for ref, track in tracks.items()
        }
        arguments = pytree.tree_map_only(Ref, lambda ref: aligned[ref].ref, arguments)
        self.stages.append(Framewise(call.function, arguments, call.results, slowest.clock))
        for ref, axis in zip(call.results, axes, strict=True):
            self._tracks[ref] = evolve(slowest, ref=ref, axis=axis)

    def _add_motion(self, call: Call, track: _Track, motion: windows.Motion) -> None:
        if motion.left > 0 and track.padding and track.fill != motion.fill:
            raise call.refusal("it pads what is already padded with another value", "Pad once.")
        if motion.left > 0:
            track = evolve(track, fill=motion.fill, padder=call)
        if motion.right > 0 and track.whole == track.clock.padded(track.padding):
            track = evolve(track, culprit=call)
        whole = track.whole.padded(motion.left + motion.right)
        track = evolve(track, padding=track.padding + motion.left, whole=whole)
        slides = motion.step > 1 or (motion.rest is not None and call.name != "pad")
        if slides or track.padding <= 0:
            track = self._taken(track, motion.span, motion.step)
        (result,) = call.results
        if motion.rest is not None:
            function, args, kwargs = motion.rest
            self.stages.append(
                Framewise(function, ((track.ref, *args), kwargs), (result,), track.clock)
            )
            track = evolve(track, ref=result)
        self._tracks[result] = track

    def _settled(self, track: _Track) -> _Track:
        return self._taken(track, 1, 1)

    def _taken(self, track: _Track, span: int, step: int) -> _Track:
        """The track after a window has passed over it and its padding."""
        whole = track.whole.windowed(span, step)
        earliest = track.clock.padded(track.padding).windowed(span, step)
        clock = Clock(whole.stride, min(whole.offset, earliest.offset))
        if clock.offset >= clock.stride:
            assert track.padder is not None
            raise track.padder.refusal(
                "its padding would give frames before any signal came",
                "Pad by at most (kernel_size - 1) * dilation, right before the convolution.",
            )
        reach = Reach(span, step, track.padding, track.fill)
        return evolve(self._window(track, reach, clock), whole=whole, padding=0, fill=0.0)

    def _window(self, track: _Track, reach: Reach, clock: Clock) -> _Track:
        if (reach.span, reach.step, reach.padding, clock) == (1, 1, 0, track.clock):
            return track
        ref, like = next(self._spare), self._samples[track.ref]
        self._samples[ref] = like
        self.stages.append(Window((track.ref, ref), (track.clock, clock), reach, like, track.axis))
        return evolve(track, ref=ref, clock=clock)

    def _time_axis(self, ref: Ref) -> int:
        """The one axis that grows with the signal, or -1."""
        short, long = self._short[ref.number].shape, self._long[ref.number].shape
        axes = [axis for axis, (a, b) in enumerate(zip(short, long, strict=False)) if a != b]
        return axes[0] if len(axes) == 1 and len(short) == len(long) else -1
