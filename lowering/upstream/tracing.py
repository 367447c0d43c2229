"""The machinery of torch.export, which offers no public way to trace with other rules."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

# Under `vmap` and `grad` a tensor wraps another, which is the one that reaches the operators.
from torch._C import _are_functorch_transforms_active as are_transforms_active
from torch._C._functorch import TransformType, get_interpreter_stack, is_functorch_wrapped_tensor

# Without it, composite operators run C++ code that asks symbolic sizes for their values.
from torch._dispatch.python import enable_python_dispatcher

# Tensors with a shape and no data, and the mode in which operators compute their shapes.
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

# The documented way to see each operator, although its module is private.
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = [
    "FakeTensor",
    "TorchDispatchMode",
    "are_transforms_active",
    "enable_python_dispatcher",
    "is_functorch_wrapped_tensor",
]

# The modules of PyTorch whose functions call the user's, or branch on values as the user's do.
CALLS_USERS_CODE = (
    "torch._functorch.functional_call",
    "torch._higher_order_ops",
    "torch.amp",
    "torch.distributions",
    "torch.nn.init",
    "torch.nn.modules",
    "torch.nn.utils",
    "torch.optim",
)
# The module that makes a decorator of `torch.no_grad`. Its wrappers know the function as `func`.
DECORATORS = "torch.utils._contextlib"

_OWN_ATTRIBUTES = {"fake_device", "_fake_device", "fake_mode", "constant", "real_tensor", "pytype"}
_OWN_ATTRIBUTES |= {"dispatch_keys", "_debug_trace", "_nested_int_memo", "_is_param", "_mode_key"}

# Rules call PyTorch too, and those calls are not the user's.
without_function_modes = torch._C.DisableTorchFunction
# A constant is a real tensor, also when a rule makes it in the middle of a trace.
without_dispatch_modes = torch._C._DisableTorchDispatch
# Even under `no_grad`, autograd takes composite operators apart before a mode sees them.
below_autograd = torch._C._AutoDispatchBelowAutograd
# A traced write to a parameter counts as a change to the real one, which would spoil its graphs.
preserved_versions = torch.autograd.grad_mode._unsafe_preserve_version_counter


class CpuFakeTensorMode(FakeTensorMode):
    """Without a GPU, its base pretends to have eight for the rest of the process.

    Autograd would then start a thread for each, and refuse to run in any process forked later.
    """

    avoid_device_init = False


def share_hooks(original: torch.Tensor, copy: torch.Tensor) -> None:
    """Nothing public lists the hooks that were registered on a tensor."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(original, name)) and getattr(copy, name) is not hooks:
            setattr(copy, name, hooks)


def prepare_autograd_threads() -> None:
    """Has one thread do first what all of autograd's threads do as they start.

    The first backward pass starts one for each GPU, even those that torch.export pretended to have.
    After a fork they race to rebuild PyTorch's thread pool, and a loser aborts the process.
    """
    with ThreadPoolExecutor(1) as thread:
        thread.submit(torch.get_num_threads).result()


def is_differentiating_transform_active() -> bool:
    """Whether this code runs inside `torch.func.grad` or one of its kin, and not just `vmap`."""
    levels = get_interpreter_stack() or ()
    return any(level.key() in (TransformType.Grad, TransformType.Jvp) for level in levels)


@contextmanager
def untraced() -> Iterator[None]:
    """Lets code work on real tensors in the middle of a trace."""
    with without_function_modes(), _disable_current_modes():
        yield


def uncompiled(function: Any) -> Any:
    """The function under `torch.compile`. Another decorator may have copied these attributes."""
    is_compiled = vars(function).get("_torchdynamo_wrapper_id") == id(function)
    return function._torchdynamo_orig_callable if is_compiled else function


def is_fake_tensors_own(attribute: str) -> bool:
    """Whether PyTorch keeps this attribute on a fake tensor, as against the code that is traced."""
    return attribute in _OWN_ATTRIBUTES or attribute.endswith(("_memo", "_memo_vc", "_memo_epoch"))


@contextmanager
def keeping_modes() -> Iterator[None]:
    """Leaves this thread's modes as they were, wherever an exception was raised inside."""
    functions, operators = (
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
    )
    is_grad_enabled = torch.is_grad_enabled()
    with torch._C._PreserveDispatchKeyGuard():
        try:
            yield
        finally:
            while torch._C._len_torch_function_stack() > functions:
                torch._C._pop_torch_function_stack()
            while torch._C._len_torch_dispatch_stack() > operators:
                torch._C._pop_torch_dispatch_stack(None)
            torch.set_grad_enabled(is_grad_enabled)


def has_torch_function(kind: Any) -> bool:
    """A parameter has none, and so gives plain tensors."""
    return kind.__torch_function__ is not torch._C._disabled_torch_function_impl


def has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl
