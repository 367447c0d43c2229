"""Letting pages leave memory: those of a mapped file, and those of state that are all zeros."""

import ctypes
import mmap
import os
import sys
from pathlib import Path

import torch

from multientry.state.layout import aligned

# Other systems do not promise zeros from a page that has been given back.
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
# For less than this, a system call takes longer than writing zeros.
_LEAST_RELEASED = 64 * 2**10


def clear(tensor: torch.Tensor) -> None:
    """Sets a contiguous tensor to zeros. Its whole pages take no memory until they are written."""
    data = tensor.view(-1).view(torch.uint8)
    start = aligned(data.data_ptr(), mmap.PAGESIZE) - data.data_ptr()
    size = (len(data) - start) // mmap.PAGESIZE * mmap.PAGESIZE
    pages = ctypes.c_void_p(data.data_ptr() + start), ctypes.c_size_t(size)
    if _LIBC and size >= _LEAST_RELEASED and _LIBC.madvise(*pages, mmap.MADV_DONTNEED) == 0:
        data[:start].zero_()
        data = data[start + size :]
    data.zero_()


def release_pages(source: str) -> None:
    """Undoes the lock that ExecuTorch's binding puts on the constants of a file.

    The lock keeps all of an embedding table resident, though a lookup reads one row. Pages come
    back from the file as they are read. `source` is the file's descriptor, as a path.
    """
    if _LIBC is None:
        return
    path = os.readlink(os.fsencode(source))
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, *_, mapped = line.split(maxsplit=5)
        if mapped == path and permissions.startswith(b"r-"):
            start, end = (int(address, 16) for address in span.split(b"-"))
            pages = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            _LIBC.munlock(*pages)
            _LIBC.madvise(*pages, mmap.MADV_RANDOM)
            _LIBC.madvise(*pages, mmap.MADV_DONTNEED)
