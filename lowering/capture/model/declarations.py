"""What the user declared, checked as it is declared."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from fnmatch import fnmatchcase
from typing import Any

import torch
from attrs import Factory, evolve, field, frozen
from torch import nn

from multientry.lowering.capture.model.lines import calls_methods
from multientry.lowering.capture.model.trees import describe
from multientry.lowering.capture.random.reseeding import refusing_reseeding
from multientry.lowering.capture.random.stream import COUNTER, MANUAL_SEED, SEED, manual_seed
from multientry.state import limits
from multientry.state.errors import Error
from multientry.state.manifest import RESERVED_PREFIX, RESET_STATE


def _method_name(_record: object, _field: object, name: str) -> None:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise Error(f"{name!r} cannot name a method.", "Pass a printable string as name=.")
    if name == "<lambda>":
        raise Error("A lambda has no name of its own.", 'Pass one, as in method(fn, name="step").')
    if name == RESET_STATE or name.startswith(RESERVED_PREFIX):
        raise Error(
            f"The method name {name!r} is reserved: every file has {RESET_STATE} and methods that "
            f"start with {RESERVED_PREFIX}.",
            "Pass another as name=.",
        )


def _patterns(_record: object, _field: object, patterns: tuple[str, ...] | None) -> None:
    for pattern in patterns or ():
        if not isinstance(pattern, str):
            raise Error(
                f"A pattern is a dotted name or a glob, not a {type(pattern).__name__}.",
                'Pass strings, such as "layers.*.cache".',
            )


def _bounds(_record: object, _field: object, max_length: Any) -> None:
    by_name = max_length if isinstance(max_length, Mapping) else {"*": max_length}
    _patterns(None, None, tuple(by_name))
    for bound in () if max_length is None else by_name.values():
        if type(bound) is not int or not 1 <= bound <= limits.TENSOR_ELEMENTS:
            raise Error(
                f"max_length holds {bound!r}.",
                f"Pass a whole number from 1 to {limits.TENSOR_ELEMENTS:,}, or a dict of them.",
            )


@frozen(eq=False)
class BufferDeclaration:
    name: str
    initial: torch.Tensor

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or "." in self.name:
            raise Error(f"{self.name!r} cannot name a buffer.", "Pass a string with no dot in it.")
        if not isinstance(self.initial, torch.Tensor):
            raise Error(
                f"The initial value of {self.name} is a {type(self.initial).__name__}.",
                "Pass a tensor, such as torch.zeros(4) or torch.tensor(0).",
            )
        describe(self.initial, f"The initial value of {self.name}")


@frozen(eq=False)
class MethodDeclaration:
    """`function` is bound to a module, or takes the model first."""

    name: str = field(validator=_method_name)
    function: Callable[..., Any]
    takes_model: bool
    example: tuple[Any, ...]
    dynamic_shapes: Any

    def __attrs_post_init__(self) -> None:
        for name, value in self.arguments().items():
            describe(value, f"Argument {name} of {self.name}")

    def signature(self) -> inspect.Signature:
        """The signature that the method's callers see."""
        whole = inspect.signature(self.function)
        parameters = list(whole.parameters.values())
        if self.takes_model and not parameters:
            raise Error(f"{self.name} takes no module.", f"Write it as def {self.name}(s, ...).")
        if self.takes_model and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
            del parameters[0]
        return whole.replace(parameters=parameters)

    def arguments(self) -> dict[str, Any]:
        """The example by parameter, with defaults. It may go on into keyword-only parameters."""
        signature = self.signature()
        kinds = [parameter.kind for parameter in signature.parameters.values()]
        keyword_only = inspect.Parameter.KEYWORD_ONLY
        split = len(self.example)
        if keyword_only in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
            split = kinds.index(keyword_only)
        names = [p.name for p in signature.parameters.values() if p.kind is keyword_only]
        if len(self.example) > split + len(names):
            split = len(self.example)
        keywords = dict(zip(names, self.example[split:], strict=False))
        try:
            bound = signature.bind(*self.example[:split], **keywords)
        except TypeError as error:
            raise Error(
                f"The example does not fit {self.name}{signature}: {error}.",
                "Pass example= a tuple with a value for each parameter.",
            ) from None
        bound.apply_defaults()
        return dict(bound.arguments)

    @calls_methods
    def call(
        self, model: nn.Module, arguments: dict[str, Any], callee: Callable[[Any], Any]
    ) -> Any:
        """Runs what `callee` gives for the Python method, on a value for each parameter."""
        bound = inspect.BoundArguments(self.signature(), arguments)
        first = (model,) if self.takes_model else ()
        with refusing_reseeding() if SEED in vars(model) else nullcontext():
            return callee(self.function)(*first, *bound.args, **bound.kwargs)


