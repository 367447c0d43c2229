"""Eager's memory model over a graph: tensors are strided views, and a write makes a new version."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from attrs import frozen

from multientry.lowering.capture.model.trees import check_tensor
from multientry.lowering.capture.tensors.solver import Fact
from multientry.lowering.capture.tensors.sources import Sources
from multientry.lowering.capture.tensors.strided import write_strided
from multientry.lowering.capture.tensors.symbols import Flag, Symbols
from multientry.lowering.ir.evaluate import constant_cone
from multientry.lowering.ir.graph import Node, Op, Value
from multientry.lowering.ir.sizes import Number, dense_strides, equal, magnitude, plain, shape_of
from multientry.lowering.ir.sizes import stride_of as plain_stride
from multientry.lowering.ir.strides import Axis, is_contiguous
from multientry.lowering.ir.writer import Writer
from multientry.lowering.upstream.symbolic import original_expression
from multientry.lowering.upstream.tracing import CpuFakeTensorMode, FakeTensor, untraced
from multientry.state.errors import Error, Refusal

Conversion = Callable[[Writer, Value], Value]


@frozen(eq=False)
class Memory:
    """A storage. `first` is what it held when the trace met it."""

    first: Value


@frozen
class View:
    memory: Memory
    axes: tuple[Axis, ...]
    offset: Number

    @property
    def shape(self) -> tuple[Number, ...]:
        return tuple(size for size, _ in self.axes)

    @property
    def strides(self) -> tuple[Number, ...]:
        return tuple(stride for _, stride in self.axes)


@frozen(eq=False)
class Checkpoint:
    """What a recorder knows at one point of one path."""

    versions: dict[Memory, Value]
    places: dict[int, tuple[torch.Tensor, Memory, Number]]
    fakes: dict[int, tuple[torch.Tensor, torch.Tensor]]
    repointed: dict[int, torch.Tensor]
    stale: frozenset[Memory]
    facts: tuple[Fact, ...]
    outer_symbols: frozenset[sympy.Symbol]


class StaleMemory(Exception):
    """A tensor is read after a write that reached it on some paths, and not on others."""


class Recorder:
    """Ties each tensor that traced code holds to values of the graph.

    The sources in `written` are state. With `reads_weights`, Python gets the numbers in any other,
    and `assumed_constant` collects those. Without, it gets symbols, which hold in either case.
    """

    def __init__(
        self,
        symbols: Symbols,
        sources: Sources,
        written: Collection[Value],
        assumed_constant: set[Value],
        reads_weights: bool,
    ) -> None:
        self.symbols, self.writer, self.sources = symbols, symbols.writer, sources
        self.fake_mode = CpuFakeTensorMode(shape_env=symbols, allow_fallback_kernels=False)
        self._written, self.assumed_constant = written, assumed_constant
        self._reads_weights = reads_weights
        self.has_autograd = False
        self.memories: dict[Value, Memory] = {}
        # The values of the Python state before the call.
        self.slots: dict[Value, Any] = {}
        self.made: list[Memory] = []
        self.versions: dict[Memory, Value] = {}
        self.write_lines: dict[Memory, str] = {}
        self.fakes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.repointed: dict[int, torch.Tensor] = {}
        # A tensor that was merged from several paths is a copy here, and in eager one of these.
        self.origins: dict[Memory, set[Memory]] = {}
        self.stale: frozenset[Memory] = frozenset()
        self._conversions: dict[Memory, tuple[torch.Tensor, Conversion, Conversion]] = {}
        self._decomposing: list[Any] = []
        self._places: dict[int, tuple[torch.Tensor, Memory, Number]] = {}

    def checkpoint(self) -> Checkpoint:
        tables = dict(self.versions), dict(self._places), dict(self.fakes), dict(self.repointed)
        return Checkpoint(*tables, self.stale, self.symbols.facts, self.symbols.outer_symbols)

    def resume(self, at: Checkpoint) -> None:
        self.versions, self._places = dict(at.versions), dict(at.places)
        self.fakes, self.repointed, self.stale = dict(at.fakes), dict(at.repointed), at.stale
        self.symbols.facts, self.symbols.outer_symbols = at.facts, at.outer_symbols
        self.fake_mode.epoch += 1

    def has_reshaped_since(self, at: Checkpoint) -> bool:
        """Whether a tensor from before has had its shape changed in place, which has no undo."""
        return any(self._places[key] is not place for key, place in at.places.items())

    @contextmanager
    def block(self) -> Iterator[list[Node]]:
        """A branch or a loop's body, whose checks say nothing about the code after it."""
        symbols = self.symbols
        outer = symbols.outer_symbols, symbols.facts
        symbols.outer_symbols = frozenset(symbols.var_to_range)
        try:
            with self.writer.block() as nodes:
                yield nodes
        finally:
            symbols.outer_symbols, symbols.facts = outer

    def outlasts_call(self, memory: Memory) -> bool:
        return memory.first in self.memories or memory.first in self.slots

    def possible(self, memory: Memory) -> set[Memory]:
        """The memories that this one may be in eager."""
        return {memory, *self.origins.get(memory, ())}

    def fake(self, tensor: torch.Tensor) -> torch.Tensor:
        """The stand-in for a tensor, which is itself if the trace made it."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self.fakes:
            with untraced():
                check_tensor(tensor, "A tensor that it uses")
                location = self.sources.locate(tensor)
                fake = self.blank(tensor.dtype, tensor.shape, location.strides)
            memory = self.memories.setdefault(location.source, Memory(location.source))
            self.fakes[id(tensor)] = (tensor, self.place(fake, memory, location.start))
        return self.fakes[id(tensor)][1]

    def blank(self, dtype: torch.dtype, sizes: Sequence[Any], strides: Any = None) -> torch.Tensor:
        """A fake tensor that is tied to nothing yet."""
        if strides is None:
            strides = dense_strides(sizes)
        with untraced(), torch.inference_mode(not self.has_autograd):
            meta = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
            return FakeTensor(self.fake_mode, meta, torch.device("cpu"))

    def fake_call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """The dtypes, sizes and strides of a call's results. Nothing is recorded."""
        # To rebuild a cached view, PyTorch asks in Python whether its symbolic sizes fit.
        self.fake_mode.cache_enabled = not (op.is_view and self.symbols.var_to_range)
        with untraced(), self.fake_mode:
            return op(*args, **kwargs)

    def usual_result(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """`fake_call` for a result that follows from sizes alone, and that is only looked at.

        A model's layers repeat, and PyTorch is slow to work out symbolic sizes.
        """
        key = (op, _outline((args, *kwargs.items())), torch.get_default_dtype())
        return self.writer.once(key, lambda: self.fake_call(op, *args, **kwargs))

    @contextmanager
    def decomposing(self, op: Any) -> Iterator[None]:
        if self.is_circular(op):
            raise self.no_kernel(op)
        self._decomposing.append(op)
        try:
            yield
        finally:
            self._decomposing.pop()

    def is_circular(self, op: Any) -> bool:
        return self._decomposing.count(op) > 1

    def no_kernel(self, op: Any, case: str = "") -> Error:
        called = self._decomposing[0] if self._decomposing else op
        part = "" if called is op else f" (part of {called})"
        return Error(
            f"ExecuTorch has no kernel for {op}{case}{part}.",
            "Write it with other operators, or compute it outside the program.",
        )

    def number_in(self, number: float, dtype: torch.dtype) -> Any:
        with untraced():
            return torch.full((), number, dtype=dtype).item()

    def place(self, fake: torch.Tensor, memory: Memory, offset: Number) -> torch.Tensor:
        self._places[id(fake)] = (fake, memory, plain(offset))
        return fake

    def holds(self, leaf: Any) -> bool:
        """Whether this is a tensor that the trace made, and no wrapper of one."""
        return id(leaf) in self._places

    def first_tensor(self, memory: Memory) -> torch.Tensor:
        return next(fake for fake, own, _ in self._places.values() if own is memory)

    def differentiable(self) -> set[Memory]:
        """The memories of the tensors that require a gradient."""
        found = {memory for fake, memory, _ in self._places.values() if fake.requires_grad}
        reals = (x for x in self.sources.tensors.values() if x.requires_grad)
        sources = (self.sources.locate(real).source for real in reals)
        return found | {self.memories[source] for source in sources if source in self.memories}

    def view_of(self, tensor: torch.Tensor) -> View:
        memory, offset = self._place_of(fake := self.fake(tensor))
        axes = zip(shape_of(fake.shape), map(plain_stride, fake.stride()), strict=True)
        return View(memory, tuple(axes), offset)

    def _place_of(self, fake: torch.Tensor) -> tuple[Memory, Number]:
        if id(fake) not in self._places:
            raise Refusal(
                "uses a tensor that was kept from an earlier trace or call.",
                "Keep it on the model, and not in a cache or in an installed library.",
            )
        return self._places[id(fake)][1:]

    def alias(self, tensor: torch.Tensor, sizes: Any, strides: Any, shift: Any = 0) -> torch.Tensor:
        memory, offset = self._place_of(self.fake(tensor))
        return self.place(self.blank(tensor.dtype, sizes, strides), memory, offset + plain(shift))

    def converted_view(self, x: torch.Tensor, there: Conversion, back: Conversion) -> torch.Tensor:
        """A tensor that shows `x` in another form. A write to either changes the other."""
        view = self.tensor(there(self.writer, self.read(x)))
        self._conversions[self.view_of(view).memory] = (x.detach(), there, back)
        return view

    def current(self, memory: Memory) -> Value:
        if memory in self.stale:
            raise StaleMemory
        if memory in self._conversions:
            shown, there, _ = self._conversions[memory]
            return there(self.writer, self.read(shown))
        return self.versions.get(memory, memory.first)

    def read(self, tensor: torch.Tensor) -> Value:
        return self.read_view(self.view_of(tensor))

    def read_view(self, view: View) -> Value:
        base = self.current(view.memory)
        return self.writer.once(
            (base, view.axes, view.offset),
            lambda: self.writer.take(base, view.shape, view.strides, view.offset),
        )

    def tensor(self, value: Value, like: torch.Tensor | None = None) -> torch.Tensor:
        """A new tensor that holds `value`, with the strides that eager gave `like`."""
        is_dense = like is None
        if like is None:
            like = self.blank(value.dtype, [self.symbols.symint(size) for size in value.shape])
        else:
            like = self.blank(value.dtype, like.shape, like.stride())
        axes = tuple(zip(shape_of(like.shape), map(plain_stride, like.stride()), strict=True))
        order, stored = _storage_order(axes), value
        if not (is_dense or is_contiguous(axes)):
            if 0 not in value.shape and not is_contiguous(axes[dim] for dim in order):
                return self.tensor(value)
            stored = self.writer.permute(value, order)
        self.writer.once((stored, axes, 0), lambda: self.writer.view(value, shape_of(like.shape)))
        self.made.append(Memory(stored))
        return self.place(like, self.made[-1], 0)

    def write(self, tensor: torch.Tensor, value: Value) -> None:
        view = self.view_of(tensor)
        base, order = self.current(view.memory), _storage_order(view.axes)
        covers = view.offset == 0 and equal(math.prod(view.shape), base.numel)
        if covers and is_contiguous(view.axes[dim] for dim in order):
            version = self.writer.view(self.writer.permute(value, order), base.shape)
        else:
            axes, stored = [view.axes[dim] for dim in order], self.writer.permute(value, order)
            version = write_strided(self.writer, base, axes, view.offset, stored)
        self.update(view.memory, version)
        if 0 not in view.strides:
            self.writer.once((version, view.axes, view.offset), lambda: value)

    def update(self, memory: Memory, version: Value) -> None:
        if memory in self._conversions:
            shown, _, back = self._conversions[memory]
            return self.write(shown, back(self.writer, version))
        self.versions[memory] = version
        reached = self.possible(memory)
        reached |= {merged for merged, origins in self.origins.items() if origins & reached}
        self.stale |= reached - {memory}
        for each in reached:
            self.write_lines.setdefault(each, self.writer.line)
        # Fake tensors remember the sizes that `nonzero` gave them, until the epoch changes.
        self.fake_mode.epoch += 1

    def item(self, value: Value) -> Any:
        """The one element of `value`, as a Python number if it is known, else as a symbolic one."""
        known = self.known(value)
        if known is not None:
            with untraced():
                return known.item()
        return self.writer.once((Op.ITEM, value), lambda: self._symbolic_item(value))

    def _symbolic_item(self, value: Value) -> Any:
        cone = constant_cone(self.writer.producers, value)
        number: Any
        if value.dtype.is_floating_point:
            number = self.symbols.create_unbacked_symfloat()
            # The kernel reads neither half precision, nor a bool as an int.
            value = self.writer.cast(value, torch.promote_types(value.dtype, torch.float32))
        elif value.dtype == torch.bool:
            number = Flag(self.symbols.create_unbacked_symbool().node)
            value = self.writer.cast(value, torch.int64)
        else:
            number = self.symbols.create_unbacked_symint()
        self.writer.node(Op.ITEM, [value], plain(number).free_symbols)
        if cone and cone.leaves.isdisjoint(self._written):
            self.symbols.of_weights |= plain(number).free_symbols
        return number

    def let(self, number: Any, low: float, high: float) -> Any:
        """`number` as a symbol of its own, for bounds that its expression does not show."""
        expr = plain(number)
        if not isinstance(expr, sympy.Basic):
            return expr

        def define() -> torch.SymInt:
            symbol = self.symbols.run_time_size(low, high, like=expr)
            self.writer.node(Op.LET, [expr], [original_expression(symbol)])
            return symbol

        return self.writer.once((Op.LET, expr), define)

    def known(self, value: Value) -> torch.Tensor | None:
        """The data of a value that follows from constants alone."""
        cone = constant_cone(self.writer.producers, value)
        if cone is None or any(x in self._written for x in cone.leaves):
            return None
        if not self._reads_weights and not cone.leaves.isdisjoint(self.memories):
            return None
        self.assumed_constant |= cone.leaves
        with untraced():
            return cone.run()


def _storage_order(axes: Sequence[Axis]) -> list[int]:
    return sorted(range(len(axes)), key=lambda dim: -magnitude(axes[dim][1]))


def _outline(arg: Any) -> Any:
    if isinstance(arg, torch.Tensor):
        return arg.dtype, shape_of((*arg.shape, *arg.stride(), arg.storage_offset()))
    return tuple(map(_outline, arg)) if isinstance(arg, tuple | list) else (type(arg), plain(arg))
