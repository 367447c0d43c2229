"""A function as text, with the user's source line above the nodes that it became."""

from collections.abc import Iterator
from typing import Any

import sympy

from multientry.lowering.ir.graph import Body, Delegate, Function, Node, Op, Value, values
from multientry.state.signature import dtype_name
from multientry.terminal import printable

_SHOWN_ELEMENTS = 4
_BLOCK_LABELS = {Op.COND: ("then", "else"), Op.LOOP: ("repeat",)}


def function_text(function: Function) -> str:
    return "".join(f"{printable(line)}\n" for line in Printer(function).function())


class Printer:
    """Numbers the values of one function, as %0, %1, and its symbols, as n0, n1.

    State and the model's weights go by their own names, as in @cache.
    """

    def __init__(self, function: Function) -> None:
        self._function = function
        self._values: dict[Value, str] = {}
        self._symbols: dict[sympy.Symbol, sympy.Symbol] = {}
        self._line = ""

    def function(self) -> Iterator[str]:
        body = self._function.body
        yield f"method {self._function.name}({self._definitions(body.parameters)}):"
        targets = [node.args[0] for node in body.nodes if node.op is Op.STORE]
        for value in dict.fromkeys(values((*body.captures(), *targets))):
            if value not in body.parameters and not _is_literal(value):
                kind = "state" if value.data is None else "constant"
                yield f"  {kind} {self._definition(value)}"
        yield from self._block(body, "  ", "return")

    def node(self, node: Node) -> str:
        """One node, without its blocks."""
        name = node.op.name.lower() if isinstance(node.op, Op) else str(node.op)
        text = f"{name.removesuffix('.default')}({self._arguments(node.args)})"
        if node.results:
            text = f"{self._definitions(node.results)} = {text}"
        if node.overwrites:
            text += f" overwrites {self._arguments([node.args[i] for i in node.overwrites])}"
        return f"{text} checks {node.check.message!r}" if node.check else text

    def argument(self, arg: Any) -> str:
        if isinstance(arg, Value):
            return self._name(arg)
        if isinstance(arg, tuple):
            return f"[{self._arguments(arg)}]"
        if isinstance(arg, sympy.Basic):
            for symbol in sorted(arg.free_symbols - self._symbols.keys(), key=str):
                name = f"n{len(self._symbols)}"
                self._symbols[symbol] = sympy.Symbol(name, **symbol.assumptions0)
            return str(arg.xreplace(self._symbols))
        if isinstance(arg, Delegate):
            return f"<{arg.backend}, {arg.operators} operators>"
        return repr(arg)

    def _block(self, block: Body, indent: str, last_word: str) -> Iterator[str]:
        for node in block.nodes:
            if node.line and node.line != self._line:
                self._line = node.line
                yield f"{indent}# {node.line}"
            yield indent + self.node(node)
            for label, inner in zip(_BLOCK_LABELS.get(node.op, ()), node.blocks, strict=False):
                carried = f"({self._definitions(inner.parameters)})" if inner.parameters else ""
                yield f"{indent}{label}{carried}:"
                yield from self._block(inner, indent + "  ", "yield")
        yield f"{indent}{last_word} {self._arguments(block.results)}".rstrip()

    def _arguments(self, args: Any) -> str:
        return ", ".join(map(self.argument, args))

    def _definitions(self, results: Any) -> str:
        return ", ".join(map(self._definition, results))

    def _definition(self, result: Any) -> str:
        name = self.argument(result)
        if isinstance(result, Value):
            return f"{name}: {dtype_name(result.dtype)}{self.argument(result.shape)}"
        known = self._function.ranges.known.get(result)
        return name if known is None else f"{name} in [{known.lower}, {known.upper}]"

    def _name(self, value: Value) -> str:
        if value.data is not None and _is_literal(value):
            return f"{dtype_name(value.dtype)}({value.data.tolist()})"
        if value not in self._values:
            name = f"@{value.names[0]}" if any(value.names[:1]) else f"%{len(self._values)}"
            # A folded constant keeps the names of the weights that it was computed from.
            is_taken = name.startswith("@") and name in self._values.values()
            self._values[value] = f"{name}%{len(self._values)}" if is_taken else name
        return self._values[value]


def _is_literal(value: Value) -> bool:
    return value.data is not None and not any(value.names) and 0 < value.numel <= _SHOWN_ELEMENTS
