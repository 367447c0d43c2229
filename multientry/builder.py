"""Declaring a program."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal, TypeVar, overload

import attrs
import torch
from torch import nn

from multientry.lowering.capture.model.attributes import borrowed
from multientry.lowering.capture.model.calibration import calibration_calls
from multientry.lowering.capture.model.declarations import (
    BufferDeclaration,
    ConstantDeclaration,
    Declarations,
    EntryPoint,
    MethodDeclaration,
    ResetDeclaration,
)
from multientry.lowering.capture.model.script.modules import entry_point
from multientry.lowering.capture.model.trees import map_leaves
from multientry.lowering.ir.options import Options
from multientry.lowering.pipeline import lower
from multientry.notes import Note, notes_on
from multientry.program import Program
from multientry.progress import progress
from multientry.state import limits
from multientry.state.errors import Error
from multientry.verification.self_check import SelfCheck

Function = TypeVar("Function", bound=Callable[..., Any])


class Builder:
    """Collects the buffers and methods of a program. It never changes the model.

    builder = Builder()
    builder.buffer("total", torch.zeros(4))

    @builder.method(example=(torch.ones(4),))
    def step(s, x):
        return s.total.add_(x)

    builder.export().save("counter.pte")
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        max_length: int | Mapping[str, int] | None = None,
        seed: int | None = None,
    ) -> None:
        """`max_length` bounds the tensors and containers of state that grow, or each by name.

        `seed` lets methods draw random numbers, and adds the method `manual_seed(seed)`.
        """
        model = nn.Module() if model is None else model
        self._declarations = Declarations(model, max_length=max_length)
        if seed is not None:
            self._declarations = self._declarations.with_seed(seed)

    def buffer(self, name: str, initial: torch.Tensor) -> None:
        """Declares a shared buffer, at `s.<name>`, that starts as a copy of `initial`."""
        buffer = BufferDeclaration(name, initial)
        model = self._declarations.model
        if hasattr(model, name) and not hasattr(nn.Module, name):
            raise Error(
                f"The model already has an attribute {name!r}.",
                "Pick another name, or make the model's own tensor state with "
                f"builder.share({name!r}).",
            )
        total = sum(each.initial.nbytes for each in (*self._declarations.buffers, buffer))
        if total > limits.STATE_BYTES:
            raise Error(
                f"State would take {total:,} bytes, and the limit is {limits.STATE_BYTES:,}.",
                f"Make {name} smaller.",
            )
        buffer = attrs.evolve(buffer, initial=_copied(initial))
        self._declare(buffers=(*self._declarations.buffers, buffer))

    def share(self, *patterns: str) -> None:
        """Declares which of the model's tensors are state, by dotted name or glob.

        A write to any other tensor is then an error. Without `share`, state is the declared
        buffers and whatever some method writes.
        """
        shared = (*(self._declarations.shared or ()), *patterns)
        with borrowed(attrs.evolve(self._declarations, shared=shared)) as attributes:
            for pattern in patterns:
                attributes.matching(pattern)
        self._declare(shared=shared)

    @overload
    def method(
        self,
        fn: Function,
        *,
        example: tuple[Any, ...] = (),
        dynamic_shapes: Any = None,
        name: str | None = None,
    ) -> Function: ...

    @overload
    def method(
        self, *, example: tuple[Any, ...] = (), dynamic_shapes: Any = None, name: str | None = None
    ) -> Callable[[Function], Function]: ...

    def method(
        self,
        fn: Any = None,
        *,
        example: tuple[Any, ...] = (),
        dynamic_shapes: Any = None,
        name: str | None = None,
    ) -> Any:
        """Adds an entry point, and returns `fn`. Also a decorator, bare or with arguments.

        `fn` is a method bound to the model, or a function of `(s, *args)` where `s` is the model.
        `dynamic_shapes` is written as for torch.export, over the user's arguments alone.
        """
        if fn is None:
            return lambda fn: self.method(
                fn, example=example, dynamic_shapes=dynamic_shapes, name=name
            )
        if not callable(fn):
            raise Error(f"method got {fn!r}.", "Pass a function, or a method of the model.")
        function = fn.forward if isinstance(fn, nn.Module) else fn
        if isinstance(function, torch.ScriptMethod):
            function = entry_point(function, self._declarations.model)
        if name is None:
            name = getattr(function, "__name__", "<lambda>")
        if not isinstance(example, tuple | list):
            raise Error(
                f"The example of {name} is a {type(example).__name__}.",
                "Pass a tuple of arguments, as in example=(x,).",
            )
        takes_model = not inspect.ismethod(function)
        self._add(MethodDeclaration(name, function, takes_model, tuple(example), dynamic_shapes))
        return fn

    def reset(self, name: str = "reset", only: str | Iterable[str] | None = None) -> None:
        """Generates a method that restores all state, or the buffers that `only` selects."""
        patterns = only if isinstance(only, Iterable) and not isinstance(only, str) else (only,)
        self._add(ResetDeclaration(name, None if only is None else tuple(patterns)))  # type: ignore[arg-type]

    def constant(self, name: str, value: Any) -> None:
        """Adds a method that returns a fixed value, for the app to read."""
        checked = ConstantDeclaration(name, value)
        self._add(attrs.evolve(checked, value=map_leaves(_copied, value)))

    def export(
        self,
        backend: Any = "xnnpack",
        state: Literal["shared", "caller"] = "shared",
        *,
        quantize: Literal["int8", "int4"] | None = None,
        calibration: Iterable[Sequence[Any]] | None = None,
        verify: bool = True,
    ) -> Program:
        """Lowers every method into one program, and audits it.

        `backend` is "xnnpack", "portable", or ExecuTorch partitioners. With `state="caller"`,
        methods take their state as extra tensors. `quantize` shrinks the weights. It loses less
        with `calibration`, a sequence of typical calls, each as `(method name, *arguments)`.
        `verify` compares the program with eager, and raises `Mismatch` if they differ.
        """
        calls = () if calibration is None else calibration_calls(calibration, self._declarations)
        options = Options(backend, state, quantize, calls)
        self_check = SelfCheck(self._declarations, options)
        with progress() as report:
            with self_check.watching() if verify else nullcontext():
                program = Program(*lower(self._declarations, options, report))
            if verify:
                report("verify", "")
                self_check.check(program)
        for text in notes_on(program._manifest):
            warnings.warn(text, Note, stacklevel=2)
        return program

    def _add(self, entry: EntryPoint) -> None:
        self._declare(entry_points=(*self._declarations.entry_points, entry))

    def _declare(self, **changes: Any) -> None:
        self._declarations = attrs.evolve(self._declarations, **changes)


def _copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return value.detach().clone(memory_format=torch.contiguous_format)
    return value
