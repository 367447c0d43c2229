"""Branches and loops. What their bodies write to memory becomes further results."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from multientry.lowering.capture.tensors.recorder import Memory, Recorder
from multientry.lowering.ir.graph import Body, Node, Op, Value
from multientry.lowering.ir.sizes import plain
from multientry.lowering.upstream.pytrees import pytree
from multientry.state.errors import Refusal


@contextmanager
def _body(recorder: Recorder) -> Iterator[tuple[list[Node], dict[Memory, Value]]]:
    """Gives the nodes of a block and, once it ends, what it wrote to memory from outside it."""
    before = recorder.versions
    recorder.versions, first_local = dict(before), len(recorder.made)
    written: dict[Memory, Value] = {}
    with recorder.block() as nodes:
        yield nodes, written
    local = set(recorder.made[first_local:])
    for memory, version in recorder.versions.items():
        if memory not in local and version is not before.get(memory):
            written[memory] = version
    recorder.versions = before


def _value(recorder: Recorder, leaf: Any) -> Value:
    if isinstance(leaf, Tensor):
        return recorder.read(leaf)
    if isinstance(leaf, int | torch.SymInt):
        return recorder.writer.full((), plain(leaf), torch.int64)
    raise Refusal(
        f"has a branch or a loop that returns a {type(leaf).__name__}.", "Return tensors."
    )


def _leaf(recorder: Recorder, value: Value, like: Any) -> Any:
    return recorder.tensor(value) if isinstance(like, Tensor) else recorder.scalars.item(value)


def _flag(recorder: Recorder, condition: Any) -> Value:
    if isinstance(condition, Tensor):
        return recorder.read(condition.reshape(()).bool())
    return recorder.writer.full((), plain(condition), torch.bool)


def cond(recorder: Recorder, condition: Any, *branches: Callable[[], Any]) -> Any:
    if isinstance(condition, bool):
        return branches[0 if condition else 1]()
    line, flag = recorder.writer.line, _flag(recorder, condition)
    traced, outputs = [], []
    for branch in branches:
        with _body(recorder) as (nodes, written):
            outputs.append(branch())
            leaves = [leaf for leaf in pytree.tree_leaves(outputs[-1]) if leaf is not None]
            traced.append((nodes, written, [_value(recorder, leaf) for leaf in leaves]))
    kinds = [[(value.dtype, len(value.shape)) for value in results] for *_, results in traced]
    if kinds[0] != kinds[1] or len({str(pytree.tree_structure(o)) for o in outputs}) > 1:
        raise Refusal(
            "has branches that return different things.", "Give both the same dtypes and ranks."
        )
    memories = list(traced[0][1] | traced[1][1])
    blocks = [
        Body(tuple(nodes), (*results, *(written.get(m, recorder.current(m)) for m in memories)))
        for nodes, written, results in traced
    ]
    recorder.writer.line = line
    merged = iter(
        recorder.writer.cond(flag, blocks, lambda *r: plain(recorder.symbols.run_time_size(*r)))
    )
    result = pytree.tree_map(
        lambda leaf: None if leaf is None else _leaf(recorder, next(merged), leaf), outputs[0]
    )
    for memory, version in zip(memories, merged, strict=True):
        recorder.update(memory, version)
    return result


def loop(
    recorder: Recorder, goes_on: Callable[..., Any], step: Callable[..., Any], start: Sequence[Any]
) -> tuple[Any, ...]:
    """`while goes_on(*carried): carried = step(*carried)`."""
    line, flag = recorder.writer.line, _flag(recorder, goes_on(*start))
    first = [_value(recorder, leaf) for leaf in start]
    memories: list[Memory] = []
    while True:  # Tracing the body shows which memory it has to carry.
        initial = [*first, *map(recorder.current, memories)]
        parameters = [Value(value.dtype, value.shape) for value in initial]
        with _body(recorder) as (nodes, written):
            recorder.versions.update(zip(memories, parameters[len(first) :], strict=True))
            carried = step(*map(_leaf, [recorder] * len(start), parameters, start))
            results = [_value(recorder, leaf) for leaf in carried]
            again = _flag(recorder, goes_on(*carried))
        if written.keys() <= set(memories):
            break
        memories = list(written)
    if [(v.dtype, v.shape) for v in results] != [(v.dtype, v.shape) for v in first]:
        raise Refusal(
            "has a loop that changes what it carries.", "Keep the dtypes and shapes as they start."
        )
    body = Body(tuple(nodes), (again, *results, *map(written.get, memories)), tuple(parameters))
    finals = [evolve(parameter) for parameter in parameters]
    recorder.writer.line = line
    recorder.writer.node(Op.LOOP, [flag, *initial], finals, blocks=(body,))
    for memory, version in zip(memories, finals[len(first) :], strict=True):
        recorder.update(memory, version)
    return tuple(map(_leaf, [recorder] * len(start), finals, start))
