"""Telling a fault from rounding, by what float32 eager itself loses to float64.

The norm of values near 4,000, for one, keeps only a few digits in float32, and the file may round
them another way. Eager is run again only when a difference is beyond the tolerance.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from attrs import define
from torch import Tensor
from torch.overrides import TorchFunctionMode

from multientry.lowering.capture.model.trees import map_leaves
from multientry.sessions.parameters import binder
from multientry.state.signature import Signature
from multientry.verification.calls import Call
from multientry.verification.comparison import Difference, Excess, named_leaves, widest
from multientry.verification.eager import WIDER, Eager

# A kernel that adds in order typically loses ten times what eager's pairwise sums do.
_FACTOR = 32
# Eager may round well by luck, so its loss is also measured with the arguments scaled by these.
_SCALES = (1.0, 0.99, 0.98, 0.97, 0.96, 0.95, 0.94, 0.93)
# After two measurements, luck cannot account for a difference this many times the allowance.
_HOPELESS = 64


@define
class _Run:
    """Eager in one precision. It keeps its state, so it makes each call of a sequence once."""

    scale: float
    is_wide: bool
    done: int = 0
    state: Any = None
    returned: Any = None


class Rounding:
    """Serves one sequence of calls from the initial state, which may grow between questions."""

    def __init__(self, eager: Eager, signatures: Mapping[str, Signature]) -> None:
        self._eager, self._signatures = eager, signatures
        self._pairs = [(_Run(scale, False), _Run(scale, True)) for scale in _SCALES]

    def explains(self, found: Sequence[Difference], calls: Sequence[Call]) -> bool:
        """Whether rounding accounts for every element that differs after the last of `calls`."""
        excesses = {
            d.where: d.excess for d in found if d.excess and d.excess.amounts.isfinite().all()
        }
        if not found or len(excesses) < len(found):
            return False
        kept = self._eager.checkpoint()
        try:
            return self._covers(excesses, calls)
        finally:
            self._eager.install(kept)

    def _covers(self, excesses: dict[str, Excess], calls: Sequence[Call]) -> bool:
        amounts = torch.cat([excess.amounts for excess in excesses.values()])
        allowed = torch.zeros_like(amounts)
        for number, pair in enumerate(self._pairs):
            try:
                narrow, wide = (self._outcome(run, calls) for run in pair)
                losses = [_loss(narrow[w], wide[w])[e.positions] for w, e in excesses.items()]
            except Exception:  # The code may not run in float64, or on the scaled arguments.
                return False
            allowed = torch.maximum(allowed, _FACTOR * torch.cat(losses))
            if (amounts <= allowed).all():
                return True
            if number and amounts.max() > _HOPELESS * allowed.max():
                break
        return False

    def _outcome(self, run: _Run, calls: Sequence[Call]) -> dict[str, Any]:
        """Each buffer, result and argument after the last call, by the name of its difference."""

        def prepared(leaf: Any) -> Any:
            if not (isinstance(leaf, Tensor) and leaf.dtype in WIDER):
                return leaf
            return (leaf * run.scale).to(WIDER[leaf.dtype] if run.is_wide else leaf.dtype)

        eager = self._eager
        if run.done:
            eager.install(run.state)
        else:
            eager.restart()
        for call in calls[run.done :]:
            args, kwargs = map_leaves(prepared, call.fresh_arguments())
            if run.is_wide:  # Before each call, as a reset brings back float32.
                eager.widen()
            result = eager.call(call.method, args, kwargs, _Precision(run.is_wide))
            run.returned = [*named_leaves("result", result)]
            signature = self._signatures[call.method]
            bound = binder(call.method, signature)(args, kwargs)
            for parameter, value in zip(signature.parameters, bound, strict=True):
                run.returned += named_leaves(f"argument {parameter.name}", value)
        run.done, run.state = len(calls), eager.checkpoint()
        return dict(run.returned) | {f"buffer {name}": x for name, x in eager.state().items()}


def _loss(narrow: Tensor | float, wide: Tensor | float) -> Tensor:
    if widest(narrow).shape != widest(wide).shape:
        raise ValueError("the shape depends on the precision")
    return (widest(narrow) - widest(wide)).abs().nan_to_num(nan=0, posinf=0).reshape(-1)


class _Precision(TorchFunctionMode):
    """If `is_wide`, computes in float64 wherever the code has or asks for float32.

    The float32 run has this mode too, because some of PyTorch's layers take another path under any.
    """

    def __init__(self, is_wide: bool) -> None:
        super().__init__()
        self._is_wide = is_wide

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._is_wide:
            return func(*args, **kwargs or {})
        func = Tensor.double if func is Tensor.float else func
        return _wider(func(*_wider(args), **_wider(kwargs or {})))


def _wider(arg: Any) -> Any:
    if type(arg) in (list, tuple):
        return type(arg)(map(_wider, arg))
    if type(arg) is dict:
        return {key: _wider(item) for key, item in arg.items()}
    if isinstance(arg, Tensor):
        return arg.to(WIDER[arg.dtype]) if arg.dtype in WIDER else arg
    return WIDER.get(arg, arg) if isinstance(arg, torch.dtype) else arg
