"""Where a method's time goes, on the real runtime.

events    reading the runtime's record of a call
steps     giving each event its line, and judging its speed
report    the tables, and the trace for Perfetto
command   `multientry profile`, which makes up the arguments
"""

import math
import time
from typing import Any

import torch

from multientry.profiling.events import recorded_call
from multientry.profiling.report import Profile
from multientry.profiling.steps import steps_of
from multientry.sessions import binding
from multientry.sessions.methods import Blocks
from multientry.sessions.runner import Runner
from multientry.sessions.session import Session
from multientry.sessions.snapshots import copy_blocks
from multientry.state.errors import Error

__all__ = ["Profile", "profile"]

# Rounds go on until they have taken this long, within these bounds on their number.
_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 1.0, 3, 30


def profile(session: Session, method: str, /, *args: Any, **kwargs: Any) -> Profile:
    """Times a call from the session's present state. The session and the arguments do not change.

    print(multientry.profile(session, "step", torch.ones(1, 64)))
    """
    if not isinstance(session, Session):
        raise Error(f"profile got a {type(session).__name__}.", "Pass what multientry.load gives.")
    runner = session._runner
    if not isinstance(method, str) or method not in runner.manifest.public_methods():
        raise session._unknown(method)
    plain, traced = (Runner(runner.file, runner.manifest, each) for each in (False, True))
    blocks = {each: each.new_blocks() for each in (plain, traced)}
    for own in blocks.values():
        _copy_state(session, own)
    writes = bool(runner.manifest.public_methods()[method].writes)

    def timed(each: Runner) -> float:
        if writes:
            _copy_state(session, blocks[each])
        copies = binding.map_tensors(torch.clone, (args, kwargs))
        start = time.perf_counter()
        each.calls[method](blocks[each], *copies)
        return time.perf_counter() - start

    # The quickest call is the one that other processes disturbed least.
    seconds, quickest, start = math.inf, (math.inf, b""), time.perf_counter()
    for finished in range(_MOST_ROUNDS):
        if finished >= _FEWEST_ROUNDS and time.perf_counter() > start + _SECONDS:
            break
        # The first call of a pair finds the processor's cache filled by the other copy.
        seconds = min(seconds, timed(plain), timed(plain))
        timed(traced)
        quickest = min(quickest, (timed(traced), binding.take_events(traced.program)))
    call = recorded_call(quickest[1])
    outside = max(quickest[0] - call.seconds, 0)
    steps, has_lines = steps_of(runner.file, method, call, seconds - outside)
    return Profile(method, seconds, binding.thread_count(), outside, steps, has_lines)


def _copy_state(session: Session, blocks: Blocks) -> None:
    with session._runner.lock:
        copy_blocks(session._blocks, blocks)
