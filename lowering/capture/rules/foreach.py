"""`_foreach_add` and the like, with which optimisers apply an operator to each tensor of a list.

They have neither kernels nor decompositions.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from multientry.lowering.upstream.operators import OpOverload, name_of, schema_of

aten = torch.ops.aten
# These take other arguments than the operator of the same name.
_SINGLES: dict[str, Callable[..., Tensor]] = {
    "addcdiv": lambda x, y, z, value=1: x.addcdiv(y, z, value=value),
    "addcmul": lambda x, y, z, value=1: x.addcmul(y, z, value=value),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
}


def for_each(op: OpOverload, args: tuple[Any, ...], kwargs: Any) -> list[Tensor] | None:
    name = name_of(op).removeprefix("_foreach_")
    if name.startswith("addc") and isinstance(args[-1], Tensor):
        args = (*args[:-1], [value.item() for value in args[-1].unbind()])

    def apply(*given: Any) -> Tensor:
        single = _SINGLES.get(name.removesuffix("_"))
        if single is None:
            return getattr(aten, name)(*given, **kwargs)
        result = single(*given, **kwargs)
        return given[0].copy_(result) if name.endswith("_") else result

    lists = [arg for arg in args if isinstance(arg, list)]
    if len(set(map(len, lists))) > 1:
        raise RuntimeError(f"the lists given to {op} differ in length")
    results = [
        apply(*(arg[index] if isinstance(arg, list) else arg for arg in args))
        for index in range(len(lists[0]))
    ]
    return results if schema_of(op).returns else None
