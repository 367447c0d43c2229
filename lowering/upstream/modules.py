"""Hooks on every `nn.Module`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn.modules import module


@contextmanager
def after_every_module(hook: Callable[..., Any]) -> Iterator[None]:
    """Calls `hook(module, args, kwargs, result)`, which may return another result."""
    with module.register_module_forward_hook(hook, with_kwargs=True) as handle:
        try:
            yield
        finally:
            # The handle leaves this mark behind, and torch.compile would then warn of hooks.
            del module._global_forward_hooks_with_kwargs[handle.id]


def is_customised(layer: module.Module) -> bool:
    """Whether calling it does more than its class's forward, so that nothing can stand for it."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))


def global_hooks() -> list[Any]:
    """The hooks that every module runs."""
    tables = (table for name, table in vars(module).items() if name.startswith("_global_"))
    return [hook for table in tables if isinstance(table, dict) for hook in table.values()]


def hooks_on(tensor: Any) -> list[Any]:
    tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [hook for table in tables for hook in (table or {}).values()]
