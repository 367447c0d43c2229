"""The methods that nobody wrote: resets, constants, and the test for shared state."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from multientry.lowering.capture.assembly.captured import CapturedProgram
from multientry.lowering.capture.assembly.join import Entry
from multientry.lowering.capture.model.declarations import (
    ConstantDeclaration,
    ResetDeclaration,
    select,
)
from multientry.lowering.capture.model.trees import describe, flatten
from multientry.lowering.capture.tensors.strided import write_strided
from multientry.lowering.ir.constants import raw_bytes
from multientry.lowering.ir.graph import Body, Function, Op, Value
from multientry.lowering.ir.layout import Layout
from multientry.lowering.ir.regions import Selection, scatter
from multientry.lowering.ir.sizes import Ranges, dense_strides
from multientry.lowering.ir.writer import Writer, constant
from multientry.lowering.upstream.kernels import ORDINARY_DTYPES
from multientry.state.errors import Error
from multientry.state.layout import WHOLE
from multientry.state.manifest import READY, RESET_STATE
from multientry.state.signature import LiteralSpec, NumberSpec, Signature, Spec


def reset_state(layout: Layout) -> Entry:
    writer = Writer(Ranges())
    for number, value in enumerate(layout.values):
        writer.node(Op.STORE, [value, _initial(writer, layout, number)])
    return _entry(RESET_STATE, writer, "generated", "Gives all state its initial values.")


def reset(
    declaration: ResetDeclaration, layout: Layout, captured: CapturedProgram, traced: Entry | None
) -> Entry:
    """`traced` resets those variables of the Python state that the declaration selects."""
    writer = Writer(traced.function.ranges if traced else Ranges())
    writer.nodes.extend(traced.function.body.nodes if traced else ())
    chosen = {buffer.name for buffer in layout.buffers if declaration.only is None}
    names = [name for source in captured.written for name in source.names]
    for pattern in declaration.only or ():
        if not select(pattern, known := [*names, *captured.python.variables]):
            raise Error(
                f"In {declaration.name}, the pattern {pattern!r} matches no state.",
                f"Use a dotted name or a glob over these: {', '.join(known[:12]) or 'none'}.",
            )
        chosen.update(select(pattern, names))
    partly = {buffer.block for buffer in layout.buffers if buffer.name not in chosen}
    finals: dict[int, Value] = {}
    for buffer in (buffer for buffer in layout.buffers if buffer.name in chosen):
        final = initial = _initial(writer, layout, buffer.block)
        if buffer.block in partly:
            axes = tuple(zip(buffer.shape, buffer.strides, strict=True))
            part = writer.take(initial, buffer.shape, buffer.strides, buffer.start)
            before = finals.get(buffer.block, layout.values[buffer.block])
            final = scatter(writer, before, Selection(axes, buffer.start), part)
        finals[buffer.block] = final
    for number, final in finals.items():
        writer.node(Op.STORE, [layout.values[number], final])
    if declaration.only is None:
        writer.node(Op.STORE, [layout.marker, _initial(writer, layout, -1)])
    which = "all state" if declaration.only is None else ", ".join(declaration.only)
    return _entry(declaration.name, writer, "reset", f"Restores the initial values of {which}.")


def constant_method(declaration: ConstantDeclaration) -> Entry:
    name, leaves = declaration.name, flatten(declaration.value)
    results = [constant(x, (name,)) if torch.is_tensor(x) else x for x in leaves if x is not None]
    spec = describe(declaration.value, name)
    return _entry(name, Writer(Ranges()), "constant", "Returns a fixed value.", results, spec)


def ready(layout: Layout) -> Entry:
    writer = Writer(Ranges())
    seen = writer.node(Op.ITEM, [layout.marker], [sympy.Dummy(integer=True)]).result
    doc = f"Says whether this method sees the state that {RESET_STATE} wrote."
    return _entry(READY, writer, "generated", doc, [sympy.Eq(seen, WHOLE)], NumberSpec("bool"))


def _initial(writer: Writer, layout: Layout, number: int) -> Value:
    start, shape = layout.sources[number], layout.values[number].shape
    assert start.data is not None
    if start.shape == shape:
        return _stored(writer, start)
    zeros = writer.full(shape, 0, start.dtype)
    if not raw_bytes(start.data).any():
        return zeros
    axes = list(zip(start.shape, dense_strides(shape), strict=True))
    return write_strided(writer, zeros, axes, 0, _stored(writer, start))


def _stored(writer: Writer, source: Value) -> Value:
    """A constant, which takes no room in the file if it is uniform."""
    assert source.data is not None
    elements = raw_bytes(source.data).view(source.numel, source.dtype.itemsize)
    if not elements.any():
        return writer.full(source.shape, 0, source.dtype)
    if not torch.equal(elements[1:], elements[:-1]):
        return source
    first = source.data.flatten()[0]
    if source.dtype in ORDINARY_DTYPES:
        return writer.full(source.shape, first.item(), source.dtype)
    # No kernel fills the other dtypes, and only complex numbers can be broadcast.
    return (
        writer.expand(constant(first, source.names), source.shape) if first.is_complex() else source
    )


def _entry(
    name: str,
    writer: Writer,
    role: str,
    doc: str,
    results: Sequence[Any] = (),
    spec: Spec | None = None,
) -> Entry:
    function = Function(name, Body(tuple(writer.nodes), tuple(results)), writer.ranges)
    return Entry(function, Signature((), spec or LiteralSpec(None)), role, doc)
