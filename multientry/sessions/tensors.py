"""Callers' tensors and arrays, in whatever layout they come, as the runtime needs them."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


class Unfit(Exception):
    """A value cannot stand for a tensor. The message says what it is."""


def as_tensor(value: Any) -> torch.Tensor:
    """A plain tensor with the same values. It may or may not share their memory."""
    if isinstance(value, np.ndarray | np.generic):
        try:
            # torch takes no array that is reversed, read-only, unaligned or of another byte order.
            native = value.dtype.newbyteorder("=")
            return torch.from_numpy(np.require(np.asarray(value), native, ["C", "A", "W"]))
        except TypeError:
            raise Unfit(f"an array of dtype {value.dtype}") from None
    if not isinstance(value, torch.Tensor):
        raise Unfit
    if not value.is_cpu:
        raise Unfit(f"a tensor on {value.device}, not on the CPU")
    if value.layout is not torch.strided or value.is_nested:
        raise Unfit("a sparse or nested tensor")
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Unfit(f"a {type(value).__name__}, which has no plain data")
    tensor = value.detach()
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if its memory holds just its values, in order. Otherwise a copy."""
    # An empty tensor counts as contiguous whatever its strides, but not to the runtime.
    if tensor.is_contiguous() and tensor.numel() and not (tensor.is_neg() or tensor.is_conj()):
        return tensor
    return copied(tensor)


def copied(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def fill(view: torch.Tensor, value: torch.Tensor) -> None:
    """`view.copy_(value)`, also where `view` has an expanded dimension, which torch refuses."""
    if 0 in view.stride():
        once = tuple(slice(None if stride else 1) for stride in view.stride())
        view, value = view[once], value[once]
    view.copy_(value)


def same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(*(copied(t).view(-1).view(torch.uint8) for t in (first, second)))


def write_back(target: Any, result: torch.Tensor) -> None:
    """Gives a caller's tensor or array what a method wrote to its dense stand-in."""
    if isinstance(target, np.ndarray):
        if target.ctypes.data != result.data_ptr():
            target[...] = result.numpy()
    elif target.data_ptr() == result.data_ptr():
        # Autograd must notice a change to a tensor that it saved.
        torch.autograd.graph.increment_version(target)
    else:
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            target.copy_(result)


def is_writable(value: Any) -> bool:
    """Whether each element can take a value of its own."""
    if isinstance(value, torch.Tensor):
        return value.is_contiguous() or not repeats_elements(value.shape, value.stride())
    if not isinstance(value, np.ndarray) or not value.flags.writeable:
        return False
    return not repeats_elements(value.shape, tuple(map(abs, value.strides)))


def repeats_elements(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether two indices may reach one element, as in an expanded or unfolded tensor."""
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach:
            return 0 not in shape
        reach += stride * (size - 1)
    return False


def share_memory(first: Any, second: Any) -> bool:
    """Whether two tensors or arrays have an element in common. Interleaved ones have none."""
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):  # noqa: SIM102
        if first.is_contiguous() and second.is_contiguous():
            start, other = first.data_ptr(), second.data_ptr()
            return max(start, other) < min(start + first.nbytes, other + second.nbytes)
    return np.shares_memory(_footprint(first), _footprint(second))


def _footprint(value: Any) -> Any:
    """An array over the same bytes, also for a dtype that NumPy lacks."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.numel() == 0:
        return np.empty(0)
    interface = {
        "version": 3,
        "data": (value.data_ptr(), True),
        "typestr": f"|V{value.itemsize}",
        "shape": tuple(value.shape),
        "strides": tuple(stride * value.itemsize for stride in value.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
