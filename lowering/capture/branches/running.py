"""One trace's answer to the hooks of the rewritten code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from multientry.lowering.capture.branches.loops import run_loop
from multientry.lowering.capture.branches.merging import Merger
from multientry.lowering.capture.branches.paths import Paths, Regions
from multientry.lowering.capture.model.attributes import Attributes
from multientry.lowering.capture.model.caches import Caches
from multientry.lowering.capture.python.hooks import TRACER
from multientry.lowering.capture.python.syntax import Region
from multientry.lowering.capture.tensors.recorder import Recorder


class Running:
    """`longest` bounds a tensor that grows in a loop."""

    def __init__(
        self,
        recorder: Recorder,
        attributes: Attributes,
        caches: Caches,
        regions: Regions,
        longest: int | None,
    ) -> None:
        self.symbols, self.caches, self.attributes = recorder.symbols, caches, attributes
        self.paths = recorder.symbols.paths = Paths(recorder, regions)
        self.recorder, self._regions, self._longest = recorder, regions, longest
        self._doubts: list[tuple[Region, set[type[Exception]]]] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        token = TRACER.set(self)
        try:
            yield
        finally:
            TRACER.reset(token)

    def has_flags(self) -> bool:
        """Whether a bool of the state is symbolic."""
        return any(
            slot.dtype == torch.bool and not slot.rank for slot in self.recorder.slots.values()
        )

    def existed(self, item: Any) -> bool:
        return id(item) in self.attributes.met

    def regions_in(self, path: str) -> frozenset[Region]:
        return frozenset(region for region in self._regions.chosen if region.path == path)

    def run_region(self, run: Callable[[], tuple[str, Any]], region: Region) -> tuple[str, Any]:
        def new_merger() -> Merger:
            scope = Attributes(self.attributes.model, (*self.attributes.functions, run))
            merger = Merger(self.recorder, self.paths, self.caches, scope, region)
            self._doubts.append((region, merger.doubts))
            return merger

        if region.kind != "loop":
            return new_merger().run(run)
        if not run_loop(lambda: run()[0] == "end", new_merger, self._longest):
            self._regions.give_up([region])
        return "end", None

    def unmerge_for(self, error: Exception) -> None:
        """Starts the trace again without the merges that may have caused this error."""
        for kind in type(error).__mro__:
            if suspects := [region for region, doubts in self._doubts if kind in doubts]:
                self._regions.give_up(suspects)
