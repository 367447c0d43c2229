"""Liveness analysis: which values a later node reads, seen from one point in a method."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from attrs import define

from multientry.lowering.ir.graph import Body, Node, Op, Value, operands


@define
class _Scope:
    """One block. The fields are positions in its nodes, and `at` is the current one."""

    last_reads: dict[Value, int]
    last_check: int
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
        checks = [at for at, node in enumerate(block.nodes) if node.has_check()]
        scope = _Scope(last_reads, max(checks, default=-1))

        def advance() -> Iterator[Node]:
            for at, node in enumerate(block.nodes):
                scope.at = at
                yield node
            scope.at = len(block.nodes)

        self._scopes.append(scope)
        yield advance()
        self._scopes.pop()

    @contextmanager
    def repeating(self, captures: Iterable[Value], has_check: bool) -> Iterator[None]:
        """Keeps a loop's captures live and its checks pending, as its next turn needs both."""
        self._scopes.append(_Scope(dict.fromkeys(captures, 1), 1 if has_check else -1))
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
