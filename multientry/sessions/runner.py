"""A program in the runtime, with every method loaded and ready for checked calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from multientry.sessions.arguments import flattener, mutated_inputs
from multientry.sessions.failures import call_failure
from multientry.sessions.loading import ProgramFile
from multientry.sessions.methods import Blocks, Methods
from multientry.sessions.results import assembler
from multientry.sessions.tensors import CPU, write_back
from multientry.state.layout import OVERREAD, Block
from multientry.state.manifest import RESET_STATE, Manifest, Method
from multientry.state.signature import dtype_named

Call = Callable[[Blocks, Sequence[Any], dict[str, Any]], Any]


class Runner:
    """One set of arenas, and the methods over it. Whoever uses the arenas or blocks holds `lock`.

    With shared state the arenas hold the state, so a runner serves one session. With caller state
    it serves any number, and each passes its own blocks to `calls`.
    """

    def __init__(self, file: ProgramFile, manifest: Manifest, is_traced: bool = False) -> None:
        self.file, self.manifest = file, manifest
        self._methods = Methods(file, manifest, is_traced)
        self.lock = self._methods.lock
        with self.lock:
            self._methods.load()
        self.program = self._methods.program
        try:
            self.calls = {
                m.name: _checked_call(m, manifest, self._methods) for m in manifest.methods
            }
        except (OverflowError, RuntimeError, TypeError, ValueError) as error:
            raise file.damaged("a default value in its manifest is wrong") from error

    def new_blocks(self) -> Blocks:
        """The memory for a session's state, with undefined contents."""
        # A tensor made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            if self.manifest.state == "caller":
                return tuple(map(_allocate, self.manifest.blocks))
            with self.lock:
                self._methods.load()
                return tuple(map(self._in_arena, self.manifest.blocks))

    def _in_arena(self, block: Block) -> Tensor:
        try:
            tensor = self._methods.loaded[RESET_STATE].get_attribute(block.name)
        except RuntimeError as error:
            raise self.file.damaged(f"it has no state named {block.name!r}") from error
        if (tensor.dtype, tensor.shape) != (dtype_named(block.dtype), block.shape):
            raise self.file.damaged(f"{block.name!r} is not as the manifest describes it")
        return tensor


def _allocate(block: Block) -> Tensor:
    memory = torch.empty(block.nbytes + OVERREAD, dtype=torch.uint8, device=CPU)
    return memory[: block.nbytes].view(dtype_named(block.dtype)).view(block.shape)


def _checked_call(method: Method, manifest: Manifest, methods: Methods) -> Call:
    flatten = flattener(method.name, method.signature)
    assemble = assembler(method.signature.result)
    mutated = mutated_inputs(method.signature.inputs())
    name, lock = method.name, methods.lock

    def checked_call(blocks: Blocks, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs, given = flatten(args, kwargs)
        with lock:
            if not methods.executors:
                methods.load()
            try:
                outputs = methods.executors[name](inputs, blocks)
            except RuntimeError as error:
                raise call_failure(method, manifest, methods.loaded, blocks, error) from None
        for index in mutated:
            write_back(given[index], inputs[index])
        return assemble(outputs)

    return checked_call
