"""Calling a file through its dispatcher alone, as the Kotlin and Swift classes do."""

import struct

import torch
from executorch.runtime import Runtime

from multientry.sessions.arguments import flattener
from multientry.sessions.loading import read_manifest
from multientry.sessions.results import assembler
from multientry.state.dispatch import COMMON_DTYPES, dynamic_dims, selectors
from multientry.state.manifest import DISPATCH, RESET_STATE
from multientry.state.signature import LiteralSpec, TensorSpec, dtype_named


class Dispatched:
    def __init__(self, path):
        self._manifest = manifest = read_manifest(path)
        self._program = Runtime.get().load_program(path.read_bytes())
        self._method = self._program.load_method(DISPATCH)
        self._lent = [
            torch.zeros(block.shape, dtype=dtype_named(block.dtype))
            if block.dtype in COMMON_DTYPES
            else torch.zeros(block.nbytes, dtype=torch.uint8)
            for block in manifest.blocks * (manifest.state == "caller")
        ]
        self.call(RESET_STATE)

    def call(self, name, *args):
        signature = self._manifest.public_methods()[name].signature
        request = bytearray(struct.pack("<q", selectors(self._manifest).index(name)))
        tensors = flattener(name, signature)(args, {})[0]
        for tensor, (_, spec) in zip(tensors, signature.inputs(), strict=True):
            request += b"".join(struct.pack("<q", tensor.shape[d]) for d in dynamic_dims(spec))
            request += tensor.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        reply = iter(
            self._method.execute([torch.frombuffer(request, dtype=torch.uint8), *self._lent])
        )
        return assembler(signature.result)([_read(reply, spec) for _, spec in signature.outputs()])


def _read(reply, spec):
    if not isinstance(spec, TensorSpec):
        return spec.value if isinstance(spec, LiteralSpec) else next(reply)
    shape = [size.maximum if size.minimum == size.maximum else next(reply) for size in spec.shape]
    tensor = torch.empty(shape, dtype=dtype_named(spec.dtype))
    tensor.view(-1).view(torch.uint8).copy_(next(reply))
    return tensor
