"""What each of the user's lines computes in eager, under the names that a trace gives the lines."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from multientry.lowering.capture.model.lines import current_line


class EagerLog(TorchFunctionMode):
    """After each call into PyTorch, calls `note` with the line and the tensor made or written."""

    def __init__(self, note: Callable[[str, Tensor], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        line, given = current_line(), [arg for arg in args if isinstance(arg, Tensor)]
        versions = [tensor._version for tensor in given]
        result = func(*args, **kwargs or {})
        written = [x for x, version in zip(given, versions, strict=True) if x._version != version]
        first = result[0] if isinstance(result, tuple) and result else result
        # A graph has no node for a view until some line reads it.
        is_new = isinstance(first, Tensor) and all(_memory(first) != _memory(x) for x in given)
        for tensor in [first] if is_new else written:
            self._note(line, tensor)
        return result


def _memory(tensor: Tensor) -> int:
    return (
        tensor.untyped_storage().data_ptr()
        if type(tensor) in (Tensor, nn.Parameter)
        else id(tensor)
    )
