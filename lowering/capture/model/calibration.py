"""The calls that a user gives for calibration: checking them, and running them in eager."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from multientry.lowering.capture.model.attributes import Attributes
from multientry.lowering.capture.model.declarations import Declarations
from multientry.lowering.capture.model.eager import EagerRunner, eager_settings
from multientry.lowering.capture.model.encoders import zeros_in_padded_rows
from multientry.state.errors import Error
from multientry.state.forms import PythonState
from multientry.state.manifest import RESET_STATE

# A method's name, its arguments and its keyword arguments.
Call = tuple[str, tuple[Any, ...], dict[str, Any]]


def calibration_calls(given: Any, declarations: Declarations) -> tuple[Call, ...]:
    remedy = 'Pass a list of calls, each a tuple such as ("step", x).'
    if not isinstance(given, Iterable) or isinstance(given, str | Tensor | Mapping):
        raise Error(f"calibration is a {type(given).__name__}.", remedy)
    names = [RESET_STATE, *(entry.name for entry in declarations.entry_points)]
    calls: list[Call] = []
    for number, call in enumerate(given):
        if not (isinstance(call, tuple | list) and call and isinstance(call[0], str)):
            raise Error(f"Calibration call {number} does not start with a method's name.", remedy)
        if call[0] not in names:
            raise Error(
                f"Calibration call {number} is to {call[0]!r}, which is not a method.",
                f"Call one of {', '.join(names)}.",
            )
        calls.append((call[0], tuple(call[1:]), {}))
    if not calls:
        raise Error("calibration holds no call.", remedy)
    return tuple(calls)


def run_calls(
    declarations: Declarations,
    attributes: Attributes,
    buffers: Iterable[str],
    python: PythonState,
    calls: Iterable[Call],
    weights: Mapping[str, Tensor] | None = None,
) -> Iterator[Any]:
    """The result of each call, which the next may change. `weights` stand in for the model's."""
    state = [name for name in buffers if name not in python.buffers]
    runner = EagerRunner(declarations, attributes, state, python.variables, weights)
    with eager_settings():
        try:
            runner.restart()
            for number, call in enumerate(calls):
                yield _result(runner, declarations.model, number, call)
        finally:
            attributes.restore()


def _result(runner: EagerRunner, model: nn.Module, number: int, call: Call) -> Any:
    name, args, kwargs = call
    try:
        result, _ = runner.call(name, (args, kwargs), partial(zeros_in_padded_rows, model))
    except Exception as error:
        raise Error(
            f"Call {number}, to {name}, fails in eager with {type(error).__name__}: {error}",
            "Pass calls that the methods accept in that order, with a reset where one is needed.",
        ) from error
    if runner.learners:
        raise Error(
            f"Call {number} is to {name}, which takes gradients. Calibration has none.",
            "Call a method that only runs the layers, such as one that predicts.",
        )
    return result