@frozen
class ResetDeclaration:
    name: str = field(validator=_method_name)
    only: tuple[str, ...] | None = field(validator=_patterns)


@frozen(eq=False)
class ConstantDeclaration:
    name: str = field(validator=_method_name)
    value: Any

    def __attrs_post_init__(self) -> None:
        describe(self.value, f"The constant {self.name}")


EntryPoint = MethodDeclaration | ResetDeclaration | ConstantDeclaration


@frozen(eq=False)
class Declarations:
    """`shared` is None until the user calls `share`.

    The integers of the buffers in `rounded` stand for floats, which `verify` lets differ a little.
    The methods in `for_runners` work without `reset_state`, which ExecuTorch's runners never call.
    `reached` collects, by id, the functions that a trace ran and that no name in the code leads to.
    """

    model: nn.Module
    buffers: tuple[BufferDeclaration, ...] = ()
    shared: tuple[str, ...] | None = field(default=None, validator=_patterns)
    entry_points: tuple[EntryPoint, ...] = ()
    max_length: int | Mapping[str, int] | None = field(default=None, validator=_bounds)
    rounded: frozenset[str] = frozenset()
    for_runners: frozenset[str] = frozenset()
    reached: dict[int, Any] = Factory(dict)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise Error(
                f"Builder got a {type(self.model).__name__}.", "Pass an nn.Module, or nothing."
            )
        if any(map(nn.parameter.is_lazy, (*self.model.parameters(), *self.model.buffers()))):
            raise Error("The model has a lazy layer with no weights yet.", "Call the model once.")
        _check_names("method", [entry.name for entry in self.entry_points], limits.METHODS)
        _check_names("buffer", [buffer.name for buffer in self.buffers], limits.BUFFERS)

    def with_seed(self, seed: int) -> "Declarations":
        """Adds the generator of random numbers as two buffers, and the method that seeds it."""
        if type(seed) is not int or not -(2**63) <= seed < 2**64:
            raise Error(f"seed is {seed!r}.", "Pass a whole number that fits 64 bits, such as 0.")
        signed = seed - 2**64 if seed >= 2**63 else seed
        initial = {SEED: signed, COUNTER: 0}
        buffers = [BufferDeclaration(name, torch.tensor(value)) for name, value in initial.items()]
        method = MethodDeclaration(MANUAL_SEED, manual_seed, True, (1,), None)
        return evolve(
            self, buffers=(*self.buffers, *buffers), entry_points=(*self.entry_points, method)
        )

    @property
    def has_seed(self) -> bool:
        return any(buffer.name == SEED for buffer in self.buffers)

    @property
    def bounds(self) -> Mapping[str, int]:
        return {"*": self.max_length} if isinstance(self.max_length, int) else self.max_length or {}

    def bound(self, name: str) -> int | None:
        """The `max_length` for a name. The longest pattern that selects it counts."""
        patterns = [p for p in self.bounds if select(p, [name, name.partition("?")[0]])]
        return self.bounds[max(patterns, key=len)] if patterns else None


def select(pattern: str, names: Iterable[str]) -> list[str]:
    return [
        name
        for name in names
        if name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    ]


def _check_names(kind: str, names: list[str], limit: int) -> None:
    if len(names) > limit:
        raise Error(f"A program holds at most {limit} {kind}s.", "Split it into several programs.")
    # Declarations grow one at a time, so only the last can repeat a name.
    if names and names.count(names[-1]) > 1:
        raise Error(
            f"There is already a {kind} named {names[-1]!r}.", "Give this one another name."
        )
