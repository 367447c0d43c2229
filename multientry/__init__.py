"""Export a stateful PyTorch model to one ExecuTorch file whose methods share state."""

import importlib
from typing import TYPE_CHECKING, Any

from multientry.state.errors import Error

if TYPE_CHECKING:
    from multientry import recipes
    from multientry.builder import Builder
    from multientry.profiling import profile
    from multientry.sessions.methods import set_num_threads
    from multientry.sessions.session import load
    from multientry.verification import verify

__all__ = ["Builder", "Error", "load", "profile", "recipes", "set_num_threads", "verify"]

# A process that only loads a file never needs the exporter, nor `multientry --help` PyTorch.
_LAZY = {
    "Builder": "multientry.builder",
    "load": "multientry.sessions.session",
    "profile": "multientry.profiling",
    "set_num_threads": "multientry.sessions.methods",
    "verify": "multientry.verification",
}


def __getattr__(name: str) -> Any:
    if name in ("header", "recipes", "verification"):
        return importlib.import_module(f"multientry.{name}")
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'multientry' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
