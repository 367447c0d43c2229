"""Running calls in the interpreter, with a record of each step, within a budget."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from attrs import define, evolve, field, frozen
from torch import Tensor

from multientry.lowering.capture.model.eager import Arguments
from multientry.lowering.capture.model.eager_log import EagerLog
from multientry.lowering.ir.graph import Function, Node, Op, pruned, values, walk
from multientry.lowering.ir.interpreter import Scope
from multientry.sessions.results import assembler
from multientry.state.manifest import Manifest
from multientry.verification.calls import Call
from multientry.verification.comparison import Difference, named_leaves
from multientry.verification.logs import Log
from multientry.verification.programs import InInterpreter
from multientry.verification.replay import Diverged, Replay

# The limits of the search for a line: its thread's time, and the tensors of one call.
SECONDS = 90
INTERMEDIATE_BYTES = 2**30


class OverBudget(Exception):
    """It is no `Error`, so that nothing takes it for a refusal."""


@define
class Budget:
    _start: float = field(factory=time.thread_time)
    _kept: int = 0

    def spend(self, nbytes: int = 0) -> None:
        self._kept += nbytes
        if self._kept > INTERMEDIATE_BYTES:
            raise OverBudget(f"one call computes more than {INTERMEDIATE_BYTES:,} bytes")
        if time.thread_time() - self._start > SECONDS:
            raise OverBudget(f"it took more than {SECONDS} seconds")

    def start_call(self) -> None:
        self._kept = 0


@frozen(eq=False)
class Step:
    """A node that ran. `scope` holds its operands and its results."""

    node: Node
    scope: Scope


@frozen(eq=False)
class Interpreted:
    """How the interpreter first departed from eager, if it did, and the last call that it ran."""

    failure: Diverged | None
    function: Function
    steps: list[Step]

    def log(self) -> Log:
        return [(s.node.line, s.scope[v]) for s in self.steps for v in values(s.node.results)]


def interpreted(
    replay: Replay, graphs: Mapping[str, Function], calls: Sequence[Call], budget: Budget
) -> Interpreted:
    """Replays the calls with these graphs in place of the file's methods."""
    manifest, steps = replay.program.manifest, list[Step]()

    def watch(node: Node, scope: Scope) -> None:
        steps.append(Step(node, scope))
        made = () if node.op is Op.VIEW or node.blocks else values(node.results)
        budget.spend(sum(scope[value].nbytes for value in made))

    class Recorded(InInterpreter):
        def call(self, method: str, arguments: Arguments) -> Any:
            steps.clear()
            budget.start_call()
            return super().call(method, arguments)

    program = Recorded(manifest, graphs, watch)
    failure = Replay(program, replay.eager, replay.tolerance, replay.watcher).failure_of(calls)
    return Interpreted(failure, graphs[(failure.calls if failure else calls)[-1].method], steps)


def eager_log(replay: Replay, calls: Sequence[Call], budget: Budget) -> Log:
    """What the last of the calls computes in eager."""
    log: Log = []

    def note(line: str, tensor: Tensor) -> None:
        budget.spend(tensor.nbytes)
        log.append((line, tensor.clone(memory_format=torch.contiguous_format)))

    replay.eager.restart()
    for call in calls[:-1]:
        replay.eager.call(call)
    budget.start_call()
    replay.eager.call(calls[-1], observer=partial(EagerLog, note))
    return log


def leading_to(found: Sequence[Difference], run: Interpreted, manifest: Manifest) -> list[Step]:
    """The steps that the values which differ depend on, or all steps if that is not known."""
    body = run.function.body
    signature = manifest.public_methods()[run.function.name].signature
    stores = {node.args[0]: node.args[1] for node in body.nodes if node.op is Op.STORE}
    by_block = {target.names[0]: final for target, final in stores.items() if target.names}
    finals = {
        f"buffer {b.name}": by_block.get(manifest.blocks[b.block].name) for b in manifest.buffers
    }
    # Only a run tells which option of a choice holds, and then all steps count.
    with contextlib.suppress(TypeError):
        finals.update(named_leaves("result", assembler(signature.result)(body.results)))
    for (path, _), parameter in zip(signature.inputs(), body.parameters, strict=True):
        finals[f"argument {path}"] = stores.get(parameter)
    if not all(difference.where in finals for difference in found):
        return [step for step in run.steps if step.node.op is not Op.STORE]
    work = tuple(node for node in body.nodes if node.op is not Op.STORE)
    wanted = tuple(finals[difference.where] for difference in found)
    needed = set(walk(pruned(evolve(body, nodes=work, results=wanted))))
    return [step for step in run.steps if step.node in needed and step.node.check is None]
