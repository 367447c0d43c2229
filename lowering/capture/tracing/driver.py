"""The one loop that traces again.

Whatever finds that the traces so far assumed too much adds to the `Knowledge` and raises `Restart`,
which says how much is out of date.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from multientry.lowering.capture.forms.inputs import Model
from multientry.lowering.capture.forms.variables import Variables
from multientry.lowering.capture.model.attributes import Attributes, lent
from multientry.lowering.capture.model.declarations import Declarations, MethodDeclaration
from multientry.lowering.capture.model.interrupts import (
    Outdated,
    Restart,
    deferring_ctrl_c,
    stop_for_ctrl_c,
)
from multientry.lowering.capture.model.knowledge import Knowledge
from multientry.lowering.capture.python.data.objects import HEAP, new_heap
from multientry.lowering.capture.python.implicit import detoured
from multientry.lowering.capture.tensors.sources import Sources
from multientry.lowering.capture.tracing.exploring import Exploration, Explored
from multientry.lowering.capture.tracing.retreats import refix, try_suspect
from multientry.lowering.ir.observers import dump_text
from multientry.state.errors import Error


def explore(
    declarations: Declarations,
    attributes: Attributes,
    declared: set[str],
    methods: Callable[[Model], Iterator[MethodDeclaration]],
    report: Callable[[str, str], None],
) -> tuple[Model, Explored]:
    """`declared` names the tensors that the user declared as state."""
    knowledge = Knowledge()
    restarts: list[Any] = []
    outdated, exploration = Outdated.MODEL, None
    with deferring_ctrl_c(), ExitStack() as outer, ExitStack() as walk:
        outer.callback(lambda: dump_text("restarts", lambda: _account(restarts, exploration)))
        outer.callback(lambda: attributes.extend(declarations.reached.values()))
        while True:
            stop_for_ctrl_c()
            if outdated is Outdated.MODEL:
                walk.close()
                found = (
                    _walked(attributes, declarations, knowledge, walk) if restarts else attributes
                )
                model = _model(declarations, found, knowledge, declared)
            if exploration is None or outdated in (Outdated.TRACES, Outdated.MODEL):
                exploration = Exploration(model, partial(methods, model), report)
            try:
                with detoured([*found.implicit, *knowledge.implicit.values()]):
                    return model, _finished(exploration, knowledge)
            except Restart as restart:
                restarts.append((restart.reason, restart.line, restart.outdated))
                outdated = restart.outdated


def _finished(exploration: Exploration, knowledge: Knowledge) -> Explored:
    try:
        explored = exploration.run()
    except Error:
        refix(knowledge)
        raise
    try_suspect(knowledge)
    return explored


def _walked(
    attributes: Attributes, declarations: Declarations, knowledge: Knowledge, stack: ExitStack
) -> Attributes:
    """A new walk over the model, in which each tensor that is untied has memory of its own."""
    knowledge.heap = new_heap(knowledge.pooled)
    functions = (*attributes.functions, *declarations.reached.values())
    tied = stack.enter_context(lent(attributes.model, functions))
    names = (name for group in knowledge.untied for name in group)
    tied.assign({name: tied.tensors[name].detach().clone() for name in names})
    found = stack.enter_context(lent(attributes.model, functions))
    found.add_root(HEAP, knowledge.heap)
    return found


def _model(
    declarations: Declarations, attributes: Attributes, knowledge: Knowledge, declared: set[str]
) -> Model:
    knowledge.forget_objects()
    sources = Sources(attributes.tensors)
    knowledge.written.update(sources.named(name).source for name in declared)
    return Model(declarations, attributes, knowledge, sources, Variables(attributes, knowledge))


def _account(restarts: list[tuple[str, str, Outdated]], exploration: Exploration | None) -> str:
    lines = []
    for number, (reason, line, outdated) in enumerate(restarts, 1):
        lines += [
            f"restart {number}, of {outdated.value}: {reason}",
            *[f"  at {line}"] * bool(line),
        ]
    for number, form in enumerate(exploration.forms.values() if exploration else ()):
        lines += [f"form {number}", *(f"  {line}" for line in form.described())]
    return "".join(f"{line}\n" for line in lines)
