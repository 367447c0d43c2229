"""What the user asked of an export."""

from typing import Any, Literal

from attrs import frozen

from multientry.state.errors import Error


@frozen(eq=False)
class Options:
    backend: Any
    state: Literal["shared", "caller"]
    quantize: Literal["int8", "int4"] | None
    calibration: tuple[Any, ...] = ()

    def __attrs_post_init__(self) -> None:
        is_partitioners = all(hasattr(each, "ops_to_not_decompose") for each in self.partitioners)
        if self.backend not in ("xnnpack", "portable") and not is_partitioners:
            raise Error(
                f"{self.backend!r} is not a backend.",
                'Pass "xnnpack", "portable", or ExecuTorch partitioners.',
            )
        if self.state not in ("shared", "caller"):
            raise Error(f"{self.state!r} is not a layout of state.", 'Pass "shared" or "caller".')
        if self.quantize not in (None, "int8", "int4"):
            raise Error(f"{self.quantize!r} is not a quantisation.", 'Pass "int8", "int4" or None.')
        if self.quantize and self.backend != "xnnpack":
            raise Error("Only XNNPACK runs quantised weights.", 'Pass backend="xnnpack".')
        if self.calibration and not self.quantize:
            raise Error("Calibration serves only to quantise.", 'Pass quantize="int8" or "int4".')

    @property
    def partitioners(self) -> list[Any]:
        return list(self.backend) if isinstance(self.backend, list | tuple) else [self.backend]

    @property
    def backend_name(self) -> str:
        if isinstance(self.backend, str):
            return self.backend
        return ", ".join(type(each).__name__ for each in self.partitioners) or "portable"
