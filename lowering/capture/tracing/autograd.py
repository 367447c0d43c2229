"""PyTorch's own autograd, run over a trace, whose backward operators are recorded as any other.

The leaves of its graph are the model's real parameters, so `.grad`, hooks and `requires_grad` work
as in eager. Each use of a parameter gets a fake view of it. The graph lasts for one call only.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from multientry.lowering.capture.model.attributes import Attributes
from multientry.lowering.capture.model.interrupts import Outdated, Restart
from multientry.lowering.capture.model.knowledge import Learning
from multientry.lowering.capture.rules import RULES
from multientry.lowering.capture.tensors.recorder import Memory, Recorder
from multientry.lowering.upstream.operators import is_composite, name_of
from multientry.lowering.upstream.pytrees import pytree
from multientry.lowering.upstream.tracing import (
    FakeTensor,
    are_transforms_active,
    below_autograd,
    is_differentiating_transform_active,
    is_functorch_wrapped_tensor,
    prepare_autograd_threads,
    preserved_versions,
    untraced,
)
from multientry.state.errors import Refusal

aten = torch.ops.aten
_TENSOR: Any = Tensor
DIFFERENTIATES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_ADDS_HOOK = (Tensor.register_hook, Tensor.register_post_accumulate_grad_hook)
_NEEDS_GRAPH = {*DIFFERENTIATES, *_ADDS_HOOK, Tensor.retain_grad}
_GETTERS = {getattr(Tensor, n).__get__ for n in ("grad", "requires_grad", "is_leaf", "grad_fn")}
_SETTERS = {_TENSOR.grad.__set__, _TENSOR.requires_grad.__set__, Tensor.requires_grad_}
_WRITES = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "pow", "mod")}
_WRITES |= {"__ifloordiv__", "__setitem__"}
# Autograd would take these apart, and the rules make better code of them whole.
_LAYERS = {name_of(op) for op in RULES if is_composite(op) and not op.is_view}
_LAYERS = {name for name in _LAYERS if not name.endswith("_")} | {"multi_head_attention_forward"}


class _Boundary(torch.autograd.Function):
    """Stands for the graph that a tensor had before the call, which a file does not keep."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, _anchor: Tensor, name: str) -> Tensor:
        ctx.label = name
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *_grads: Tensor) -> NoReturn:
        raise Refusal(
            f"sends a gradient through {ctx.label} to what was computed before the call.",
            "Store it with .detach(), or compute it in the call that takes the gradient.",
        )


