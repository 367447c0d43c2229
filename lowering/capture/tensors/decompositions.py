"""The operators that are being written as others, from the one that the user called inwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from multientry.state.errors import Error


class Decompositions:
    def __init__(self) -> None:
        self._open: list[Any] = []

    @contextmanager
    def of(self, op: Any) -> Iterator[None]:
        if self.is_circular(op):
            raise self.no_kernel(op)
        self._open.append(op)
        try:
            yield
        finally:
            self._open.pop()

    def is_circular(self, op: Any) -> bool:
        return self._open.count(op) > 1

    def no_kernel(self, op: Any, case: str = "") -> Error:
        called = self._open[0] if self._open else op
        part = "" if called is op else f" (part of {called})"
        return Error(
            f"ExecuTorch has no kernel for {op}{case}{part}.",
            "Write it with other operators, or compute it outside the program.",
        )
