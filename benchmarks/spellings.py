"""Ways to write, or read, about one row of a cache. All take the same arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.workloads import HEAD, HEADS, Cache, Workload, noise


def _number(s: Any, position: Tensor, length: int = 1) -> int:
    # torch.export needs these bounds to slice at a run-time position.
    start: Any = position.item()
    torch._check(start >= 0)
    torch._check(start + length <= s.cache.shape[2])
    return start


def empty(s: Any, row: Tensor, position: Tensor) -> None:
    pass


def index_copy(s: Any, row: Tensor, position: Tensor) -> None:
    s.cache.index_copy_(2, position, row)


def subscript(s: Any, row: Tensor, position: Tensor) -> None:
    s.cache[:, :, position] = row


def fixed_slice(s: Any, row: Tensor, position: Tensor) -> None:
    s.cache[:, :, 5:6] = row


def run_time_slice(s: Any, row: Tensor, position: Tensor) -> None:
    start = _number(s, position)
    s.cache[:, :, start : start + 1] = row


def narrow(s: Any, row: Tensor, position: Tensor) -> None:
    s.cache.narrow(2, _number(s, position), 1).copy_(row)


def select(s: Any, row: Tensor, position: Tensor) -> None:
    s.cache.select(2, _number(s, position)).copy_(row[:, :, 0])


def several_indices(s: Any, row: Tensor, position: Tensor) -> None:
    s.cache[:, torch.arange(HEADS), position] = row[:, :, 0]


def negative_index(s: Any, row: Tensor, position: Tensor) -> None:
    s.cache[:, :, -position] = row


def broadcast(s: Any, row: Tensor, position: Tensor) -> None:
    s.cache[:, :, position] = row[0, 0, 0]


def add_to_region(s: Any, row: Tensor, position: Tensor) -> None:
    s.cache[:, :, position] += row


def reassign(s: Any, row: Tensor, position: Tensor) -> None:
    s.cache = s.cache.index_copy(2, position, row)


def two_writes(s: Any, row: Tensor, position: Tensor) -> None:
    s.cache.index_copy_(2, position, row)
    s.cache[:, :, 0:1] = row


def read_row(s: Any, row: Tensor, position: Tensor) -> Tensor:
    return s.cache.index_select(2, position)


SPELLINGS: dict[str, Callable[..., Any]] = {
    "index_copy_": index_copy,
    "subscript": subscript,
    "fixed slice": fixed_slice,
    "run-time slice": run_time_slice,
    "narrow": narrow,
    "select": select,
    "several indices": several_indices,
    "negative index": negative_index,
    "broadcast value": broadcast,
    "+= on a region": add_to_region,
    "reassignment": reassign,
    "two writes": two_writes,
    "read of a row": read_row,
}


def on_cache(function: Callable[..., Any], rows: int) -> Workload:
    arguments = noise(1, HEADS, 1, HEAD), torch.tensor([3])
    return Workload(f"{function.__name__}-{rows}", lambda: Cache(rows, function), arguments)
