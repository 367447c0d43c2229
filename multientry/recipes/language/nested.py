"""Finding and replacing the values inside a nest of dicts, lists, tuples and objects."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

Path = tuple[Any, ...]


def leaves(item: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(item, dict):
        children: Any = item.items()
    elif isinstance(item, list | tuple):
        children = enumerate(item)
    elif isinstance(item, torch.Tensor | nn.Module | PreTrainedConfig) or callable(item):
        yield path, item
        return
    elif hasattr(item, "__dict__"):
        children = vars(item).items()
    else:
        yield path, item
        return
    for key, child in children:
        yield from leaves(child, (*path, key))


def get(item: Any, path: Path) -> Any:
    for key in path:
        item = item[key] if isinstance(item, dict | list | tuple) else getattr(item, key)
    return item


def put(item: Any, path: Path, value: Any) -> None:
    owner, key = get(item, path[:-1]), path[-1]
    if isinstance(owner, tuple):
        put(item, path[:-1], (*owner[:key], value, *owner[key + 1 :]))
    elif isinstance(owner, dict | list):
        owner[key] = value
    else:
        setattr(owner, key, value)
