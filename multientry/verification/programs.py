"""The two ways to run an exported program: its file in the runtime, or its graphs in PyTorch."""

import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from multientry.lowering.capture.model.declarations import Declarations
from multientry.lowering.capture.model.eager import Arguments
from multientry.lowering.ir.graph import Function
from multientry.lowering.ir.interpreter import Watcher, interpret
from multientry.lowering.ir.options import Options
from multientry.lowering.pipeline import lower
from multientry.program import Program
from multientry.sessions.arguments import flattener, mutated_inputs
from multientry.sessions.binding import captured_log
from multientry.sessions.buffers import Buffers
from multientry.sessions.results import assembler
from multientry.sessions.session import Session, load
from multientry.sessions.tensors import write_back
from multientry.state.manifest import Manifest
from multientry.state.signature import dtype_named

# The last stage whose graphs the interpreter can run.
BEFORE_PARTITIONING = "schedule"


class Running(Protocol):
    """A program with its state. `source` is its file's path or bytes, if it has them."""

    manifest: Manifest
    state: Buffers
    source: Any

    def call(self, method: str, arguments: Arguments) -> Any: ...


class InRuntime:
    def __init__(self, session: Session) -> None:
        self._session, self.state = session, session.state
        self.manifest, self.source = session._runner.manifest, session._runner.file.source

    def call(self, method: str, arguments: Arguments) -> Any:
        args, kwargs = arguments
        with captured_log():
            return self._session.call(method, *args, **kwargs)


class InInterpreter:
    """`graphs` holds each method after one stage. `watch` is called after each node."""

    def __init__(
        self,
        manifest: Manifest,
        graphs: Mapping[str, Function],
        watch: Watcher = lambda node, scope: None,
        source: Any = None,
    ) -> None:
        self.manifest, self.source = manifest, source
        self._graphs, self._watch = graphs, watch
        self._methods = manifest.public_methods()
        with torch.inference_mode(False):
            self._blocks = {
                block.name: torch.zeros(block.shape, dtype=dtype_named(block.dtype))
                for block in manifest.blocks
            }
        # `Buffers` needs only a manifest and a lock of the runner.
        self.lock = threading.Lock()
        self.state = Buffers(self, tuple(self._blocks.values()))  # type: ignore[arg-type]

    def call(self, method: str, arguments: Arguments) -> Any:
        signature = self._methods[method].signature
        inputs, given = flattener(method, signature)(*arguments)
        results = interpret(self._graphs[method], inputs, self._blocks, self._watch)
        for index in mutated_inputs(signature.inputs()):
            write_back(given[index], inputs[index])
        return assembler(signature.result)(results)


def exported(declarations: Declarations, options: Options) -> Program:
    """With no check, and no display of its progress."""
    return Program(*lower(declarations, options, lambda stage, method: None))


def loaded(program: Program) -> InRuntime:
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder, "model.pte"))
        return InRuntime(load(Path(folder, "model.pte")))
