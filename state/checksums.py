"""The checksum that ends a program's file.

It is zlib's CRC-32, which catches every change of up to four bytes in a row, and all but one in
2**32 of the others. It finds damage, and proves nothing about who wrote a file.
"""

import zlib
from collections.abc import Iterable
from typing import BinaryIO

# A program ends with these bytes, and then the CRC of everything before it, lowest byte first.
TRAILER_MAGIC = b"multientry32"
TRAILER_BYTES = len(TRAILER_MAGIC) + 4

# Reading in pieces keeps a large file out of the process's memory.
_PIECE = 256 * 2**10


def crc_of_file(file: BinaryIO, count: int, crc: int = 0) -> int:
    """Continues `crc` over the next `count` bytes of a file."""
    while piece := file.read(min(count, _PIECE)):
        crc, count = zlib.crc32(piece, crc), count - len(piece)
    return crc


def trailer(parts: Iterable[bytes]) -> bytes:
    """The bytes that end a program with these parts."""
    crc = 0
    for part in (*parts, TRAILER_MAGIC):
        crc = zlib.crc32(part, crc)
    return TRAILER_MAGIC + crc.to_bytes(4, "little")


def matches_trailer(file: BinaryIO, size: int) -> bool | None:
    """Whether a program's bytes have the checksum at its end, or None if there is none."""
    file.seek(max(size - TRAILER_BYTES, 0))
    end = file.read(TRAILER_BYTES)
    if end[:-4] != TRAILER_MAGIC:
        return None
    file.seek(0)
    return crc_of_file(file, size - 4) == int.from_bytes(end[-4:], "little")
