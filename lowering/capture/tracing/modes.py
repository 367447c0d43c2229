"""The PyTorch modes that send traced code's calls to the recorder."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from multientry.lowering.capture.model.lines import current_line
from multientry.lowering.capture.rules import RULES, arithmetic, control, subscripts
from multientry.lowering.capture.rules.broadcasts import aligned
from multientry.lowering.capture.rules.complex_numbers import complex_rule, is_complex
from multientry.lowering.capture.rules.operators import record
from multientry.lowering.capture.rules.scans import SCANS
from multientry.lowering.capture.tensors.recorder import Recorder
from multientry.lowering.capture.tensors.reshapes import Reshapes
from multientry.lowering.capture.tracing.autograd import DIFFERENTIATES, Autograd
from multientry.lowering.capture.tracing.failures import note_if_eager_agrees
from multientry.lowering.capture.tracing.log import Branch
from multientry.lowering.ir.constants import digest
from multientry.lowering.ir.writer import constant
from multientry.lowering.upstream.kernels import positional
from multientry.lowering.upstream.operators import HigherOrderOperator, tensor_of_traced
from multientry.lowering.upstream.pytrees import pytree
from multientry.lowering.upstream.symbolic import SYMBOLIC
from multientry.lowering.upstream.tracing import (
    FakeTensor,
    TorchDispatchMode,
    enable_python_dispatcher,
    is_differentiating_transform_active,
    is_functorch_wrapped_tensor,
    untraced,
    without_function_modes,
)
from multientry.state.errors import Refusal

aten = torch.ops.aten
_LEAVES_THE_GRAPH = (Tensor.numpy, Tensor.__array__, Tensor.data_ptr)


@contextmanager
def tracing(
    recorder: Recorder, reshapes: Reshapes, autograd: Autograd, assignments: Callable[[], Any]
) -> Iterator[list[Any]]:
    """Traces the code inside. Gives the log of its calls, with the numbers passed to each.

    `assignments` gives the attributes assigned so far, which a branch or a loop may not add to.
    """
    functions = _Functions(recorder, reshapes, autograd, assignments)
    with (
        _quiet(),
        enable_python_dispatcher(),
        _Operators(recorder),
        functions,
    ):
        yield functions.log


@contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch logs what it raises. Here a failed trace is tried another way, or explained."""
    loggers = map(
        logging.getLogger, (FakeTensor.__module__, "torch.fx.experimental.symbolic_shapes")
    )
    thread = threading.get_ident()
    with ExitStack() as stack:
        for logger in loggers:
            logger.addFilter(reject := lambda record: record.thread != thread)
            stack.callback(logger.removeFilter, reject)
        yield


