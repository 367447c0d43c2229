"""Checking a program against eager PyTorch, on request here and after each export in `self_check`.

Calls: `scripts` has the user's, and `exploring` invents more from `sampling` and `watching`.
The two sides: `programs`, and `eager` with `draws` and `quantized`. `replay` keeps them in step.
The verdict: `comparison`, and `rounding`, which runs eager with `noise` and `choices`.
The line at fault: `locating`, with `steps`, `probes` and `logs`.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs
from attrs import frozen

from multientry.lowering.capture.model.attributes import Attributes
from multientry.lowering.capture.model.declarations import Declarations
from multientry.lowering.capture.model.eager import lent_to_eager
from multientry.lowering.ir.options import Options
from multientry.sessions.arguments import flattener
from multientry.sessions.session import load
from multientry.state.errors import Error
from multientry.state.manifest import RESET_STATE, Manifest
from multientry.verification.calls import Call
from multientry.verification.comparison import OUR_BACKENDS, Difference, default_tolerance
from multientry.verification.eager import Eager
from multientry.verification.exploring import Explorer
from multientry.verification.locating import locate
from multientry.verification.loss import Loss, loss_of
from multientry.verification.mismatch import Finding, Mismatch, mismatch
from multientry.verification.programs import InRuntime
from multientry.verification.quiet import quiet
from multientry.verification.replay import Diverged, Replay
from multientry.verification.scripts import example_of, scripted_calls
from multientry.verification.watching import Watcher

if TYPE_CHECKING:
    from multientry.builder import Builder

__all__ = ["Mismatch", "Report", "verify"]

# The first call of a method is dropped if it is still in a loop after this long.
_FIRST_CALL_SECONDS = 10


@frozen
class Report:
    """For each method, how many calls were compared, and how many eager rejected.

    `refused` counts those that the file alone refused, at a limit such as `max_length`.
    `loss` says what quantisation costs on the script, or else on the examples.
    """

    compared: dict[str, int]
    rejected: dict[str, int]
    rtol: float
    atol: float
    loss: Loss | None = None
    refused: dict[str, int] = attrs.Factory(dict)

    def __str__(self) -> str:
        counts = ", ".join(f"{name} {count}" for name, count in self.compared.items())
        text = f"{sum(self.compared.values())} calls match eager: {counts}."
        if self.refused:
            text += f" The file refused {sum(self.refused.values())} more at its own limits."
        return f"{text}\n{self.loss}" if self.loss else text


def verify(
    builder: "Builder",
    path: str | os.PathLike[str],
    *,
    script: Iterable[Sequence[Any] | Call] = (),
    seed: int = 0,
    sequences: int = 6,
    length: int = 32,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Replays calls on the file and in eager, and raises `Mismatch` at the first difference.

    `script` holds calls of your own, each as `(method, *arguments)`. Then come the examples and
    `sequences` seeded sequences of about `length` calls. With `sequences=0` only the script runs.
    """
    declarations = getattr(builder, "_declarations", None)
    if not isinstance(declarations, Declarations):
        raise Error(
            f"verify got a {type(builder).__name__}.", "Pass a Builder, then the file's path."
        )
    _check_options(seed=seed, sequences=sequences, length=length, rtol=rtol, atol=atol)
    program = InRuntime(load(path))
    name, manifest = os.fsdecode(path), program.manifest
    with quiet(), lent_to_eager(declarations) as attributes:
        if found := list(_interface_differences(declarations, attributes, manifest)):
            raise mismatch(name, Diverged((), found), Finding())
        calls = scripted_calls(script, manifest)
        if not calls and not sequences:
            raise Error(
                "With sequences=0 and no script there is nothing to verify.", "Pass either."
            )
        tolerance = default_tolerance(declarations, attributes, manifest)
        given: dict[str, Any] = {k: v for k, v in (("rtol", rtol), ("atol", atol)) if v is not None}
        if given:
            tolerance = attrs.evolve(tolerance, **given, noise_bits=0)
        eager = Eager(declarations, attributes, manifest, program.source)
        replay = Replay(program, eager, tolerance, Watcher(_FIRST_CALL_SECONDS))
        try:
            replay.run(calls)
            if sequences:
                Explorer(replay, declarations, attributes, seed).run(sequences, length)
            report = _report(replay, declarations, must_compare_all=sequences > 0)
            if not manifest.quantize:
                return report
            measured = [(call.method, *call.fresh_arguments()) for call in calls]
            loss = loss_of(declarations, attributes, manifest, eager.quantized, measured)
            return attrs.evolve(report, loss=loss)
        except Diverged as failure:
            shortest = replay.shortest(failure)
    # The search exports the model, which it can do only now that the model is as it was.
    tolerance = replay.tolerance
    del replay, eager
    # A file does not record how its partitioners were configured.
    backend = manifest.backend if manifest.backend in OUR_BACKENDS else "portable"
    quantize: Any = manifest.quantize if backend == "xnnpack" else None
    options = Options(backend, manifest.state, quantize)
    raise mismatch(name, shortest, locate(declarations, options, program, tolerance, shortest))


def _report(replay: Replay, declarations: Declarations, must_compare_all: bool) -> Report:
    methods = [entry.name for entry in declarations.entry_points]
    untried = [method for method in methods if not replay.compared[method]]
    if untried and must_compare_all:
        raise Error(
            f"verify could not compare {', '.join(untried)}: eager rejected every call, the last "
            f"with {replay.last_rejection[untried[0]]}.",
            "Pass script= a sequence that reaches it.",
        )
    compared = dict.fromkeys(methods, 0) | replay.compared
    rtol, atol = replay.tolerance.rtol, replay.tolerance.atol
    return Report(compared, dict(replay.rejected), rtol, atol, refused=dict(replay.refused))


def _check_options(**options: Any) -> None:
    for name, value in options.items():
        is_tolerance = name.endswith("tol")
        kind = int | float if is_tolerance else int
        if not (is_tolerance and value is None) and not (isinstance(value, kind) and value >= 0):
            what = "number" if is_tolerance else "whole number"
            raise Error(f"verify got {name}={value!r}.", f"Pass a {what} that is not negative.")


def _interface_differences(
    declarations: Declarations, attributes: Attributes, manifest: Manifest
) -> Iterator[Difference]:
    """What shows, with no call, that the file was not exported from these declarations."""
    methods = manifest.public_methods()
    del methods[RESET_STATE]
    for entry in declarations.entry_points:
        method = methods.pop(entry.name, None)
        if method is None:
            yield Difference(f"method {entry.name}", "the file does not have it.")
            continue
        example = example_of(entry)
        parameters = [parameter.name for parameter in method.signature.parameters]
        if parameters != list(example.arguments):
            detail = f"it takes {parameters} in the file, and {list(example.arguments)} in eager."
            yield Difference(f"method {entry.name}", detail)
            continue
        try:
            copies = Call(entry.name, example.args, example.kwargs).fresh_arguments()
            flattener(entry.name, method.signature)(*copies)
        except Error as error:
            detail = f"the file refuses its example. {error}"
            yield Difference(f"method {entry.name}", detail)
    for name in methods:
        yield Difference(f"method {name}", "the builder does not have it.")
    state = [b.name for b in manifest.buffers if b.name not in manifest.python.buffers]
    for name in state:
        if name not in attributes.tensors:
            yield Difference(f"buffer {name}", "the model does not have it.")
    for buffer in declarations.buffers:
        if buffer.name not in (*state, *manifest.python.variables):
            yield Difference(f"buffer {buffer.name}", "the file does not have it.")
