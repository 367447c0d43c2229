"""Formulas for the elements of tensors that follow from the length alone, such as masks.

A formula gives an element from the length and from its indices along the time axes. What varies
along another axis is an unknown number. A call with no rule here gives an unknown function, of
which nothing can be proved.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import z3
from attrs import frozen

from multientry.recipes.streams.observe.recording import subscripts_by_axis
from multientry.recipes.streams.proof import formulas
from multientry.recipes.streams.proof.formulas import INDICES, LENGTH, LOGIC, OPERATIONS, Formula
from multientry.recipes.streams.proof.numbers import formula_of
from multientry.recipes.streams.proof.paths import Path

_CASTS = ("to", "type", "type_as", "float", "double", "long", "int", "bool", "cpu")
_COPIES = ("clone", "contiguous", "detach", "tensor", "as_tensor", "scalar_tensor")
_RESHAPES = ("view", "reshape", "unsqueeze", "squeeze", "flatten", "expand", "expand_as", "repeat")
_TRANSPOSES = ("transpose", "permute", "movedim", "t", "T", "mT")
_FILLS = {"zeros": 0, "ones": 1, "full": None}
_EXACT_DTYPES = (torch.int32, torch.int64, torch.float32, torch.float64)
_MOST_BANDS = 64


@frozen(eq=False)
class Elements:
    """A tensor, the sizes of its time axes, and the formula for an element."""

    tensor: torch.Tensor
    sizes: dict[int, Formula]
    formula: Formula

    def at(self, *indices: Any) -> Formula:
        indices = tuple(z3.IntVal(i) if isinstance(i, int) else i for i in indices)
        return z3.substitute(self.formula, *zip(INDICES, indices, strict=False))

    @property
    def inside(self) -> Formula:
        pairs = zip(INDICES, self.sizes.values(), strict=False)
        return z3.And([z3.And(index >= 0, index < size) for index, size in pairs])


def unknown() -> Formula:
    return formulas.some_function(LENGTH, *INDICES)


def of_constant(tensor: torch.Tensor) -> Elements:
    is_uniform = tensor.numel() > 0 and bool((tensor == tensor.flatten()[0]).all())
    formula = formulas.numeral(tensor.flatten()[0].item()) if is_uniform else z3.FreshReal()
    return Elements(tensor, {}, formula)


def of_result(
    name: str, args: Any, kwargs: Any, result: torch.Tensor, sizes: dict[int, Formula], path: Path
) -> Formula:
    """`args` and `kwargs` have Elements for tensors."""
    if len(sizes) > len(INDICES):
        return unknown()
    is_reflected = name.startswith("__r")
    if name.startswith(("__r", "__i")) and name != "__invert__":
        name = name[3:]
    name = name.strip("_").removeprefix("logical_").removeprefix("bitwise_")
    kwargs = {key: x for key, x in kwargs.items() if key not in ("dtype", "device")}
    made = Elements(result, sizes, None)
    args = args[::-1] if is_reflected else args
    formula = _Rules(made, path).apply(name, args, kwargs)
    return unknown() if formula is None else z3.simplify(_cast(formula, result.dtype))


def _cast(formula: Formula, dtype: torch.dtype) -> Formula:
    if dtype == torch.bool:
        return formulas.flag(formula != 0)
    if dtype not in _EXACT_DTYPES:
        return formulas.some_function(formula)
    return formulas.real(formula) if dtype.is_floating_point else OPERATIONS["trunc"](formula)


def _is_pointwise(name: str) -> bool:
    operator = getattr(torch.ops.aten, name, None)
    overloads = operator.overloads() if operator else ()
    return any(torch.Tag.pointwise in getattr(operator, each).tags for each in overloads)


def _takes(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


class _Rules:
    """Each rule gives the formula for the elements of `result`, or None."""

    def __init__(self, result: Elements, path: Path) -> None:
        self.result = result
        self.path = path

    def apply(self, name: str, args: Any, kwargs: Any) -> Formula | None:
        fill = name.removeprefix("new_").removesuffix("_like")
        if fill in _FILLS:
            value = kwargs.get("fill_value", args[-1]) if fill == "full" else _FILLS[fill]
            return self._aligned(value)
        if name in _CASTS + _COPIES:
            return self._aligned(args[0])
        if name in _RESHAPES + _TRANSPOSES:
            return self._rearranged(args[0], name in _TRANSPOSES)
        if name in ("max", "amax", "any", "min", "amin", "all") and not self.result.sizes:
            is_reduction = not any(isinstance(other, Elements) for other in args[1:])
            return self._extreme(args[0], name in ("max", "amax", "any")) if is_reduction else None
        if rule := getattr(self, f"of_{name}", None):
            return rule(*args, **kwargs) if _takes(rule, args, kwargs) else None
        operands = [self._aligned(each) for each in (*args, *kwargs.values())]
        if any(operand is None for operand in operands):
            return None
        known = OPERATIONS | (LOGIC if self.result.tensor.dtype == torch.bool else {})
        if name in known and not kwargs and _takes(known[name], operands, {}):
            return known[name](*operands)
        return formulas.some_function(*operands) if _is_pointwise(name) else None

    def _aligned(self, item: Any) -> Formula | None:
        """An operand's element, broadcast to the result."""
        if not isinstance(item, Elements):
            return formula_of(item) if isinstance(item, int | float) else None
        shift = self.result.tensor.dim() - item.tensor.dim()
        indices = dict(zip(self.result.sizes, INDICES, strict=False))
        if any(axis + shift not in indices for axis in item.sizes):
            return None
        return item.at(*(indices[axis + shift] for axis in item.sizes))

    def _rearranged(self, source: Elements, is_transposed: bool) -> Formula | None:
        result = self.result
        if len(source.sizes) < len(result.sizes):
            # A constant with several values may be spread along a new time axis.
            is_broadcast = result.tensor.untyped_storage() is source.tensor.untyped_storage()
            is_uniform = not formulas.unknowns(source.formula)
            return self._aligned(source) if is_broadcast or is_uniform else None
        before, after = ([x.tensor.shape[axis] for axis in x.sizes] for x in (source, result))
        if before != after:
            return None
        before, after = ([x.tensor.stride(axis) for axis in x.sizes] for x in (source, result))
        return source.at(*INDICES[::-1]) if is_transposed and before != after else source.formula

    def _extreme(self, source: Elements, is_greatest: bool) -> Formula | None:
        """It lies at one end of a sequence that only rises or only falls."""
        if not source.sizes and formulas.follows_from_length(source.formula):
            return source.formula
        if len(source.sizes) != 1:
            return None
        index, (size,) = INDICES[0], source.sizes.values()
        now, later = source.at(index), source.at(index + 1)
        inside = z3.And(index >= 0, index + 1 < size)
        if any(self.path.all_meet(z3.Implies(inside, x)) for x in (now <= later, now >= later)):
            return OPERATIONS["maximum" if is_greatest else "minimum"](
                source.at(0), source.at(size - 1)
            )
        return None

    def of_arange(self, start: Any, end: Any = None, step: Any = 1) -> Formula | None:
        if not self.result.sizes:
            return None
        return self._aligned(0 if end is None else start) + INDICES[0] * self._aligned(step)

    def of_div(self, a: Any, b: Any, rounding_mode: str | None = None) -> Formula | None:
        quotient = self.apply("truediv", (a, b), {})
        return (
            OPERATIONS[rounding_mode](quotient)
            if rounding_mode and quotient is not None
            else quotient
        )

    def of_clamp(self, x: Elements, min: Any = None, max: Any = None) -> Formula | None:
        formula = self._aligned(x)
        for name, bound in (("maximum", min), ("minimum", max)):
            if bound is not None and formula is not None:
                formula = OPERATIONS[name](formula, self._aligned(bound))
        return formula

    def of_triu(self, x: Elements, diagonal: Any = 0) -> Formula | None:
        return self._triangle(x, INDICES[1] - INDICES[0] >= formula_of(diagonal))

    def of_tril(self, x: Elements, diagonal: Any = 0) -> Formula | None:
        return self._triangle(x, INDICES[1] - INDICES[0] <= formula_of(diagonal))

    def _triangle(self, x: Elements, is_kept: Formula) -> Formula | None:
        last = x.tensor.dim() - 1
        return z3.If(is_kept, x.formula, 0) if list(x.sizes) == [last - 1, last] else None

    def of_sum(self, x: Elements, dim: Any = None, keepdim: bool = False) -> Formula | None:
        if len(x.sizes) != 1 or self.result.sizes or not self._is_level(x):
            return None
        ((axis, size),) = x.sizes.items()
        return (
            x.at(0)
            * size
            * (x.tensor.numel() // x.tensor.shape[axis] // self.result.tensor.numel())
        )

    def of_cumsum(self, x: Elements, dim: int) -> Formula | None:
        if list(x.sizes) != [dim % x.tensor.dim()] or not self._is_level(x):
            return None
        return x.at(0) * (INDICES[0] + 1)

    def _is_level(self, x: Elements) -> bool:
        return self.path.all_meet(z3.Implies(x.inside, x.formula == x.at(0)))

    def of_diff(self, x: Elements, *, dim: int = -1, prepend: Any = None) -> Formula | None:
        index = INDICES[0]
        if list(x.sizes) != [dim % x.tensor.dim()]:
            return None
        if prepend is None:
            return x.at(index + 1) - x.formula
        if prepend.tensor.shape[dim] != 1:
            return None
        return x.formula - z3.If(index == 0, prepend.formula, x.at(index - 1))

    def of_embedding(self, index: Elements, table: Elements, *_: Any, **__: Any) -> Formula | None:
        return formulas.some_function(index.formula, table.formula)

    def of_getitem(self, x: Elements, index: Any) -> Formula | None:
        items = subscripts_by_axis(index, x.tensor.dim())
        if not formulas.unknowns(x.formula):
            return x.formula
        if tensors := [item for item in items if isinstance(item, Elements)]:
            is_lookup = len(tensors) == 1 and not x.sizes and tensors[0].tensor.dtype != torch.bool
            return self.of_embedding(tensors[0], x) if is_lookup else None
        if not x.sizes and self.result.sizes:
            return self._bands(x.tensor, items)
        indices, free = [], list(INDICES[: len(self.result.sizes)])
        for axis, size in x.sizes.items():
            item = items[axis]
            is_slice = isinstance(item, slice)
            first = (0 if item.start is None else item.start) if is_slice else item
            if not isinstance(first, int):
                return None
            start = z3.If(formula_of(first) < 0, formula_of(first) + size, formula_of(first))
            if is_slice and len(self.result.sizes) == len(x.sizes):
                start += free.pop(0) * formula_of(item.step or 1)
            elif is_slice and (
                len(x.sizes) > 1
                or self.result.tensor.numel() * x.tensor.shape[axis] > x.tensor.numel()
            ):
                return None
            indices.append(start)
        return x.at(*indices)

    def _bands(self, table: torch.Tensor, items: list[Any]) -> Formula | None:
        """The corner of a mask that was made for the longest signal."""
        rows, columns = table.shape[-2:] if table.dim() > 1 else (0, 0)
        is_corner = all(isinstance(i, slice) and not i.start and not i.step for i in items[-2:])
        if len(self.result.sizes) != 2 or table.numel() != rows * columns or not is_corner:
            return None
        table = table.reshape(rows, columns)
        if not torch.equal(table[1:, 1:], table[:-1, :-1]):
            return None
        by_distance = torch.cat([table[0, 1:].flip(0), table[:, 0]])
        values, counts = by_distance.unique_consecutive(return_counts=True)
        if len(values) > _MOST_BANDS:
            return None
        formula = formulas.numeral(values[0].item())
        for value, before in zip(values[1:].tolist(), counts.cumsum(0).tolist(), strict=False):
            is_further = INDICES[0] - INDICES[1] > before - columns
            formula = z3.If(is_further, formulas.numeral(value), formula)
        return formula
