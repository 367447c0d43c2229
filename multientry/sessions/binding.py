"""ExecuTorch's Python binding, and the ways in which its versions differ."""

import io
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch  # The binding links against torch's libraries.

# On 1.5.1, `executorch.runtime` would import the whole exporter.
from executorch.extension.pybindings import _C
from executorch.version import __version__

# Users register their own containers with this module, which has no public twin.
from torch.utils import _pytree

_SINCE_1_6 = not __version__.startswith("1.5.")
# Whether `execute` reads the tensors of the last `set_inputs` anew.
REREADS_INPUTS = _SINCE_1_6
# With this cache, all methods and all sessions in a process use one packed copy of a weight.
_OPTIONS = {"backend_options": {"XnnpackBackend": {"weight_cache_enabled": True}}}
_VERIFIED = _C.Verification.InternalConsistency

_REDIRECTING = threading.RLock()


def open_module(source: bytes | str) -> Any:
    """Verifies a file's structure. A module allocates nothing for a method until it is run."""
    # A module ignores the level of verification, and a program allocates whatever arenas the file
    # asks for. A data file that is not there stops a program between verifying and allocating.
    try:
        _load_program(source, program_verification=_VERIFIED, data_path="")
    except RuntimeError as error:
        if str(error).startswith("Failed to load program"):
            raise
    if isinstance(source, bytes):
        return _C._load_for_executorch_from_buffer(source)
    return _C._load_for_executorch(source)


def open_program(source: bytes | str, is_traced: bool = False) -> Any:
    """A program allocates one set of arenas, which all its methods share."""
    # On 1.5.1 the thread pool logs as it starts, which would otherwise be in some later call.
    thread_count()
    return _load_program(source, enable_etdump=is_traced, **(_OPTIONS if _SINCE_1_6 else {}))


def take_events(program: Any) -> bytes:
    """The ETDump of a traced program's calls since the last one was taken."""
    with tempfile.NamedTemporaryFile() as file, captured_log():
        program.write_etdump_result_to_file(file.name)
        return file.read()


def is_older_than(version: str) -> bool:
    """Whether the installed ExecuTorch is."""
    ours, theirs = ([*map(int, re.findall(r"\d{1,9}", v)[:3])] for v in (__version__, version))
    return ours < theirs


def thread_count() -> int:
    with captured_log():
        return _C._threadpool_get_thread_count()


def replace_thread_pool(count: int) -> None:
    """Any XNNPACK method that was loaded before this would crash."""
    with captured_log():
        _C._unsafe_reset_threadpool(count)


def _load_program(source: bytes | str, **options: Any) -> Any:
    if isinstance(source, bytes):
        return _C._load_program_from_buffer(source, **options)
    return _C._load_program(source, **options)


class _ThreadLog(io.StringIO):
    """Keeps what one thread writes, and passes on what the others do."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()
        self._stderr = sys.stderr

    def write(self, text: str) -> int:
        if threading.get_ident() == self._thread:
            return super().write(text)
        return self._stderr.write(text)


@contextmanager
def captured_log() -> Iterator[io.StringIO]:
    """Collects what the runtime would print to `sys.stderr`."""
    with _REDIRECTING, redirect_stderr(_ThreadLog()) as log:
        yield log


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, function, tree)


def pytree_children(value: Any) -> list[Any] | None:
    """The children of a value whose class is registered as a pytree."""
    is_registered = type(value) in _pytree.SUPPORTED_NODES
    return _pytree.tree_leaves(value, lambda node: node is not value) if is_registered else None