def _swap(arg: Any, swap: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(arg, Tensor):
        # Under vmap a tensor wraps another, which is the one that reaches the operators.
        return arg if is_functorch_wrapped_tensor(arg) else swap(arg)
    if type(arg) in (list, tuple):
        return type(arg)([_swap(item, swap) for item in arg])
    return {key: _swap(item, swap) for key, item in arg.items()} if type(arg) is dict else arg


class _Functions(TorchFunctionMode):
    """Sees each call that the user's code makes into PyTorch."""

    def __init__(
        self,
        recorder: Recorder,
        reshapes: Reshapes,
        autograd: Autograd,
        assignments: Callable[[], Any],
    ) -> None:
        super().__init__()
        self.recorder, self.reshapes, self.assignments = recorder, reshapes, assignments
        self.autograd = autograd
        self.log: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self.recorder, kwargs or {}
        line = recorder.writer.line = current_line() or recorder.writer.line
        self.autograd.notice(func)
        if self.autograd.is_about_leaf(func, args):
            return func(*args, **kwargs)
        if isinstance(func, HigherOrderOperator):
            result, is_cut = self.autograd.cuts_graph(
                lambda: self._control(func, *args, **kwargs), args
            )
            if is_cut:
                raise Refusal(
                    f"needs gradients through {func.name()}.",
                    "Use a Python if or for, or call it on detached tensors under torch.no_grad().",
                )
            return result
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            return self._repoint(*args)
        if func is Tensor.__deepcopy__ and isinstance(args[0], FakeTensor):
            return self._deep_copy(*args)
        if func in (Tensor.__format__, Tensor.__repr__) and isinstance(args[0], FakeTensor):
            return f"{FakeTensor.__name__}(...)"
        if func is Tensor.storage_offset and recorder.holds(args[0]):
            return recorder.symbols.symint(recorder.view_of(args[0]).offset)
        if func in _LEAVES_THE_GRAPH:
            raise Refusal(f"calls Tensor.{func.__name__}.", "Stay with operators on tensors.")
        originals: dict[int, Tensor] = {}
        fakes: list[Tensor] = []

        def swap(tensor: Tensor) -> Tensor:
            fakes.append(self.autograd.stand_in(tensor))
            originals[id(fakes[-1])] = tensor
            return fakes[-1]

        recorder.symbols.inside_torch = True
        try:
            if func in DIFFERENTIATES:
                return self.autograd.differentiate(func, args, kwargs)
            given, named = _swap((args, kwargs), swap)
            result = self.autograd.call(_call, func, given, named, fakes)
            result = self.reshapes.watch(func, fakes, result)
        except Exception as error:
            self.autograd.notice_error(error)
            if func in DIFFERENTIATES or is_differentiating_transform_active():
                # The call cannot be repeated in eager without its graph.
                vars(error)["eager_agrees"] = False
            else:
                note_if_eager_agrees(error, recorder, func, args, kwargs)
            raise
        finally:
            recorder.symbols.inside_torch = False
        if isinstance(result, Tensor) or func is Tensor.__setitem__:
            self.log.append((line, args, kwargs))
        # `self.count += 1` assigns what the call returns, which has to be the buffer itself.
        return originals.get(id(result), result)

    def _repoint(self, tensor: Tensor, data: Tensor) -> None:
        if isinstance(tensor, FakeTensor):
            raise Refusal("assigns .data of a tensor that is not the model's.", "Use copy_.")
        alias = data.detach()
        self.recorder.fakes[id(tensor)] = (tensor, alias)
        self.recorder.repointed[id(tensor)] = alias

    def _deep_copy(self, tensor: Tensor, memo: dict[Any, Any]) -> Tensor:
        """Copies share memory where the originals do, as the two names of a tied weight do."""
        view = self.recorder.view_of(tensor)
        if view.memory not in memo:
            memo[view.memory] = view, tensor.detach().clone()
        first, twin = memo[view.memory]
        if (first.axes, first.offset) != (view.axes, view.offset):
            raise Refusal("deep-copies two different views of one tensor.", "Use clone() on each.")
        return twin.detach().requires_grad_(tensor.requires_grad)

    def _branch(self, condition: Any, side: bool, run: Callable[..., Any], given: Any) -> Any:
        start, result = len(self.log), run(*given)
        self.log[start:] = [Branch(condition, side, self.log[start:])]
        return result

    def _control(self, op: HigherOrderOperator, *args: Any, **_hints: Any) -> Any:
        before = self.assignments()
        with self:
            if op.name() == "cond":
                condition, if_true, if_false, given = args
                branches = (
                    lambda: self._branch(condition, True, if_true, given),
                    lambda: self._branch(condition, False, if_false, given),
                )
                result = control.cond(self.recorder, condition, *branches)
            elif op.name() == "while_loop":
                goes_on, step, carried, extra = args
                result = control.loop(
                    self.recorder,
                    lambda *now: goes_on(*now, *extra),
                    lambda *now: pytree.tree_leaves(step(*now, *extra)),
                    carried,
                )
            elif op.name() in SCANS:
                result = SCANS[op.name()](self.recorder, *args)
            else:
                raise Refusal(
                    f"uses {op.name()}.", "Use torch.cond, torch.while_loop or a for loop."
                )
        if self.assignments() != before:
            raise Refusal(
                f"assigns an attribute inside {op.name()}.",
                "Return the new value and assign it afterwards, or write it with copy_.",
            )
        return result


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    if func is Tensor.__getitem__ and subscripts.is_plain(args[1]):
        return subscripts.get(*args)
    if func is Tensor.__setitem__ and subscripts.is_plain(args[1]):
        return subscripts.put(*args)
    if func is Tensor.tolist:
        return args[0].tolist()
    # As operators these have to give a real bool, and not one that is known only at run time.
    if func in (torch.equal, Tensor.equal):
        return arithmetic.are_equal(*args)
    if func in (torch.allclose, Tensor.allclose):
        return torch.isclose(*args, **kwargs).all().item()
    if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and args:
        data = args[-1] if func is Tensor.new_tensor else args[0]
        is_traced = any(isinstance(x, (Tensor, *SYMBOLIC)) for x in pytree.tree_leaves(data))
        if is_traced and not isinstance(data, Tensor):
            dtype = kwargs.get("dtype", args[0].dtype if func is Tensor.new_tensor else None)
            made = tensor_of_traced(data, dtype).detach()
            return made.requires_grad_(kwargs.get("requires_grad", False))
    return func(*args, **kwargs)


class _Operators(TorchDispatchMode):
    """Sees each operator that those calls come down to, and those that rules call in turn."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self.recorder, kwargs or {}
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            return self._literal(args[0])
        args, kwargs = _swap((args, kwargs), recorder.fake)
        with self, without_function_modes():
            if torch.Tag.pointwise in op.tags:
                args = aligned(recorder, op, args, kwargs.get("out"))
            given = positional(op, args, kwargs)
            if rule := complex_rule(op) if is_complex(given) else RULES.get(op):
                result = rule(recorder, *given)
                if result is not NotImplemented:
                    return result
            return record(recorder, op, args, kwargs)

    def _literal(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        with untraced():
            value = constant(tensor.clone(memory_format=torch.contiguous_format))
            key = (constant, value.dtype, value.shape, digest(value))
        return self.recorder.tensor(self.recorder.writer.once(key, lambda: value))
