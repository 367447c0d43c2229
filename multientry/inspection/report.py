"""Gathering what a file holds. None of the model's methods is run."""

import json
import math
import mmap
from collections import Counter
from pathlib import Path
from typing import Any

from attrs import frozen

from multientry.lowering.audit import Finding, audit_file
from multientry.lowering.audit.foreign import state_of
from multientry.lowering.audit.reader import Malformed, Plan, Tensor, Value, read
from multientry.lowering.audit.steps import steps_of
from multientry.sessions.loading import ProgramFile
from multientry.sessions.notation import python_signature
from multientry.state.errors import Error
from multientry.state.manifest import CONVERTER, Manifest
from multientry.state.reports import FOR_KERNELS, Cost
from multientry.state.signature import dtype_named

_IN_THE_RUNTIME = ("executorch_prim::", "aten::sym_", "aten::_local_scalar_dense")


@frozen
class Report:
    """`manifest` is None for another exporter's file."""

    path: Path
    nbytes: int
    plans: tuple[Plan, ...]
    manifest: Manifest | None
    findings: tuple[Finding, ...]

    def facts(self) -> dict[str, Any]:
        """The report as plain data. The tables and `--json` both show this."""
        facts = {
            "file": str(self.path),
            "bytes": self.nbytes,
            "exporter": "multientry" if self.manifest else "other",
        }
        facts |= _own(self.manifest, self.plans) if self.manifest else _foreign(self.plans)
        findings = [{"rule": f.rule, "method": f.method, "message": str(f)} for f in self.findings]
        return facts | {"audit": {"passed": not findings, "findings": findings}}

    def kernels(self) -> list[str]:
        """Those that an app must link. The runtime itself computes with numbers."""
        names = {name for plan in self.plans for name in plan.kernels}
        return sorted(name for name in names if not name.startswith(_IN_THE_RUNTIME))

    def delegates(self) -> list[str]:
        return sorted({name for plan in self.plans for name in _calls(plan)["delegates"]})

    def to_json(self) -> str:
        # JSON has no infinity, which a default value may be. It becomes a string.
        return json.dumps(json.loads(json.dumps(self.facts()), parse_constant=str), indent=2)


def examine(path: Path) -> Report:
    manifest = ProgramFile(path).manifest_if_any()
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            file = read(data)
        except Malformed as error:
            cause = f"Cannot read {path}: {error.fault}."
            raise Error(cause, "Copy or export it again.") from error
        nbytes = len(data)
    return Report(path, nbytes, file.plans, manifest, audit_file(file, manifest))


def delegated_share(cost: Cost) -> float | None:
    """The fraction of a method's operators that delegates run, if it has any."""
    operators = cost.delegated_operators + cost.kernel_operators
    return cost.delegated_operators / operators if operators else None


def _own(manifest: Manifest, plans: tuple[Plan, ...]) -> dict[str, Any]:
    facts = CONVERTER.unstructure(manifest)
    by_name = {plan.name: plan for plan in plans}
    users: dict[str, dict[str, list[str]]] = {
        buffer.name: {"read_by": [], "written_by": []} for buffer in manifest.buffers
    }
    for method, entry in zip(manifest.methods, facts["methods"], strict=True):
        entry["text"] = f"{method.name}{python_signature(method.signature)}"
        entry["delegated_share"] = delegated_share(method.cost)
        if method.name in by_name:
            entry |= _calls(by_name[method.name])
        for key, names in (("read_by", method.reads), ("written_by", method.writes)):
            for name in users.keys() & names:
                users[name][key].append(method.name)
    for buffer, entry in zip(manifest.buffers, facts["buffers"], strict=True):
        block = manifest.blocks[buffer.block]
        itemsize = dtype_named(block.dtype).itemsize
        offset = block.offset + buffer.start * itemsize
        entry |= {
            "dtype": block.dtype,
            "nbytes": math.prod(buffer.shape) * itemsize,
            "offset": offset if manifest.state == "shared" else None,
            **users[buffer.name],
        }
    return facts


def _foreign(plans: tuple[Plan, ...]) -> dict[str, Any]:
    methods = []
    buffers: dict[tuple[Any, ...], dict[str, Any]] = {}
    for plan in plans:
        inputs = ", ".join(_value_text(plan.values[index]) for index in plan.inputs)
        outputs = ", ".join(_value_text(plan.values[index]) for index in plan.outputs)
        text = f"{plan.name}({inputs}) -> {outputs or None}"
        methods.append({"name": plan.name, "text": text, **_calls(plan)})
        state = state_of(plan)
        steps = steps_of(plan, state)
        reads = {index for step in steps for index in step.reads + step.unsure}
        writes = {index for step in steps for index in step.writes}
        for index, tensor in state.items():
            entry: dict[str, Any] = {
                "name": tensor.name,
                "dtype": tensor.dtype,
                "shape": tensor.shape,
                "nbytes": tensor.nbytes,
                "arena": tensor.arena,
                "offset": tensor.offset,
            }
            entry = buffers.setdefault(
                tuple(entry.values()), entry | {"read_by": [], "written_by": []}
            )
            for key, indices in (("read_by", reads), ("written_by", writes)):
                if index in indices and plan.name not in entry[key]:
                    entry[key].append(plan.name)
    constants: dict[int, dict[str, Any]] = {}
    for plan in plans:
        for tensor in {t.constant: t for t in plan.tensors().values() if t.constant}.values():
            entry = {
                "names": [tensor.name] if tensor.name else [],
                "dtype": tensor.dtype,
                "shape": tensor.shape,
                "nbytes": tensor.nbytes,
                "places": [FOR_KERNELS],
                "methods": [],
            }
            constants.setdefault(tensor.constant, entry)["methods"].append(plan.name)
    return {"methods": methods, "buffers": [*buffers.values()], "constants": [*constants.values()]}


def _calls(plan: Plan) -> dict[str, Any]:
    """How often a method's instructions call each kernel and delegate, and its arenas' sizes."""
    return {
        "kernels": dict(Counter(i.name for i in plan.instructions if i.kind == "kernel")),
        "delegates": dict(Counter(i.name for i in plan.instructions if i.kind == "delegate")),
        "arenas": {str(arena): size for arena, size in plan.arenas.items()},
    }


def _value_text(value: Value) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)}{' at most' if value.dynamic else ''}"
    return "None" if value is None else type(value).__name__
