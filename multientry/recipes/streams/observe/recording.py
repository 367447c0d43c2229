"""Noting the torch calls that a model makes on a signal."""

import dataclasses
import linecache
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from attrs import define, field, frozen
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils.weak import WeakIdKeyDictionary

from multientry.lowering.upstream.pytrees import pytree
from multientry.recipes.streams.trees import leaves_of
from multientry.state.errors import Error

VALUE_READERS = ("__bool__", "__float__", "__index__", "__int__", "item")
# What these tell of a tensor depends neither on its values nor on its length.
DESCRIPTIONS = (
    "__format__", "__hash__", "__repr__", "device", "dim", "dtype", "element_size", "get_device",
    "grad", "grad_fn", "is_complex", "is_contiguous", "is_cpu", "is_cuda", "is_floating_point",
    "is_inference", "is_leaf", "is_meta", "is_mkldnn", "is_mps", "is_nested", "is_quantized",
    "is_sparse", "is_xla", "is_xpu", "itemsize", "layout", "names", "ndim", "ndimension",
    "requires_grad", "result_type", "type",
)  # fmt: skip
_MEASURES = ("__len__", "nbytes", "nelement", "numel", "shape", "size", "stride", "is_same_size")
# Models make these calls for some lengths only, as in `if extra: x = pad(x, (0, extra))`.
RESIZING = ("pad", "cat", "concat", "concatenate", "narrow", "__getitem__")


@define(eq=False)
class Operand:
    """A tensor, as it was between two writes. `maker` is the call that returned it, if any.

    `value` is missing from floating-point tensors that follow from the signal, to save memory.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_signal: bool
    value: Any = field(repr=False)
    maker: "Call | None" = field(default=None, repr=False)


@frozen(eq=False)
class Call:
    """`key` finds the same call in another recording. `arguments` has Operands for tensors."""

    key: tuple[Any, ...]
    layer: str
    place: tuple[str, int]
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def is_signal(self) -> bool:
        return any(result.is_signal for result in self.results)

    def named(self, **defaults: Any) -> dict[str, Any]:
        """The arguments after the first, by these names, with the values of their tensors."""
        args, kwargs = pytree.tree_map_only(Operand, lambda o: o.value, self.arguments)
        return defaults | dict(zip(defaults, args[1:], strict=False)) | kwargs

    def refusal(self, cause: str, remedy: str) -> Error:
        return refusal_at(self.place, self.layer, cause, remedy)


def refusal_at(place: tuple[str, int], layer: str, cause: str, remedy: str) -> Error:
    return Error(f"{layer} cannot stream: {cause}.", remedy, line=line_at(place))


def line_at(place: tuple[str, int] | None) -> str:
    path, number = place or ("", 0)
    source = linecache.getline(path, number).strip()
    return f"{os.path.basename(path)}:{number}: {source}" if source else ""


@frozen(eq=False)
class Recording:
    """`result` holds an Operand for each tensor, in plain tuples and dicts."""

    signal: Operand
    calls: list[Call]
    result: Any


def record(model: nn.Module, signal: torch.Tensor, recorder: "Recorder | None" = None) -> Recording:
    signal = signal.clone()
    recorder = recorder or Recorder()
    first = recorder.note_signal(signal)
    with ExitStack() as stack:
        for name, module in model.named_modules():
            kind = type(module).__name__
            label = f"Layer {name} ({kind})" if name else kind
            stack.enter_context(module.register_forward_pre_hook(recorder.entering(label)))
            stack.enter_context(module.register_forward_hook(recorder.leaving))
        with recorder:
            result = model(signal)
    return Recording(first, recorder.calls, recorder.with_operands(plain(result)))


def plain(result: Any) -> Any:
    """A model's result in tuples and dicts, whichever classes it came in."""
    if isinstance(result, dict):
        return {key: plain(value) for key, value in result.items()}
    if dataclasses.is_dataclass(result):
        return {f.name: plain(getattr(result, f.name)) for f in dataclasses.fields(result)}
    if isinstance(result, tuple | list):
        return tuple(map(plain, result))
    return result if isinstance(result, torch.Tensor) else None


def assign_(tensor: torch.Tensor, index: Any, value: Any) -> torch.Tensor:
    tensor[index] = value
    return tensor


