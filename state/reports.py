"""What export found out: the cost of each method, and the place of each constant."""

from typing import Literal

from attrs import frozen

from multientry.state.advice import advice_for

FOR_KERNELS = "constant segment"
# The constants that go with a quantised weight have its name, and then one of these.
SCALES, INPUT_SCALES, OFFSETS = " scales", " input scales", " offsets"


@frozen
class Copy:
    """A copy that a write needed because it could not go in place."""

    buffer: str
    nbytes: int
    reason: str
    line: str


@frozen
class SlowKernel:
    """The costliest of the kernels that go element by element, with the share of time of all."""

    kernel: str
    line: str
    share: float

    def note(self, method: str) -> str:
        place = f" at {self.line}" if self.line else ""
        return (
            f"{method} spends an estimated {self.share:.0%} of its time in slow kernels, above all "
            f"{self.kernel}{place}\n{advice_for(self.kernel)} `multientry profile` measures it."
        )


@frozen
class Cost:
    """Upper bounds for one call, in bytes, and how many operators delegates and kernels run."""

    written: int = 0
    copied: int = 0
    scratch: int = 0
    delegated_operators: int = 0
    kernel_operators: int = 0
    copies: tuple[Copy, ...] = ()
    slow: SlowKernel | None = None
    # The custom operators for which stock ExecuTorch has no kernel.
    kernels_of_the_app: tuple[str, ...] = ()


@frozen
class Quantization:
    """How a weight was quantised. Its layer sums over its `input_dims`.

    With `rounds_inputs`, the layer's input is rounded to 8 bits as it runs. With `rotates_inputs`,
    it is first mixed in blocks of 32, once for all the weights named in `same_input`. A weight is
    "given" if the model came with it quantised.
    """

    bits: int
    input_dims: tuple[int, ...]
    rounds_inputs: bool = False
    origin: Literal["rounded", "calibrated", "given"] = "rounded"
    rotates_inputs: bool = False
    same_input: tuple[str, ...] = ()


@frozen
class Constant:
    """Bytes that the file stores once, at `offset` among its segments.

    `places` holds "constant segment" if kernels read them, and the name of each delegate that does.
    In a quantised export, `left_because` says why a weight is still in floating point.
    """

    names: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    offset: int
    places: tuple[str, ...]
    methods: tuple[str, ...]
    quantization: Quantization | None = None
    left_because: str = ""
