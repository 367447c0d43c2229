"""Reading a number, and the operators that only check one.

They have no decompositions, and become symbols and checks in the graph rather than kernels.
"""

from typing import Any

import torch
from torch import Tensor

from multientry.lowering.capture.rules import rule
from multientry.lowering.capture.rules.integers import position_count
from multientry.lowering.capture.rules.views import require
from multientry.lowering.capture.tensors.recorder import Recorder

aten = torch.ops.aten


@rule(aten._local_scalar_dense.default)
def item(recorder: Recorder, x: Tensor) -> Any:
    """A position, such as an `argmax`, has bounds that let it index a list."""
    value = recorder.read(x)
    number, count = recorder.scalars.item(value), position_count(recorder.writer, value)
    if isinstance(number, torch.SymInt) and isinstance(count, int) and count > 1:
        return recorder.scalars.let(number, 0, count - 1)
    return number


@rule(aten._assert_async.default, aten._assert_async.msg)
def assert_async(recorder: Recorder, x: Tensor, message: str = "an assertion failed") -> None:
    require(recorder, x.bool().item(), message)


@rule(aten._assert_scalar.default)
def assert_scalar(recorder: Recorder, condition: Any, message: str) -> None:
    require(recorder, condition, message)


@rule(aten._is_all_true.default)
def is_all_true(recorder: Recorder, x: Tensor) -> Tensor:
    return x.all()


@rule(aten._assert_tensor_metadata.default)
def assert_metadata(recorder: Recorder, *_facts: Any) -> None:
    return None