class Recorder(TorchFunctionMode):
    """After an error, `is_in_call` says whether PyTorch raised it, or the model's own code."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.is_in_call = False
        self._operands = WeakIdKeyDictionary()
        self._layers: list[str] = []
        # Calls are told apart by their line, and by the fixed calls on the signal before them.
        self._fixed_calls = 0
        self._visits: Counter[Any] = Counter()

    def entering(self, label: str) -> Callable[..., None]:
        return lambda *_: self._layers.append(label)

    def leaving(self, *_: Any) -> None:
        self._layers.pop()

    def note_signal(self, signal: torch.Tensor) -> Operand:
        return self.note(signal, is_signal=True)

    def note(self, tensor: torch.Tensor, is_signal: bool) -> Operand:
        is_dropped = is_signal and (tensor.is_floating_point() or tensor.is_complex())
        value = None if is_dropped else tensor
        operand = Operand(tuple(tensor.shape), tensor.dtype, is_signal, value)
        self._operands[tensor] = operand
        return operand

    def with_operands(self, tree: Any) -> Any:
        def converted(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return self._operands.get(leaf) or self.note(leaf, is_signal=False)
            return tuple(leaf) if isinstance(leaf, torch.Size) else leaf

        return pytree.tree_map(converted, tree, is_leaf=lambda x: isinstance(x, torch.Size))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), function.__name__
        if is_opened(function, kwargs):
            with self:  # Its projections are framewise, and only the calls between them are not.
                return redispatch_function(function, types, args, kwargs)
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        if name == "__setitem__":
            function, name = assign_, "assign_"
        if name in ("to", "type_as") and len(args) == 2 and isinstance(args[1], torch.Tensor):
            function, args = torch.Tensor.to, (args[0], args[1].dtype)
        arguments = self.with_operands((tuple(args), kwargs))
        operands = tuple(leaves_of(Operand, arguments))
        is_signal = any(operand.is_signal for operand in operands) and not _is_factory(name)
        if is_signal and writes(name) and not operands[0].is_signal:
            operands[0].value = operands[0].value.clone()
        self.is_in_call = True
        result = function(*args, **kwargs)
        self.is_in_call = False
        results = tuple(self.note(made, is_signal) for made in leaves_of(torch.Tensor, result))
        is_plain = name_of(function) in DESCRIPTIONS + _MEASURES
        reads_values = is_signal and not (results or is_plain or result is None)
        if not results and not reads_values:
            return result
        place = users_place()
        site = (place, name, self._fixed_calls)
        self._visits[site] += 1
        self._fixed_calls += is_signal and name not in RESIZING
        key = (*site, self._visits[site])
        call = Call(key, self._layers[-1], place, function, arguments, operands, results)
        if reads_values:
            raise call.refusal(
                "it reads the signal's values into Python", "Choose with torch.where instead."
            )
        for operand in results:
            operand.maker = call
        self.calls.append(call)
        return result


def _is_factory(name: str) -> bool:
    """These take the dtype or the shape of a tensor, and none of its values."""
    return (name.startswith("new_") and name != "new_tensor") or name in (
        "zeros_like",
        "ones_like",
        "full_like",
    )


def writes(name: str) -> bool:
    """Whether the function of this name writes to its first argument."""
    return name.startswith("__i") if name.endswith("__") else name.endswith("_")


def name_of(function: Any) -> str:
    """That of the attribute, for a call that reads one."""
    return function.__self__.__name__ if function.__name__ == "__get__" else function.__name__


def is_opened(function: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the calls inside this function are recorded in its place."""
    is_attention = function is functional.multi_head_attention_forward
    return is_attention and kwargs.get("attn_mask") is not None


def subscripts_by_axis(index: Any, dimensions: int) -> list[Any]:
    items = [item for item in (index if isinstance(index, tuple) else (index,)) if item is not None]
    at = next((at for at, item in enumerate(items) if item is Ellipsis), len(items))
    before, after = items[:at], items[at + 1 :]
    return [*before, *[slice(None)] * (dimensions - len(before) - len(after)), *after]


def users_place(frames: Any = None) -> tuple[str, int]:
    """The innermost line of the model's own code, among these frames or on the stack."""
    for frame, number in frames or traceback.walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__", "")
        if frame.f_code is record.__code__:
            break
        if not f"{module}.".startswith(("torch.", "z3.", "multientry.recipes.streams.")):
            return frame.f_code.co_filename, number
    return "", 0
