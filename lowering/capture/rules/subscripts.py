"""`x[...]` as operators. PyTorch's own subscripts ask for the values of symbolic bounds."""

from typing import Any

import torch
from torch import Tensor

from multientry.lowering.upstream.tracing import is_functorch_wrapped_tensor

aten = torch.ops.aten


def is_plain(subscript: Any) -> bool:
    """Whether it is free of the rare forms, such as `True`, that are left to PyTorch."""
    return all(map(_is_plain_item, _items(subscript)))


def get(x: Tensor, subscript: Any) -> Tensor:
    view, indices = _apply(x, subscript)
    return aten.index.Tensor(view, indices) if indices else view


def put(x: Tensor, subscript: Any, update: Any) -> None:
    view, indices = _apply(x, subscript)
    if not isinstance(update, Tensor):
        update = torch.full((), update, dtype=x.dtype)
    if indices:
        aten.index_put_.default(view, indices, update)
    else:
        view.copy_(update)


def _items(subscript: Any) -> tuple[Any, ...]:
    return subscript if isinstance(subscript, tuple) else (subscript,)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _is_plain_item(item: Any) -> bool:
    if isinstance(item, list):
        return bool(item) and all(type(entry) is int for entry in item)
    is_basic = item is None or item is ... or type(item) in (int, torch.SymInt, slice)
    return is_basic or isinstance(item, Tensor)


def _number(item: Any) -> Any:
    return item.item() if isinstance(item, Tensor) else item


def _apply(x: Tensor, subscript: Any) -> tuple[Tensor, list[Tensor | None]]:
    """The view that the basic items give, and the tensor indices into that view."""
    items = _items(subscript)
    named = sum(i.dim() if _is_mask(i) else i is not None and i is not ... for i in items)
    if named > x.dim():
        raise IndexError(f"too many indices for a tensor of {x.dim()} dimensions")
    view, dim, rest = aten.alias.default(x), 0, x.dim() - named
    indices: list[Tensor | None] = []
    for item in items:
        if item is ...:
            dim, indices, rest = dim + rest, indices + [None] * rest, 0
        elif item is None or isinstance(item, slice):
            if item is None:
                view = view.unsqueeze(dim)
            elif any(bound is not None for bound in (item.start, item.stop, item.step)):
                step = 1 if item.step is None else _number(item.step)
                view = aten.slice.Tensor(view, dim, _number(item.start), _number(item.stop), step)
            dim, indices = dim + 1, [*indices, None]
        elif _is_mask(item) and not item.dim():
            view, dim, indices = view.unsqueeze(dim), dim + 1, [*indices, item[None]]
        elif isinstance(item, list) or (
            isinstance(item, Tensor) and (item.dim() or is_functorch_wrapped_tensor(item))
        ):
            indices.append(torch.tensor(item) if isinstance(item, list) else item)
            dim += item.dim() if _is_mask(item) else 1  # type: ignore[union-attr]
        else:
            view = aten.select.int(view, dim, _number(item))
    while indices and indices[-1] is None:
        indices.pop()
    return view, indices
