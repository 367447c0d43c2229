"""Letting a mapped file's pages leave memory."""

import ctypes
import mmap
import os
import sys
from pathlib import Path


def release_pages(source: str) -> None:
    """Undoes the lock that ExecuTorch's binding puts on the constants of a file.

    The lock keeps all of an embedding table resident, though a lookup reads one row. Pages come
    back from the file as they are read. `source` is the file's descriptor, as a path.
    """
    if sys.platform != "linux":
        return
    libc, path = ctypes.CDLL(None), os.readlink(os.fsencode(source))
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, *_, mapped = line.split(maxsplit=5)
        if mapped == path and permissions.startswith(b"r-"):
            start, end = (int(address, 16) for address in span.split(b"-"))
            pages = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            libc.munlock(*pages)
            libc.madvise(*pages, mmap.MADV_RANDOM)
            libc.madvise(*pages, mmap.MADV_DONTNEED)
