"""Liveness analysis: which values a later node reads, seen from one point in a method."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from attrs import define

from multientry.lowering.ir.graph import Body, Node, Op, Value, operands, walk

# ExecuTorch ends a call at ten million instructions, and a node takes a handful of them.
_FEW_NODES = 100_000
_STOCK = ("aten", "dim_order_ops", "quantized_decomposed")
_DIVISIONS = [getattr(torch.ops.aten, n) for n in ("div", "floor_divide", "fmod", "remainder")]


@define
class _Scope:
    """One block. The numbers are positions in its nodes, and `at` is the current one.

    `last_check` is the last check outside a loop. `last_risk` counts whatever else may fail too.
    """

    last_reads: dict[Value, int]
    last_check: int
    last_risk: int
    is_loop: bool = False
    at: int = 0


class Liveness:
    """Follows a walk through the method. Every answer is for just after the current node."""

    def __init__(self, root: Callable[[Any], Any]) -> None:
        self._root = root
        self._scopes: list[_Scope] = []

    @contextmanager
    def inside(self, block: Body) -> Iterator[Iterator[Node]]:
        """Yields an iterator that makes each node current in turn, and then the block's end."""
        reads = [() if node.op is Op.VIEW else node.reads() for node in block.nodes]
        reads.append(list(operands(block.results)))
        last_reads = {self._root(x): at for at, each in enumerate(reads) for x in each}
        checks = [at for at, node in enumerate(block.nodes) if _checks_outside_loops(node)]
        risks = [at for at, node in enumerate(block.nodes) if may_fail(node)]
        scope = _Scope(last_reads, max(checks, default=-1), max(risks, default=-1))

        def advance() -> Iterator[Node]:
            for at, node in enumerate(block.nodes):
                scope.at = at
                yield node
            scope.at = len(block.nodes)

        self._scopes.append(scope)
        yield advance()
        self._scopes.pop()

    @contextmanager
    def repeating(self, captures: Iterable[Value], is_risky: bool) -> Iterator[None]:
        """Keeps a loop's captures live and its checks pending, as its next turn needs both."""
        self._scopes.append(_Scope(dict.fromkeys(captures, 1), -1, 1 if is_risky else -1, True))
        yield
        self._scopes.pop()

    def is_live(self, value: Value) -> bool:
        return any(scope.last_reads.get(value, -1) > scope.at for scope in self._scopes)

    def is_finished(self, value: Value) -> bool:
        """Whether neither the current node nor any later one, on any path, reads the value."""
        outermost, *inner = self._scopes
        return not inner and outermost.last_reads.get(value, -1) < outermost.at

    def outlives_block(self, value: Value) -> bool:
        return any(scope.last_reads.get(value, -1) > scope.at for scope in self._scopes[:-1])

    def check_follows(self) -> bool:
        return any(scope.last_check > scope.at for scope in self._scopes)

    def failure_may_follow(self) -> bool:
        return any(scope.last_risk > scope.at for scope in self._scopes)

    def is_in_loop(self) -> bool:
        return any(scope.is_loop for scope in self._scopes)


def may_fail(node: Node) -> bool:
    """Whether a node holds a check, a kernel that may fail, or a loop that may run too long."""
    inner = [each for block in node.blocks for each in walk(block)]
    if any(each.check or _kernel_may_fail(each) for each in (node, *inner)):
        return True
    turns = [each.turns for each in (node, *inner) if each.op is Op.LOOP]
    # A loop whose turns have no bound says that it has one turn.
    return 1 in turns or (bool(turns) and math.prod(turns) * len(inner) > _FEW_NODES)


def _kernel_may_fail(node: Node) -> bool:
    """An integer division fails at a zero, and nothing is known of a custom operator."""
    if getattr(node.op, "namespace", "aten") not in _STOCK:
        return True
    if getattr(node.op, "overloadpacket", None) not in _DIVISIONS:
        return False
    divisor = node.args[1]
    known = divisor.data if isinstance(divisor, Value) else divisor
    is_safe = isinstance(known, int | float | torch.Tensor) and bool(torch.as_tensor(known).all())
    return not (is_safe or node.result.dtype.is_floating_point or node.result.dtype.is_complex)


def _checks_outside_loops(node: Node) -> bool:
    blocks = () if node.op is Op.LOOP else node.blocks
    return bool(node.check) or any(_checks_outside_loops(n) for b in blocks for n in b.nodes)
