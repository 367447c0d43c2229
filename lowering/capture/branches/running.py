"""One trace's answers to the rewritten code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from multientry.lowering.capture.branches.loops import run_loop
from multientry.lowering.capture.branches.merging import Merger
from multientry.lowering.capture.branches.paths import Paths
from multientry.lowering.capture.model.attributes import Attributes
from multientry.lowering.capture.model.bytecode import code_of
from multientry.lowering.capture.model.declarations import Declarations
from multientry.lowering.capture.model.interrupts import Outdated, Restart
from multientry.lowering.capture.model.knowledge import Knowledge
from multientry.lowering.capture.model.lines import current_place
from multientry.lowering.capture.python import errors
from multientry.lowering.capture.python.hooks import HOOKS
from multientry.lowering.capture.python.syntax import Region, definition_of
from multientry.lowering.capture.python.tracer import TRACER, internal
from multientry.lowering.capture.tensors.recorder import Recorder
from multientry.lowering.capture.tensors.reshapes import Reshapes


class Running:
    """The `Tracer` of one trace."""

    def __init__(
        self,
        recorder: Recorder,
        attributes: Attributes,
        knowledge: Knowledge,
        declarations: Declarations,
    ) -> None:
        self.recorder, self.symbols, self.reshapes = recorder, recorder.symbols, Reshapes(recorder)
        self.attributes, self.knowledge, self._declarations = attributes, knowledge, declarations
        self.paths = recorder.symbols.paths = Paths(recorder, knowledge)
        self.handlers: list[Callable[[type[Exception]], bool]] = []
        self.symbols.is_caught = errors.is_caught
        self._scopes: list[Attributes] = []
        self._doubts: list[tuple[Region, set[type[Exception]]]] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        token = TRACER.set(self)
        try:
            yield
        finally:
            TRACER.reset(token)

    def callee(self, function: Any) -> Any:
        return HOOKS.callee(function)

    def follow(self, function: Any) -> None:
        attributes, code = self.attributes, code_of(function)
        is_just_made = id(code) in attributes.code and definition_of(code) is None
        if id(function) in attributes.met or is_just_made:
            return
        count = len(attributes.tensors)
        self._declarations.reached[id(function)] = function
        for each in (attributes, *self._scopes):
            internal(each.watch)(function)
        if len(attributes.tensors) > count:
            raise Restart(f"{code.co_qualname} reaches more tensors", outdated=Outdated.MODEL)

    def shortcut(self) -> Region | None:
        region = Region(*current_place(), 0, "shortcut")
        return None if self.knowledge.is_plain or region in self.knowledge.given_up else region

    def run_region(self, run: Callable[[], tuple[str, Any]], region: Region) -> tuple[str, Any]:
        depth = len(self._scopes)

        @internal
        def new_merger() -> Merger:
            scope = (self._scopes[depth - 1] if depth else self.attributes).now([run])
            self._scopes[depth:] = [*self._scopes[depth : depth + 1], scope]
            merger = Merger(self.recorder, self.paths, scope, region, self.attributes)
            self._doubts.append((region, merger.doubts))
            return merger

        try:
            if region.kind != "loop":
                return new_merger().run(run)
            longest = self._declarations.bounds.get("*")
            if not run_loop(lambda: run()[0] == "end", new_merger, longest):
                self.knowledge.give_up([region], f"the loop at line {region.line} is unrolled")
            return "end", None
        finally:
            del self._scopes[depth:]

    def suspects(self, error: Exception) -> list[Any]:
        """The merges that may have caused this error."""
        for kind in type(error).__mro__:
            if found := [region for region, doubts in self._doubts if kind in doubts]:
                return found
        return []
