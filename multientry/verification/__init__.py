"""Checking a file against eager PyTorch."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch
from attrs import frozen

from multientry.builder import Builder
from multientry.lowering.capture.model.attributes import Attributes
from multientry.lowering.capture.model.declarations import Declarations
from multientry.sessions.arguments import flattener
from multientry.sessions.session import load
from multientry.state.errors import Error
from multientry.state.manifest import RESET_STATE, Manifest
from multientry.state.signature import TensorSpec, dtype_named
from multientry.verification.calls import Call
from multientry.verification.comparison import Difference, default_tolerance
from multientry.verification.eager import Eager, lent_to_eager
from multientry.verification.locating import locate
from multientry.verification.loss import Loss, loss_of
from multientry.verification.mismatch import Finding, Mismatch, mismatch
from multientry.verification.replay import Diverged, Replay
from multientry.verification.scripts import Explorer, example_of, scripted_calls

__all__ = ["Mismatch", "Report", "verify"]


@frozen
class Report:
    """For each method, how many calls were compared, and how many eager rejected.

    `loss` says what quantisation costs on the script, or else on the examples.
    """

    compared: dict[str, int]
    rejected: dict[str, int]
    rtol: float
    atol: float
    loss: Loss | None = None

    def __str__(self) -> str:
        counts = ", ".join(f"{name} {count}" for name, count in self.compared.items())
        text = f"{sum(self.compared.values())} calls match eager: {counts}."
        return f"{text}\n{self.loss}" if self.loss else text


def verify(
    builder: Builder,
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
    if not isinstance(builder, Builder):
        raise Error(
            f"verify got a {type(builder).__name__}.", "Pass a Builder, then the file's path."
        )
    _check_options(seed=seed, sequences=sequences, length=length, rtol=rtol, atol=atol)
    session = load(path)
    name, manifest, declarations = (
        os.fsdecode(path),
        session._runner.manifest,
        builder._declarations,
    )
    with lent_to_eager(declarations) as attributes:
        if found := list(_interface_differences(declarations, attributes, manifest)):
            raise mismatch(name, Diverged((), found), Finding())
        calls = scripted_calls(script, manifest)
        if not calls and not sequences:
            raise Error(
                "With sequences=0 and no script there is nothing to verify.", "Pass either."
            )
        is_quantized = bool(manifest.quantize or declarations.rounded)
        tolerance = default_tolerance(_dtypes(attributes, manifest), is_quantized)
        tolerance = attrs.evolve(tolerance, rounded=declarations.rounded)
        given: dict[str, Any] = {k: v for k, v in (("rtol", rtol), ("atol", atol)) if v is not None}
        if given:
            tolerance = attrs.evolve(tolerance, **given, allows_rounding=False)
        eager = Eager(declarations, attributes, manifest, session._runner.file.source)
        replay = Replay(session, eager, tolerance)
        try:
            replay.run(calls)
            if sequences:
                Explorer(replay, declarations, attributes, manifest, seed).run(sequences, length)
            report = _report(replay, declarations, must_compare_all=sequences > 0)
            if not manifest.quantize:
                return report
            measured = [(call.method, *call.fresh_arguments()) for call in calls]
            loss = loss_of(declarations, attributes, manifest, eager.mode, measured)
            return attrs.evolve(report, loss=loss)
        except Diverged as failure:
            shortest = replay.shortest(failure)
    # The search exports the model, which it can do only now that the model is as it was.
    del replay, eager
    raise mismatch(name, shortest, locate(builder, session, tolerance, shortest))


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
    return Report(compared, dict(replay.rejected), replay.tolerance.rtol, replay.tolerance.atol)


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


def _dtypes(attributes: Attributes, manifest: Manifest) -> set[torch.dtype]:
    signatures = [method.signature for method in manifest.methods]
    specs = [spec for s in signatures for _, spec in (*s.inputs(), *s.outputs())]
    passed = {dtype_named(spec.dtype) for spec in specs if isinstance(spec, TensorSpec)}
    return passed | {tensor.dtype for tensor in attributes.tensors.values()}
