"""A program in the runtime, with every method loaded and ready for checked calls."""

import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from multientry.sessions import binding
from multientry.sessions.arguments import dynamic_inputs, flattener, mutated_inputs
from multientry.sessions.loading import ProgramFile
from multientry.sessions.residency import release_pages
from multientry.sessions.results import assembler
from multientry.sessions.tensors import CPU, copied, write_back
from multientry.state.errors import Error, Refusal
from multientry.state.layout import OVERREAD, Block
from multientry.state.manifest import FAILED_CHECK, RESET_STATE, Manifest, Method
from multientry.state.signature import dtype_named
from multientry.terminal import printable

# Past this many bytes of arguments, copying them takes longer than passing them again.
_STAGED_BYTES = 64 * 2**10

Blocks = tuple[Tensor, ...]
Call = Callable[[Blocks, Sequence[Any], dict[str, Any]], Any]
_Execute = Callable[[list[Tensor], Blocks], list[Any]]


class Runner:
    """One set of arenas, and the methods over it. Whoever uses the arenas or blocks holds `lock`.

    With shared state the arenas hold the state, so a runner serves one session. With caller state
    it serves any number, and each passes its own blocks to `calls`.
    """

    def __init__(self, file: ProgramFile, manifest: Manifest) -> None:
        self.file, self.manifest = file, manifest
        self.lock = threading.Lock()
        with binding.captured_log() as log:
            try:
                self._methods = _load_methods(file, manifest)
                self.calls = {
                    method.name: _checked_call(method, self._methods, manifest.state, self.lock)
                    for method in manifest.methods
                }
            except MemoryError as error:
                raise Error(f"{file.name} needs more memory than is free.") from error
            except (OverflowError, RuntimeError, TypeError, ValueError) as error:
                raise _load_failure(file, f"{log.getvalue()}\n{error}".strip()) from error

    def new_blocks(self) -> Blocks:
        """The memory for a session's state, with undefined contents."""
        # A tensor made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            if self.manifest.state == "caller":
                return tuple(map(_allocate, self.manifest.blocks))
            return tuple(map(self._in_arena, self.manifest.blocks))

    def _in_arena(self, block: Block) -> Tensor:
        try:
            tensor = self._methods[RESET_STATE].get_attribute(block.name)
        except RuntimeError as error:
            raise self.file.damaged(f"it has no state named {block.name!r}") from error
        if (tensor.dtype, tensor.shape) != (dtype_named(block.dtype), block.shape):
            raise self.file.damaged(f"{block.name!r} is not as the manifest describes it")
        return tensor


def _allocate(block: Block) -> Tensor:
    memory = torch.empty(block.nbytes + OVERREAD, dtype=torch.uint8, device=CPU)
    return memory[: block.nbytes].view(dtype_named(block.dtype)).view(block.shape)


def _load_methods(file: ProgramFile, manifest: Manifest) -> dict[str, Any]:
    program = binding.open_program(file.source)
    for method in manifest.methods:
        meta = program.method_meta(method.name)
        blocks = len(method.blocks) if manifest.state == "caller" else 0
        counts = len(method.signature.inputs()) + blocks, len(method.signature.outputs())
        if (meta.num_inputs(), meta.num_outputs()) != counts:
            raise file.damaged(f"{method.name} is not as the manifest describes it")
    names = [method.name for method in manifest.methods]
    if any(method.checks for method in manifest.methods):
        names.append(FAILED_CHECK)
    methods = {name: program.load_method(name) for name in names}
    if isinstance(file.source, str):
        release_pages(file.source)
    return methods


