"""Symbolic sizes and numbers, and what happens when traced code asks about them."""

import itertools
import operator
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from multientry.lowering.capture.dimensions import Dimension
from multientry.lowering.capture.python.guards import guard_answer
from multientry.lowering.capture.python.lines import current_line
from multientry.lowering.ir.sizes import Ranges, interval, plain
from multientry.lowering.ir.writer import Writer
from multientry.lowering.upstream.symbolic import CHECK_CODE, ConstantSource, evaluate_statically

WIDEST_SPLIT = 2**20


class SizeBranch(BaseException):
    """Python code took a path that holds only for the sizes that satisfy `fact`.

    It is no `Exception`, so that the traced code cannot catch it.
    """

    def __init__(self, fact: sympy.Basic, line: str) -> None:
        self.fact, self.line = fact, line


class Flag(torch.SymBool):
    """A bool that counts as 0 or 1 in arithmetic, where PyTorch's own asks for its value."""

    def _count(self, other: Any, operation: Callable[[Any, Any], Any]) -> Any:
        if torch.is_tensor(other):  # There it stays a bool, which decides the result's dtype.
            return NotImplemented
        return operation(*(torch.sym_ite(x, 1, 0) if _is_bool(x) else x for x in (self, other)))

    def __add__(self, other: Any) -> Any:
        return self._count(other, operator.add)

    def __sub__(self, other: Any) -> Any:
        return self._count(other, operator.sub)

    def __rsub__(self, other: Any) -> Any:
        return self._count(other, lambda own, first: first - own)

    def __mul__(self, other: Any) -> Any:
        return self._count(other, operator.mul)

    __radd__, __rmul__ = __add__, __mul__


class Symbols(ShapeEnv):
    """torch.export assumes that a dynamic size is not 0 or 1, and strips its checks.

    Here a branch on a size stops the trace, and every check becomes a node.
    """

    def __init__(self, first_symbol: int) -> None:
        super().__init__(
            specialize_zero_one=False,
            duck_shape=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )
        self.unbacked_symint_counter = self.unbacked_symfloat_counter = first_symbol
        self.writer = Writer(Ranges(self.var_to_range))
        self.inside_torch = False
        # What a check proves in a branch does not hold for the symbols from outside it.
        self.outer_symbols: frozenset[sympy.Symbol] = frozenset()

    def dynamic_size(self, dimension: Dimension, hint: int, low: int, high: float) -> torch.SymInt:
        source = ConstantSource(dimension.name)
        # sympy simplifies `size > 0` to True for a positive symbol, and all traces share this one.
        positive = True if dimension.low > 0 else None
        symbol = self.create_symbol(
            hint, source, DimDynamic.DYNAMIC, positive=positive, do_not_specialize_zero_one=True
        )
        self.var_to_range[symbol] = interval(low, high)
        return self.create_symintnode(symbol, hint=hint)  # type: ignore[return-value]

    def run_time_size(self, low: float, high: float) -> torch.SymInt:
        size = self.create_unbacked_symint()
        self.var_to_range[size.node.expr] = interval(low, high)
        return size

    def symint(self, number: Any) -> Any:
        if isinstance(number, int):
            return number
        return self.create_symintnode(number, hint=self._hint(number))

    def evaluate_sym_node(
        self, sym_node: Any, size_oblivious: bool = False, fallback_value: bool | None = None
    ) -> Any:
        expr = sym_node.expr
        known = evaluate_statically(self, expr) if expr.free_symbols else expr
        if known is not None:
            return known
        if fallback_value is not None:
            return fallback_value
        hint = self._hint(expr)
        if hint is None:
            if sym_node.pytype is bool and (truth := guard_answer()) is not None:
                return self._guard(expr, truth)
            return super().evaluate_sym_node(sym_node)
        fact = sympy.Eq(expr, hint) if sym_node.pytype is not bool else expr if hint else ~expr
        # PyTorch asks whether sizes are 0, 1 or the same to choose strides and fast paths.
        if self.inside_torch and _holds_almost_always(fact):
            return hint
        if self.holds_throughout(fact):
            return hint
        if sym_node.pytype is bool and guard_answer() == hint:
            return self._guard(expr, hint)
        raise SizeBranch(fact, current_line())

    def _guard(self, expr: sympy.Basic, truth: bool) -> bool:
        return self.require(expr if truth else ~expr, "a check failed") == truth

    def holds_throughout(self, fact: sympy.Basic) -> bool:
        """By trying the sizes, where sympy finds no proof."""
        symbol, *others = fact.free_symbols
        low, high = self.writer.ranges.bounds(symbol)
        is_narrow = not others and symbol in self.backed_var_to_val and high - low < WIDEST_SPLIT
        return is_narrow and all(holds for *_, holds in outcomes(fact, symbol, low, high))

    def guard_or_defer_runtime_assert(  # type: ignore[override]
        self, orig_expr: Any, msg: str, fx_node: Any = None
    ) -> bool:
        return _is_whole_power() or self.require(orig_expr, _message_of_check(self.inside_torch))

    def require(self, condition: Any, message: str) -> bool:
        """Adds a check, unless the answer is known. Returns False if it can never pass."""
        condition = sympy.sympify(plain(condition))
        known = evaluate_statically(self, condition) if condition.free_symbols else condition
        if known is not None:
            return bool(known)
        if not self.inside_torch:
            self.writer.line = current_line()
        self.writer.require(condition, message)
        if not condition.free_symbols & self.outer_symbols:
            super().guard_or_defer_runtime_assert(condition, message)
        return True

    def _hint(self, expr: sympy.Basic) -> Any:
        if expr.free_symbols <= self.backed_var_to_val.keys():
            return plain(expr.xreplace(self.backed_var_to_val))
        return None


def outcomes(fact: Any, symbol: Any, low: int, high: int) -> Iterator[tuple[int, int, bool]]:
    """Spans that cover the range, each with the truth of the fact throughout it."""
    least, most = Ranges({symbol: interval(low, high)}).bounds(fact)
    if low == high or least == most:
        try:
            yield low, high, plain(fact.xreplace({symbol: sympy.Integer(low)}))
        except ZeroDivisionError:
            yield low, high, False
    else:
        yield from outcomes(fact, symbol, low, (low + high) // 2)
        yield from outcomes(fact, symbol, (low + high) // 2 + 1, high)


def _is_bool(number: Any) -> bool:
    return isinstance(number, bool | torch.SymBool)


def _holds_almost_always(fact: sympy.Basic) -> bool:
    fact = fact.to_nnf(simplify=False)
    if isinstance(fact, sympy.And | sympy.Or):
        return (all if isinstance(fact, sympy.And) else any)(map(_holds_almost_always, fact.args))
    return isinstance(fact, sympy.Ne)


def _is_whole_power() -> bool:
    """PyTorch checks that the base of any float power is not negative, even for a square."""
    frames = (frame for frame, _ in itertools.islice(traceback.walk_stack(None), 8))
    power = next((f for f in frames if f.f_code is torch.SymFloat.__pow__.__code__), None)
    exponent = power and power.f_locals["other"]
    return isinstance(exponent, int | float) and exponent >= 0 and exponent % 1 == 0


def _message_of_check(inside_torch: bool) -> str:
    # `torch._check` keeps its message to itself unless the check fails while tracing.
    frame: Any = sys._getframe()
    for _ in range(8):
        frame = frame.f_back
        if frame.f_code is CHECK_CODE and frame.f_locals["message"] is not None:
            message = frame.f_locals["message"]
            return str(message() if callable(message) else message)
    return "sizes do not fit" if inside_torch else "a check failed"
