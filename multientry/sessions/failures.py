"""Telling why a call failed in the runtime, and what that has left of the state."""

import re
from typing import Any

from multientry.sessions.arguments import mutated_inputs
from multientry.sessions.methods import Blocks
from multientry.state.errors import Error, Refusal
from multientry.state.layout import WHOLE
from multientry.state.manifest import FAILED_CHECK, Manifest, Method
from multientry.terminal import printable

_RESET = "Call reset_state, or restore a snapshot."
_HALF_WRITTEN = "An earlier call failed, and left the state half written."
# ExecuTorch's codes, as its binding prints them. A method that has loaded gives InvalidProgram only
# at the limit on instructions.
_INVALID_STATE, _INVALID_PROGRAM = "0x2", "0x23"


def is_whole(blocks: Blocks) -> bool:
    return blocks[-1].item() == WHOLE


def require_whole(blocks: Blocks) -> None:
    if not is_whole(blocks):
        raise Error(_HALF_WRITTEN, _RESET)


def call_failure(
    method: Method, manifest: Manifest, loaded: dict[str, Any], blocks: Blocks, error: RuntimeError
) -> Error:
    code = re.search(r"0x[0-9a-f]+|$", str(error))[0]  # type: ignore[index]
    if code == _INVALID_STATE and not is_whole(blocks):
        return Error(_HALF_WRITTEN, _RESET, method=method.name)
    number = int(loaded[FAILED_CHECK].call([])[0]) if method.checks else 0
    check = method.checks[number - 1] if 0 < number <= len(method.checks) else None
    # Before format version 3, methods did not keep the marker.
    is_unknown = manifest.version < 3 and method.writes and not check
    is_unchanged = is_whole(blocks) and not is_unknown
    state = "State is unchanged." if is_unchanged else f"State is half written. {_RESET}"
    if check:
        advice = " Pass other arguments, or reset the state if it is full." if is_unchanged else ""
        cause = f"refused the call: {printable(check.message)}"
        return Refusal(cause, state + advice, method=method.name, line=printable(check.line))
    inputs = method.signature.inputs()
    if names := ", ".join(inputs[index][0] for index in mutated_inputs(inputs)):
        state += f" These arguments may be partly written: {printable(names)}."
    if code == _INVALID_PROGRAM:
        cause = "ran for ten million instructions, at which ExecuTorch ends a call."
        advice = "Spread the turns of its loop over several calls."
        return Refusal(cause, f"{advice} {state}", method=method.name)
    return Error(f"A kernel failed in {method.name}: {printable(str(error))}.", state)
