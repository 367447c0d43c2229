"""What export found out: the cost of each method, and the place of each constant."""

from attrs import frozen

FOR_KERNELS = "constant segment"


@frozen
class Copy:
    """A copy that a write needed because it could not go in place."""

    buffer: str
    nbytes: int
    reason: str
    line: str


@frozen
class Cost:
    """Upper bounds for one call, in bytes, and how many operators delegates and kernels run."""

    written: int = 0
    copied: int = 0
    scratch: int = 0
    delegated_operators: int = 0
    kernel_operators: int = 0
    copies: tuple[Copy, ...] = ()


@frozen
class Constant:
    """Bytes that the file stores once, at `offset` among its segments.

    `places` holds "constant segment" if kernels read them, and the name of each delegate that does.
    """

    names: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    offset: int
    places: tuple[str, ...]
    methods: tuple[str, ...]
