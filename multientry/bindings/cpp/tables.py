"""The file's interface, as the tables that support/interface.h declares."""

import math
from collections.abc import Iterable, Sequence

from multientry.bindings.cpp.text import string_literal
from multientry.sessions.notation import spec_text
from multientry.state.layout import Buffer
from multientry.state.manifest import Manifest, Method
from multientry.state.signature import (
    NUMBER_DTYPES,
    NumberSpec,
    Size,
    TensorSpec,
    dtype_name,
    dtype_named,
)
from multientry.terminal import printable


def interface(manifest: Manifest, methods: Sequence[Method], support: str) -> list[str]:
    """The lines of an initialiser for `Interface`, with `methods` in that order."""
    caller_state = manifest.state == "caller"
    blocks = (
        _braced(scalar_type(block.dtype, support), _braced(*block.shape), block.offset)
        for block in manifest.blocks
    )
    return [
        f"{string_literal(manifest.interface())},",
        f"{str(caller_state).lower()},",
        *_table(blocks),
        *_table(map(_buffer, manifest.buffers)),
        *_table(_method(method, caller_state, support) for method in methods),
        *_table(str(form.number) for form in manifest.python.forms),
    ]


def scalar_type(dtype: str, support: str) -> str:
    return f"{support}::dtype_named({string_literal(dtype)})"


def as_tensor(spec: TensorSpec | NumberSpec) -> TensorSpec:
    """What the runtime takes for an argument."""
    if isinstance(spec, NumberSpec):
        return TensorSpec(dtype_name(NUMBER_DTYPES[spec.type]), ())
    return spec


def _buffer(buffer: Buffer) -> str:
    # The length is given because a name may hold a zero byte.
    name = _braced(string_literal(buffer.name), len(buffer.name.encode("utf-8", "surrogatepass")))
    shape, strides = _braced(*buffer.shape), _braced(*buffer.strides)
    return _braced(name, buffer.block, shape, strides, buffer.start)


def _method(method: Method, caller_state: bool, support: str) -> str:
    dimensions: dict[str, int] = {}
    inputs = []
    for path, leaf in method.signature.inputs():
        spec = as_tensor(leaf)
        names = map(string_literal, (printable(path), spec_text(leaf)))
        shape = _braced(*(_size(size, dimensions) for size in spec.shape))
        mutated = str(spec.mutated).lower()
        inputs.append(_braced(*names, scalar_type(spec.dtype, support), shape, mutated))
    blocks = method.blocks if caller_state else ()
    results = (
        math.prod(size.maximum for size in spec.shape) * dtype_named(spec.dtype).itemsize
        for _, spec in method.signature.outputs()
        if isinstance(spec, TensorSpec)
    )
    parts = (_braced(*each) for each in (inputs, blocks, results))
    return _braced(string_literal(method.name), *parts)


def _size(size: Size, dimensions: dict[str, int]) -> str:
    if size.dimension is None:
        return _braced(size.minimum, size.maximum)
    number = dimensions.setdefault(size.dimension, len(dimensions))
    return _braced(size.minimum, size.maximum, number, size.scale, size.shift)


def _braced(*items: object) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _table(rows: Iterable[str]) -> list[str]:
    return ["{", *(f"    {row}," for row in rows), "},"]
