"""A workload as each contestant runs it. None is timed before it has agreed with eager."""

import functools
import tempfile
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import torch
from attrs import frozen
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.extension.pybindings import _C
from torch.export import ExportedProgram

import multientry
from benchmarks.settings import Settings
from benchmarks.timing import Call
from benchmarks.workloads import Workload
from multientry.sessions.binding import captured_log
from multientry.state.files import write_atomically

STOCK_OPTIONS = {
    "default": {"xnnpack": True, "reinplace": False},
    "reinplace": {"xnnpack": True, "reinplace": True},
    "portable": {"xnnpack": False, "reinplace": True},
}


@frozen(eq=False)
class Ours:
    """One file's method, called on the bare runtime as stock's is, and through a session."""

    bare: Call
    checked: Call
    file_bytes: int
    scratch: dict[str, int]


def eager(workload: Workload) -> Call:
    return functools.partial(workload.module(), *workload.arguments)


def ours(
    workload: Workload,
    state: Literal["shared", "caller"] = "shared",
    builder: multientry.Builder | None = None,
) -> Ours:
    """Exports `forward` as `step`, unless a builder that has a `step` is given."""
    own_state = builder is None
    if builder is None:
        module = workload.module()
        builder = multientry.Builder(module)
        builder.share(*dict(module.named_buffers()))
        builder.method(module.forward, example=workload.arguments, name="step")
    program = builder.export(state=state)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pte")
        program.save(path)
        session, loaded = multientry.load(path), _C._load_program(str(path))
        file_bytes = path.stat().st_size
    checked = functools.partial(session.step, *workload.arguments)
    _compare(workload, checked, session.state.__getitem__ if own_state else None)
    if state == "shared":
        loaded.load_method("reset_state").call([])
    bare = functools.partial(loaded.load_method("step").call, list(workload.arguments))
    scratch = {name: cost.scratch for name, cost in program.costs.items()}
    return Ours(bare, checked, file_bytes, scratch)


def stock(workload: Workload, settings: Settings) -> dict[str, Call]:
    """The workload under each set of options with which stock exports it and is right."""
    calls: dict[str, Call] = {}
    for name in filter(settings.keeps, STOCK_OPTIONS):
        path = stock_folder(settings) / f"{workload.key}-{name}.pte"
        if not path.exists():
            write_atomically(path, [_stock_file(workload, name)])
        try:
            with captured_log():
                method = _C._load_program(str(path)).load_method("step")
                call = functools.partial(method.call, list(workload.arguments))
                _compare(workload, call, functools.partial(_attribute, method))
        except (AssertionError, RuntimeError):
            continue
        calls[name] = call
    return calls


def stock_folder(settings: Settings) -> Path:
    folder = settings.cache / f"executorch-{version('executorch')}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def stock_lowered(methods: Mapping[str, ExportedProgram], *, xnnpack: bool, reinplace: bool) -> Any:
    lowered = to_edge_transform_and_lower(
        dict(methods),
        partitioner=[XnnpackPartitioner()] if xnnpack else None,
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=len(methods) > 1),
        emit_mutable_buffer_names=True,
        run_reinplace_pass=reinplace,
    )
    return lowered.to_executorch(config)


def _stock_file(workload: Workload, options: str) -> bytes:
    """An empty file records that stock cannot export the workload."""
    try:
        exported = torch.export.export(workload.module(), workload.arguments)
        return stock_lowered({"step": exported}, **STOCK_OPTIONS[options]).buffer
    except Exception:
        return b""


def _attribute(method: Any, name: str) -> torch.Tensor | None:
    """Stock names only the buffers that it writes."""
    return method.get_attribute(name) if method.method_meta().num_attributes() else None


@torch.no_grad()
def _compare(workload: Workload, call: Call, buffer: Callable[[str], Any] | None) -> None:
    module = workload.module()
    for _ in range(3):
        expected, actual = module(*workload.arguments), call()
        if expected is not None:
            first = actual[0] if isinstance(actual, list | tuple) else actual
            torch.testing.assert_close(first, expected, rtol=1e-4, atol=1e-4)
    if expected is None and buffer is not None:
        for name, tensor in module.named_buffers():
            found = buffer(name)
            if found is None or not torch.equal(found, tensor):
                raise AssertionError(f"{workload.key} leaves {name} other than eager does.")
