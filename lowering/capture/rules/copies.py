"""Copies, fills, and the overlaps for which eager promises no result.

A copy is no kernel here: it gives a memory a new version, and planning decides what is moved.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from multientry.lowering.capture.rules import rule
from multientry.lowering.capture.rules.views import broadcast_to
from multientry.lowering.capture.tensors.recorder import Recorder, View
from multientry.lowering.ir.graph import operands
from multientry.lowering.ir.sizes import plain
from multientry.state.errors import Refusal

aten = torch.ops.aten


def refuse_smearing(recorder: Recorder, target: Tensor, source: Tensor) -> None:
    """Eager overwrites some elements before it reads them, in an order that it does not promise."""
    written, read = recorder.view_of(target), recorder.view_of(source)
    if written.memory is not read.memory or written == read:
        return
    read = recorder.view_of(broadcast_to(recorder, source, target.shape))
    if smears(*_with_fixed_sizes(recorder, written, read)):
        raise Refusal(
            "writes over elements that the same operator has yet to read, which in eager has no "
            "defined result.",
            "Read from a .clone() of the source.",
        )


def _with_fixed_sizes(recorder: Recorder, written: View, read: View) -> tuple[View, View]:
    """The views when each dynamic size is at its greatest."""
    ranges = recorder.writer.ranges
    sizes = {size: ranges.upper(size) for size in operands(written.shape)}
    if not all(isinstance(size, int) for size in sizes.values()):
        return written, read

    def fixed(number: Any) -> Any:
        return number if isinstance(number, int) else plain(number.subs(sizes))

    first, second = (
        View(view.memory, tuple((fixed(n), fixed(by)) for n, by in view.axes), fixed(view.offset))
        for view in (written, read)
    )
    return first, second


def smears(written: View, read: View) -> bool:
    numbers = (*written.shape, *written.strides, *read.strides, written.offset, read.offset)
    if not all(isinstance(number, int) for number in numbers) or 0 in written.shape:
        return False
    order = sorted(range(len(written.axes)), key=lambda dim: -written.strides[dim])

    def addresses(view: View) -> Any:
        steps = np.ix_(*(np.arange(view.shape[dim]) * view.strides[dim] for dim in order))
        return np.ravel(sum(steps, view.offset))

    writes, reads = addresses(written), addresses(read)
    when = np.searchsorted(writes, reads).clip(max=len(writes) - 1)
    return bool(((writes[when] == reads) & (when < np.arange(len(reads)))).any())


@rule(aten.copy_.default)
def copy_(recorder: Recorder, x: Tensor, source: Any, _non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):
        return fill_(recorder, x, source)
    if recorder.view_of(x) != recorder.view_of(source):
        refuse_smearing(recorder, x, source)
        recorder.write(x, recorder.read(broadcast_to(recorder, source.to(x.dtype), x.shape)))
    return x


@rule(aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)
def fill_(recorder: Recorder, x: Tensor, fill: Any = 0) -> Tensor:
    """The decomposition would make a second tensor of the size of `x`."""
    return x.copy_(fill.clone() if isinstance(fill, Tensor) else x.new_full((), fill))


@rule(aten.clone.default)
def clone(recorder: Recorder, x: Tensor, memory_format: Any) -> Tensor:
    like = recorder.shapes.of_call(aten.clone.default, x, memory_format=memory_format)
    return recorder.tensor(recorder.read(x), like)


@rule(aten._to_copy.default)
def to_copy(recorder: Recorder, x: Tensor, dtype: Any, *options: Any) -> Tensor:
    like = recorder.shapes.of_call(aten._to_copy.default, x, dtype=dtype, memory_format=options[-1])
    value = recorder.read(x)
    if like.dtype == torch.uint8 and x.is_floating_point():
        # Eager wraps a negative number on every processor, and the kernel gives 0 on Arm.
        value = recorder.writer.cast(value, torch.int64)
    return recorder.tensor(recorder.writer.cast(value, like.dtype), like)