class Autograd:
    """Autograd in one trace of one method."""

    def __init__(
        self, recorder: Recorder, attributes: Attributes, learning: Learning, method: str
    ) -> None:
        self._recorder, self._learning, self._method = recorder, learning, method
        self._attributes = attributes
        self.is_on = recorder.shapes.has_autograd = method in learning.grad_modes
        # Counts the calls that add to the graph or run it.
        self._steps = 0

    @contextmanager
    def active(self, slots: Mapping[str, Memory]) -> Iterator[None]:
        """`slots` hold the tensors of the Python state, by name."""
        if not self.is_on:
            # Without autograd, operators such as linear and lstm arrive whole.
            with torch.inference_mode():
                yield
            return
        prepare_autograd_threads()
        recorder, tensors = self._recorder, self._attributes.tensors
        real = tuple(x for x in tensors.values() if not x.is_inference())
        with torch.inference_mode(False), preserved_versions(real):
            for name in self._learning.attached:
                if name in slots:
                    _attach(recorder.first_tensor(slots[name]), name)
                elif name in tensors:
                    _attach(recorder.fake(tensors[name]), name)
            with torch.set_grad_enabled(self._learning.grad_modes[self._method]):
                yield

    def notice(self, func: Any) -> None:
        """Starts the trace again if this call needs an autograd that is off."""
        learning = self._learning
        if func in _NEEDS_GRAPH and not are_transforms_active() and not learning.is_on:
            learning.is_on, learning.grad_modes = True, {self._method: True}
            raise Restart("a method takes gradients, so any may leave a graph on the state")
        if not self.is_on and (func in _NEEDS_GRAPH or is_differentiating_transform_active()):
            self._restart(learning.is_on, "it needs autograd")

    def notice_error(self, func: Any, args: Any, kwargs: Any) -> None:
        """Starts the trace again if this call may have failed for the mode that it ran in."""
        if not self.is_on and not torch.is_inference_mode_enabled():
            self._restart(self._learning.is_on, "it leaves inference mode")
        name = getattr(func, "__name__", "")
        is_in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        targets = pytree.tree_leaves([args[:1] if is_in_place else (), kwargs.get("out")])
        if self._learning.grad_modes.get(self._method) and torch.is_grad_enabled():
            gradients, recorder = self._attributes.gradients, self._recorder
            trained = {
                recorder.memory_of(real)
                for real, _ in list(recorder.fakes.values())
                if id(real) in gradients
            }
            if any(
                x.requires_grad and recorder.memory_of(x) in trained
                for x in filter(torch.is_tensor, targets)
            ):
                self._restart(False, "it writes a parameter, which eager allows only under no_grad")

    def _restart(self, has_gradients: bool, reason: str) -> NoReturn:
        self._learning.grad_modes[self._method] = has_gradients
        raise Restart(
            f"{self._method} is traced with autograd, as {reason}", outdated=Outdated.METHOD
        )

    def is_about_leaf(self, func: Any, args: Any) -> bool:
        """Whether a call has to get a tensor of the model itself, and not its stand-in."""
        if not (func in _GETTERS or func in _SETTERS or func in _ADDS_HOOK) or _is_traced(args[0]):
            return False
        is_leaf = id(args[0]) in self._attributes.gradients
        if func in _ADDS_HOOK or (self._learning.is_on and func in _SETTERS and not is_leaf):
            raise Refusal(
                "adds a hook to a tensor of the model, or has autograd track a buffer.",
                "Do that before export, as in __init__.",
            )
        return is_leaf

    def stand_in(self, tensor: Tensor) -> Tensor:
        is_new = id(tensor) not in self._recorder.fakes
        fake = self._recorder.fake(tensor)
        if self.is_on and fake is not tensor and tensor.requires_grad:
            if id(tensor) in self._attributes.gradients:
                return aten.alias.default(tensor)
            if is_new:
                names = self._recorder.sources.locate(tensor).source.names
                _attach(fake, next(filter(None, names), "a tensor from outside the model"))
        return fake

    def call(
        self, run: Callable[..., Any], func: Any, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        """Has `run` make a call on stand-ins. A frozen layer is traced as if nothing learnt."""
        if not self.is_on:
            return run(func, args, kwargs)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            self._steps += 1
            if func is torch.lstm and not args[0].requires_grad:
                # Otherwise PyTorch picks one fused operator of oneDNN's for the whole layer.
                args = (args[0] + torch.zeros((), requires_grad=True), *args[1:])
        elif getattr(func, "__name__", "") in _LAYERS and not are_transforms_active():
            with below_autograd():
                return run(func, args, kwargs)
        return run(func, args, kwargs)

    def differentiate(self, func: Any, args: Any, kwargs: Any) -> Any:
        def own(tensor: Tensor) -> Tensor:
            is_own = _is_traced(tensor) or id(tensor) in self._attributes.gradients
            return tensor if is_own else self.stand_in(tensor)

        self._steps += 1
        args, kwargs = pytree.tree_map_only(Tensor, own, (args, kwargs))
        outputs = [x for x in pytree.tree_leaves(args[:1]) if isinstance(x, Tensor)]
        if not all(output.requires_grad for output in outputs):
            raise Refusal(
                "takes a gradient of a value that does not require one.",
                "Compute it outside torch.no_grad(), from parameters that have requires_grad. "
                "Update those inside torch.no_grad().",
            )
        return func(*args, **kwargs)

    def cuts_graph(self, run: Callable[[], Any], given: Any = ()) -> tuple[Any, bool]:
        """Runs a branch or a loop of the file, whose results are new tensors with no graph.

        Returns its result, and whether a gradient could be lost that way.
        """
        recorder = self._recorder
        steps, merged = self._steps, set(recorder.copies.origins)
        result = run()
        if not self.is_on:
            return result, False
        origins = {
            m
            for new in recorder.copies.origins.keys() - merged
            for m in recorder.copies.origins[new]
        }
        with untraced():
            passed = [x for x in pytree.tree_leaves(given) if torch.is_tensor(x)]
            is_passed = torch.is_grad_enabled() and any(x.requires_grad for x in passed)
            is_merged = bool(origins) and not origins.isdisjoint(recorder.differentiable())
        return result, steps != self._steps or is_passed or is_merged

    def check_state(
        self, assigned: Mapping[str, Tensor], slots: Mapping[str, Tensor], is_changed: bool
    ) -> None:
        """Takes note of the graphs that a call leaves on the state, if it changes any tensor."""
        learning, tensors = self._learning, self._attributes.tensors
        if not learning.is_on:
            return
        if is_changed and not self.is_on:
            self._restart(True, "it may leave a graph on the state")
        fakes = self._recorder.fakes
        written = {name: fakes[id(x)][1] for name, x in tensors.items() if id(x) in fakes}
        for name, tensor in {**assigned, **slots}.items():
            was_leaf = name in assigned and id(tensors[name]) in self._attributes.gradients
            if was_leaf or (tensor.requires_grad and tensor.is_leaf):
                raise Refusal(
                    f"assigns {name} a new tensor, and autograd trains one of the two.",
                    "Make it an nn.Parameter, and write it in place under torch.no_grad().",
                )
        held = (*written.items(), *assigned.items(), *slots.items())
        if new := {name for name, x in held if x.requires_grad} - learning.attached:
            learning.attached |= new
            raise Restart(f"{min(new)} may have a graph behind it")


def _is_traced(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor) or is_functorch_wrapped_tensor(tensor)


def _attach(fake: Tensor, name: str) -> None:
    if fake.is_floating_point() or fake.is_complex():
        with untraced(), torch.enable_grad():
            _Boundary.apply(fake, torch.zeros((), requires_grad=True), name)
