"""Cached functions that need not be state.

A cache of masks or of filters changes no result. So a miss is at first not kept, and each call
computes its result anew. The cache becomes state once that could show: if the function has an
effect or gives different results for one key, or if a result is written or kept.
"""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from torch import Tensor

from multientry.lowering.capture.forms.inputs import Model
from multientry.lowering.capture.model.interrupts import Restart
from multientry.lowering.capture.model.stand_in import StandIn, is_a
from multientry.lowering.capture.model.structure import constant_leaf, is_immutable
from multientry.lowering.capture.python.tracer import internal
from multientry.lowering.capture.tensors.copies import Memory
from multientry.lowering.capture.tensors.recorder import Recorder
from multientry.lowering.ir.evaluate import constant_cone
from multientry.lowering.ir.graph import Body
from multientry.lowering.upstream.tracing import untraced


class Memos:
    def __init__(self, recorder: Recorder, model: Model) -> None:
        self._recorder, self._model = recorder, model
        self._plain: dict[Any, Any] = {}
        # The memory that stands for each tensor in the real cache, and that cache.
        self._tokens: dict[Any, Memory] = {}
        self._caches: dict[Memory, Any] = {}

    def on_miss(self, cache: Any, key: Any, call: Callable[[], Any]) -> tuple[Any, bool]:
        """The result, and whether the cache keeps it."""
        if cache in self._model.knowledge.given_up:
            return call(), True
        entry = (cache, constant_leaf(key))
        if entry in self._plain:
            return self._plain[entry], False
        before = self._effects()
        result = call()
        if self._effects() != before:
            self._keep(cache, "has an effect")
        facts = self._facts(entry, result, ())
        if self._model.knowledge.memos.setdefault(entry, facts) != facts:
            self._keep(cache, "gives different results for one key")
        if not _has_tensor(result):
            self._plain[entry] = result
        return result, False

    def check(self, kept: Iterable[Tensor]) -> None:
        """At the end of a path, which leaves these tensors in the state."""
        copies = self._recorder.copies
        held = {each for x in kept for each in copies.possible(self._recorder.memory_of(x))}
        for token, cache in self._caches.items():
            if token in copies.stale or token in held:
                self._keep(cache, "gives a tensor that is written or kept")

    @internal
    def _effects(self) -> Any:
        recorder = self._recorder
        edits = self._model.attributes.edits().items()
        writes = {m: x for m, x in recorder.versions.items() if recorder.outlasts_call(m)}
        return {place: constant_leaf(value) for place, value in edits}, writes

    @internal
    def _facts(self, entry: Any, result: Any, path: tuple[int, ...]) -> Any:
        recorder, model, cache = self._recorder, self._model, entry[0]
        if is_a(result, tuple):
            return tuple(self._facts(entry, x, (*path, index)) for index, x in enumerate(result))
        if not is_a(result, Tensor):
            if is_a(result, StandIn) or not (
                is_immutable(result) or id(result) in model.attributes.met
            ):
                self._keep(cache, "gives an object that can change")
            return constant_leaf(result)
        memory = recorder.memory_of(result)
        cone = constant_cone(recorder.writer.producers, recorder.read(result))
        if cone is None or cone.leaves & model.knowledge.written or recorder.outlasts_call(memory):
            self._keep(cache, "gives a tensor that is no constant")
        model.assumed_constant.update(cone.leaves)
        token = self._tokens.setdefault((entry, path), Memory(cone.result))
        self._caches[token] = cache
        recorder.copies.add(memory, [token], cache)
        with untraced():
            return model.fingerprints.of(Body(tuple(cone.nodes), (cone.result,)), {})

    def _keep(self, cache: Any, reason: str) -> NoReturn:
        self._model.knowledge.given_up.add(cache)
        raise Restart(f"{getattr(cache, '__name__', 'a function')} {reason}, so its cache is state")


def _has_tensor(result: Any) -> bool:
    return any(map(_has_tensor, result)) if is_a(result, tuple) else is_a(result, Tensor)
