"""A program's methods in the runtime, and the pool of threads that they compute on."""

import numbers
import re
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from multientry.sessions import binding
from multientry.sessions.arguments import dynamic_inputs, mutated_inputs
from multientry.sessions.loading import ProgramFile
from multientry.sessions.notation import value_text
from multientry.sessions.residency import release_pages
from multientry.sessions.tensors import copied
from multientry.state import limits
from multientry.state.errors import Error
from multientry.state.layout import HALF_WRITTEN
from multientry.state.manifest import FAILED_CHECK, Manifest, Method
from multientry.terminal import printable

# Past this many bytes of arguments, copying them takes longer than passing them again.
_STAGED_BYTES = 64 * 2**10

Blocks = tuple[Tensor, ...]
_Execute = Callable[[list[Tensor], Blocks], list[Any]]

_POOL_LOCK = threading.Lock()
_POOL_USERS: "weakref.WeakSet[Methods]" = weakref.WeakSet()


class Methods:
    """Every method of a program, over one set of arenas. Whoever uses them holds `lock`.

    `set_num_threads` empties `loaded` and `executors`. Loading them again leaves state as it is.
    """

    def __init__(self, file: ProgramFile, manifest: Manifest, is_traced: bool) -> None:
        self._file, self._manifest, self._is_traced = file, manifest, is_traced
        self.program: Any = None
        self.lock = threading.Lock()
        self.loaded: dict[str, Any] = {}
        self.executors: dict[str, _Execute] = {}
        with _POOL_LOCK:
            _POOL_USERS.add(self)

    def load(self) -> None:
        """Loads the methods, unless they are loaded."""
        if self.executors:
            return
        file, manifest = self._file, self._manifest
        if file.is_overwritten():
            raise file.overwritten()
        names = [method.name for method in manifest.methods]
        if any(method.checks for method in manifest.methods):
            names.append(FAILED_CHECK)
        with binding.captured_log() as log:
            try:
                self.program = self.program or _open_program(file, manifest, self._is_traced)
                self.loaded = {name: self.program.load_method(name) for name in names}
            except MemoryError as error:
                cause = f"{file.name} needs more memory than is free."
                raise Error(cause, "Close other sessions, or export smaller state.") from error
            except (OverflowError, RuntimeError, TypeError, ValueError) as error:
                text = f"{log.getvalue()}\n{error}".strip()
                raise _load_failure(file, manifest, text) from error
        if isinstance(file.source, str):
            release_pages(file.source)
        is_lent = manifest.state == "caller"
        self.executors = {
            method.name: _executor(
                self.loaded[method.name], method, method.blocks if is_lent else ()
            )
            for method in manifest.methods
        }
        if file.is_mapped:
            self.executors = {name: _watching(file, run) for name, run in self.executors.items()}


def set_num_threads(count: int) -> None:
    """Sets how many threads all sessions compute with. Those that are loaded keep their state."""
    is_number = isinstance(count, numbers.Integral) and not isinstance(count, bool)
    if not is_number or not 1 <= count <= limits.THREADS:
        raise Error(
            f"set_num_threads got {value_text(count)}.", f"Pass an int from 1 to {limits.THREADS}."
        )
    with _POOL_LOCK, ExitStack() as locks:
        if count == binding.thread_count():
            return
        # A loaded XNNPACK method keeps the address of the pool, which is about to be freed.
        for user in list(_POOL_USERS):
            locks.enter_context(user.lock)
            user.loaded, user.executors = {}, {}
        binding.replace_thread_pool(int(count))


def _open_program(file: ProgramFile, manifest: Manifest, is_traced: bool) -> Any:
    program = binding.open_program(file.source, is_traced)
    for method in manifest.methods:
        meta = program.method_meta(method.name)
        blocks = len(method.blocks) if manifest.state == "caller" else 0
        counts = len(method.signature.inputs()) + blocks, len(method.signature.outputs())
        if (meta.num_inputs(), meta.num_outputs()) != counts:
            raise file.damaged(f"{method.name} is not as the manifest describes it")
    return program


def _load_failure(file: ProgramFile, manifest: Manifest, log: str) -> Error:
    """The binding tells why a method did not load only in its log."""
    if manifest.runtime and binding.is_older_than(manifest.runtime):
        return Error(
            f"{file.name} needs ExecuTorch {printable(manifest.runtime)} or newer.",
            "Upgrade executorch, or export it again with the version that is installed here.",
        )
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


def _executor(loaded: Any, method: Method, touched: tuple[int, ...]) -> _Execute:
    """Runs a method on its inputs, and on these of a session's blocks."""
    inputs = method.signature.inputs()
    call = loaded.call
    if binding.REREADS_INPUTS and (inputs or touched) and not mutated_inputs(inputs):
        return _staging(loaded, touched, dynamic_inputs(inputs))
    if touched:
        return lambda inputs, blocks: call([*inputs, *[blocks[index] for index in touched]])
    return lambda inputs, blocks: call(inputs)


def _watching(file: ProgramFile, execute: _Execute) -> _Execute:
    """Fails a call that would run on another file's bytes, or that may have."""

    def watched(inputs: list[Tensor], blocks: Blocks) -> list[Any]:
        if file.is_overwritten():
            raise file.overwritten()
        outputs = execute(inputs, blocks)
        if file.is_overwritten():
            blocks[-1].numpy()[0] = HALF_WRITTEN
            raise file.overwritten()
        return outputs

    return watched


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
