"""The conformance cases on ExecuTorch's aarch64 libraries, under qemu: `make test-aarch64`.

XNNPACK picks other kernels on Arm, which is what phones have. The name of this file keeps it out of
the main suite, as it needs a cross compiler.
"""

import io
import json
import subprocess
from operator import attrgetter
from pathlib import Path

import cases
import numerics
import pytest
import python_state
import torch
from case import fresh
from cpp_apps import run

import multientry
from multientry.bindings.cpp.source import support_code
from multientry.sessions.arguments import flattener
from multientry.sessions.loading import read_manifest
from multientry.sessions.results import assembler
from multientry.sessions.snapshots import view_of
from multientry.state.signature import dtype_name, dtype_named

# The first needs a library that links against torch. The second is slow, and about no kernel.
LEFT_OUT = ("CacheByAMutatingCustomOp", "ThousandsOfConstantsInOneDelegate")
CASES = [*cases.CASES, *numerics.CASES, *python_state.CASES]
CASES = [case for case in CASES if case.name not in LEFT_OUT]
WHEEL = Path(__file__).parents[2] / "build" / "aarch64" / "executorch"
# Most phones lack SME. Emulating the standard pointer authentication would take most of the time.
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "max,sme=off,pauth-impdef=on"]
TOLERANCE = {"rtol": 2e-3, "atol": 1e-4, "equal_nan": True}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aarch64")
    namespace, lines = support_code()
    (folder / "support.h").write_text("\n".join([*lines, f"namespace support = {namespace};\n"]))
    flags = run("pkg-config", "--cflags", "--libs", WHEEL / "lib/pkgconfig/executorch.pc")
    run(
        *["aarch64-linux-gnu-g++", "-std=c++17", "-march=armv8-a+crc", "-Wall", "-Werror"],
        *[Path(__file__).with_name("client.cpp"), "-I", folder, "-o", folder / "client"],
        *flags.stdout.split(),
        # Nothing refers to these libraries, which register their kernels as they are loaded.
        *["-Wl,--no-as-needed", "-lexecutorch_backend_xnnpack", "-lexecutorch_kernels_optimized"],
    )
    return folder / "client"


def request(name, tensors):
    yield f"{name} {len(tensors)}\n".encode()
    for tensor in tensors:
        yield " ".join(map(str, [dtype_name(tensor.dtype), tensor.dim(), *tensor.shape])).encode()
        yield b"\n" + tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


def read_value(reply):
    match json.loads(reply.readline()):
        case {"dtype": dtype, "shape": shape}:
            tensor = torch.empty(shape, dtype=dtype_named(dtype))
            reply.readinto(tensor.view(-1).view(torch.uint8).numpy())
            return tensor
        case {"float": text}:
            return float(text)
        case value:
            return value


@pytest.mark.parametrize("backend", ["portable", "xnnpack"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_case_matches_eager_on_aarch64(client, case, backend, tmp_path):
    model, eager, path = case.module(), case.module(), tmp_path / "case.pte"
    builder = multientry.Builder(model, **case.options)
    for name, example in case.examples().items():
        shapes = case.dynamic_shapes.get(name)
        builder.method(getattr(model, name), example=example, dynamic_shapes=shapes)
    builder.export(backend, verify=False).save(path)
    manifest = read_manifest(path)
    signatures = {method.name: method.signature for method in manifest.methods}

    def inputs(name, args):
        return flattener(name, signatures[name])(args, {})[0]

    calls = b"".join(b for name, *args in case.script for b in request(name, inputs(name, args)))
    state_bytes = manifest.blocks[-1].offset
    command = [*QEMU, client, path, manifest.interface(), str(state_bytes), *signatures]
    done = subprocess.run(command, input=calls, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()

    reply = io.BytesIO(done.stdout)
    for name, *args in case.script:
        signature, args = signatures[name], fresh(args)
        with torch.set_grad_enabled(case.gradients):
            expected = getattr(eager, name)(*args)
        results = assembler(signature.result)([read_value(reply) for _ in signature.outputs()])
        arguments = [read_value(reply) for _ in signature.inputs()]
        torch.testing.assert_close(results, expected, **TOLERANCE)
        torch.testing.assert_close(arguments, inputs(name, args), **TOLERANCE)
        arena = read_value(reply)
        for buffer in manifest.buffers:
            if buffer.name not in manifest.python.buffers:
                block = manifest.blocks[buffer.block]
                memory = arena[block.offset :][: block.nbytes].view(dtype_named(block.dtype))
                wanted = attrgetter(buffer.name)(eager)
                torch.testing.assert_close(view_of(buffer, memory), wanted, **TOLERANCE)
    assert not reply.read()