def _load_failure(file: ProgramFile, log: str) -> Error:
    if operators := sorted(set(re.findall(r"Missing operator: \[\d+\] ([^\s;]+)", log))):
        return Error(
            f"{file.name} needs a kernel for {printable(', '.join(operators))}, which this "
            "process has not registered with ExecuTorch.",
            "Load the library that has it first, with torch.ops.load_library.",
        )
    if backend := re.search(r"Backend (\S+) is not (registered|available)", log):
        return Error(
            f"{file.name} needs the backend {printable(backend[1])}, which is not {backend[2]} in "
            "this process.",
            "Load the library that has it first, or export for another backend.",
        )
    return file.damaged(f"ExecuTorch cannot load it ({printable(log.partition(chr(10))[0])})")


def _checked_call(method: Method, loaded: dict[str, Any], state: str, lock: threading.Lock) -> Call:
    flatten = flattener(method.name, method.signature)
    assemble = assembler(method.signature.result)
    mutated = mutated_inputs(method.signature.inputs())
    execute = _executor(loaded[method.name], method, method.blocks if state == "caller" else ())

    def checked_call(blocks: Blocks, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs, given = flatten(args, kwargs)
        with lock:
            try:
                outputs = execute(inputs, blocks)
            except RuntimeError as error:
                raise _call_failure(method, loaded, error) from None
        for index in mutated:
            write_back(given[index], inputs[index])
        return assemble(outputs)

    return checked_call


def _executor(loaded: Any, method: Method, touched: tuple[int, ...]) -> _Execute:
    """Runs a method on its inputs, and on these of a session's blocks."""
    inputs = method.signature.inputs()
    call = loaded.call
    if binding.REREADS_INPUTS and (inputs or touched) and not mutated_inputs(inputs):
        return _staging(loaded, touched, dynamic_inputs(inputs))
    if touched:
        return lambda inputs, blocks: call([*inputs, *[blocks[index] for index in touched]])
    return lambda inputs, blocks: call(inputs)


def _staging(loaded: Any, touched: tuple[int, ...], dynamic: list[int]) -> _Execute:
    """While one session calls with the same shapes, this replaces only the arguments' values.

    The binding takes about 7 µs to accept a tensor, and under 1 µs to read again one that it holds.
    """
    held_blocks: Blocks | None = None
    held_shapes: list[torch.Size] = []
    staged: list[Tensor] | None = None
    run, outputs = loaded.execute, loaded.get_outputs

    def execute(inputs: list[Tensor], blocks: Blocks) -> list[Any]:
        nonlocal held_blocks, held_shapes, staged
        shapes = [inputs[index].shape for index in dynamic] if dynamic else held_shapes
        repeated = blocks is held_blocks and shapes == held_shapes
        if repeated and staged is not None:
            for index, tensor in enumerate(inputs):
                staged[index].copy_(tensor)
            run()
            return outputs()
        held_blocks, staged = None, None
        stage = repeated and sum(tensor.nbytes for tensor in inputs) <= _STAGED_BYTES
        if stage:
            with torch.inference_mode(False):
                inputs = [copied(tensor) for tensor in inputs]
        results = loaded.call([*inputs, *[blocks[index] for index in touched]])
        held_blocks, held_shapes, staged = blocks, shapes, inputs if stage else None
        return results

    return execute


def _call_failure(method: Method, loaded: dict[str, Any], error: RuntimeError) -> Error:
    number = int(loaded[FAILED_CHECK].call([])[0]) if method.checks else 0
    if 0 < number <= len(method.checks):
        check = method.checks[number - 1]
        return Refusal(
            f"refused the call: {printable(check.message)}",
            "State is unchanged. Pass other arguments, or reset the state if it is full.",
            method=method.name,
            line=printable(check.line),
        )
    inputs = method.signature.inputs()
    written = [*method.writes, *(f"argument {inputs[i][0]}" for i in mutated_inputs(inputs))]
    remedy = "State is unchanged."
    if written:
        remedy = (
            f"These may be partly written: {printable(', '.join(written))}. "
            "Restore a snapshot, or call reset_state."
        )
    return Error(f"A kernel failed in {method.name}: {printable(str(error))}\n{remedy}")
