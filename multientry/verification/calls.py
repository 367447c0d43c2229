"""One call of a method, which can be made any number of times."""

from typing import Any

import numpy as np
import torch
from attrs import field, frozen

from multientry.lowering.capture.model.eager import Arguments
from multientry.lowering.capture.model.trees import map_leaves
from multientry.sessions.notation import value_text
from multientry.sessions.tensors import as_tensor, copied

_SHOWN_ELEMENTS = 8


@frozen(eq=False, repr=False)
class Call:
    """`scripted` says that the user wrote it, so the file must refuse it if eager does."""

    method: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(factory=dict)
    scripted: bool = False

    def fresh_arguments(self) -> Arguments:
        """`args` and `kwargs`, with copies of their tensors."""

        def copy(leaf: Any) -> Any:
            return copied(as_tensor(leaf)) if isinstance(leaf, torch.Tensor | np.ndarray) else leaf

        return map_leaves(copy, (self.args, self.kwargs))

    def __repr__(self) -> str:
        keywords = [f"{name}={_shown(value)}" for name, value in self.kwargs.items()]
        return f"{self.method}({', '.join([*map(_shown, self.args), *keywords])})"


def _shown(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        if value.numel() > _SHOWN_ELEMENTS:
            return value_text(value)
        return " ".join(repr(value.detach()).split())
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_shown(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_shown, value))}]"
    return value_text(value)
