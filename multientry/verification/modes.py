"""The base of the modes that change what eager's operators do."""

from functools import partial
from typing import Any

from multientry.lowering.upstream.operators import HigherOrderOperator, OpOverload
from multientry.lowering.upstream.tracing import TorchDispatchMode, without_function_modes


class OperatorMode(TorchDispatchMode):
    """Passes every operator to `run`, also those in the branches of `torch.cond` and its like."""

    supports_higher_order_operators = True

    def run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, HigherOrderOperator):
            inside = (partial(self._call, arg) if callable(arg) else arg for arg in args)
            return op(*inside, **kwargs or {})
        with without_function_modes():
            return self.run(op, args, kwargs or {})

    def _call(self, function: Any, *args: Any) -> Any:
        with self:
            return function(*args)
