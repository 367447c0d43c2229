"""The instructions with which a method protects itself from a caller that checks nothing.

They test the arguments' sizes and the marker, which is the last block of state. A guard that fails
has no number among the method's checks: the error's code and the signature tell the cause.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from executorch.exir import schema

from multientry.lowering.emit.code import Code
from multientry.lowering.emit.tensors import describe
from multientry.state.layout import HALF_WRITTEN, WHOLE
from multientry.state.signature import NumberSpec, Size, TensorSpec


def guard(code: Code, arguments: Iterable[int], state: Iterable[int]) -> None:
    """Fails the call at the first condition that is false. Each is computed as it is needed.

    The error is InvalidArgument for a condition on the arguments, and else InvalidState.
    """
    bad_arguments = [code.jump(condition) for condition in arguments]
    bad_state = [code.jump(condition) for condition in state]
    if not bad_arguments and not bad_state:
        return
    passed = code.jump()
    # ExecuTorch has no assert. But it cannot branch on a tensor that has no memory,
    for jump in bad_state:
        code.land(jump)
        bad_arguments.append(code.jump(code.literal(describe(torch.bool, (0,)))))
    # nor give a fixed tensor another size.
    for jump in bad_arguments:
        code.land(jump)
    code.resize(code.literal(describe(torch.int32, (0,))), [code.integer(1)])
    code.land(passed)


def size_conditions(
    code: Code, inputs: Sequence[int], specs: Sequence[TensorSpec | NumberSpec]
) -> Iterator[int]:
    """The runtime compares a dynamic input with nothing but its rank and its largest `numel`."""
    settled: dict[str, int] = {}
    for tensor, spec in zip(inputs, specs, strict=True):
        shape = spec.shape if isinstance(spec, TensorSpec) else ()
        varying = [size for size in shape if size.minimum != size.maximum]
        numel_bounds_it = len(varying) == 1 and all(size.maximum for size in shape)
        for dim, size in enumerate(shape if varying else ()):
            length = code.compute("aten::sym_size.int", tensor, code.integer(dim))
            if size.dimension is None:
                yield code.scalar("eq", length, code.integer(size.maximum))
            elif size.dimension in settled:
                yield code.scalar("eq", length, _scaled(code, settled[size.dimension], size))
            else:
                if size.minimum > 0:
                    yield code.scalar("ge", length, code.integer(size.minimum))
                if not numel_bounds_it:
                    yield code.scalar("le", length, code.integer(size.maximum))
                settled[size.dimension] = _unscaled(code, length, size)
                if size.scale != 1:
                    yield code.scalar("eq", length, _scaled(code, settled[size.dimension], size))


def _scaled(code: Code, dimension: int, size: Size) -> int:
    if size.scale != 1:
        dimension = code.scalar("mul", dimension, code.integer(size.scale))
    return code.scalar("add", dimension, code.integer(size.shift)) if size.shift else dimension


def _unscaled(code: Code, length: int, size: Size) -> int:
    if size.shift:
        length = code.scalar("sub", length, code.integer(size.shift))
    return code.scalar("floordiv", length, code.integer(size.scale)) if size.scale != 1 else length


class Marker:
    """Keeps the marker at HALF_WRITTEN from a method's first write of state until its end.

    However the call is cut short, whether by a kernel, a check in a loop or the limit on
    instructions, every later call then fails.
    """

    def __init__(self, code: Code, tensor: int) -> None:
        self._code, self._tensor = code, tensor
        self._found = code.compute("aten::_local_scalar_dense", tensor)
        self._has_written = False
        # Whether every path to the current instruction has set it to HALF_WRITTEN.
        self.is_lowered = False

    def conditions(self, needs_reset: bool) -> Iterator[int]:
        code = self._code
        if needs_reset:
            yield code.scalar("eq", self._found, code.integer(WHOLE))
        else:
            yield code.scalar("sym_not", code.scalar("eq", self._found, code.integer(HALF_WRITTEN)))

    def before_write(self) -> None:
        if not self.is_lowered:
            self._set(self._code.integer(HALF_WRITTEN))
        self.is_lowered = self._has_written = True

    def finish(self) -> None:
        if self._has_written:
            self._set(self._found)

    def _set(self, number: int) -> None:
        shape = self._code.literal(schema.IntList([self._code.integer(1)]))
        self._code.call("aten::full.out", shape, number, self._tensor, self._tensor)
