"""The module `math` on numbers that are known only at run time, with Python's errors."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from multientry.lowering.capture.model.stand_in import is_a
from multientry.lowering.capture.python import integers
from multientry.lowering.capture.python.arithmetic import (
    as_float,
    extreme,
    float_power,
    has_real_power,
    is_finite,
    is_float,
    is_integer,
    on_floats,
    on_tensors,
    rint,
    select,
    span_of,
    to_int,
    with_span,
)
from multientry.lowering.capture.python.integers import TOO_WIDE, as_int
from multientry.lowering.capture.python.numbers import (
    is_number,
    is_symbolic,
    limit,
    negation,
    python_check,
)
from multientry.lowering.capture.tensors.floats import Span

RAISES_AS_PYTHON = True
_INF = math.inf
# The least and the greatest argument of each function that never falls, and whether it takes those.
_RISING = {
    **dict.fromkeys(
        ("exp", "exp2", "expm1", "sinh", "tanh", "atan", "asinh", "erf"), (-_INF, _INF, True)
    ),
    **dict.fromkeys(("log", "log2", "log10"), (0.0, _INF, False)),
    "log1p": (-1.0, _INF, False),
    "sqrt": (0.0, _INF, True),
    "asin": (-1.0, 1.0, True),
    "acosh": (1.0, _INF, True),
    "atanh": (-1.0, 1.0, False),
}
_OTHERS = {
    **dict.fromkeys(("sin", "cos", "tan"), (-_INF, _INF, False)),
    **dict.fromkeys(("cosh", "erfc"), (-_INF, _INF, True)),
    "acos": (-1.0, 1.0, True),
}
_RESULTS = {"sin": (-1.0, 1.0), "cos": (-1.0, 1.0), "acos": (0.0, 4.0), "erfc": (0.0, 2.0)}
_OVERFLOWING = ("exp", "exp2", "expm1", "sinh", "cosh")


def _in_domain(condition: Any) -> None:
    python_check(condition, ValueError("math domain error"))


def _in_range(result: Any, *given: Any) -> Any:
    overflows = abs(result) == _INF
    for each in given if overflows is not False else ():
        overflows &= is_finite(each)
    python_check(negation(overflows), OverflowError("math range error"))
    return result


def _unary(name: str, value: Any) -> Any:
    value = as_float(value)
    if not is_symbolic(value):
        return getattr(math, name)(value)
    low, high, is_closed = (_RISING | _OTHERS)[name]
    if is_closed:
        is_outside = (value < low) | (value > high)
    else:
        is_outside = (value <= low) | (False if high == _INF and low > -_INF else value >= high)
    _in_domain(negation(is_outside))
    result, span = on_tensors(getattr(torch, name), value), span_of(value)
    ends = _RESULTS.get(name, (-_INF, _INF))
    if name in _RISING:
        ends = _end(name, max(span.low, low), -_INF), _end(name, min(span.high, high), _INF)
    with_span(result, Span(*ends, span.may_be_nan))
    return _in_range(result, value) if name in _OVERFLOWING else result


def _end(name: str, argument: float, outwards: float) -> float:
    """A bound on a result. A kernel may round it the other way, but not past zero."""
    with contextlib.suppress(ValueError, OverflowError):
        result = getattr(math, name)(argument)
        if math.isfinite(result):
            return result + math.copysign(4 * math.ulp(result), outwards) if result else 0.0
    return outwards


def _log(value: Any, *base: Any) -> Any:
    return _unary("log", value) / _unary("log", *base) if base else _unary("log", value)


def _pow(base: Any, exponent: Any) -> Any:
    is_pole = (base == 0) & (exponent < 0) & (exponent > -_INF)
    _in_domain(negation(is_pole) & has_real_power(base, exponent))
    return float_power(base, exponent)


def _cbrt(value: Any) -> Any:
    root = on_tensors(torch.pow, abs(value), 1 / 3)
    # A step of Newton's method makes the root of a cube exact.
    better = root - on_floats("truediv", root - on_floats("truediv", abs(value), root * root), 3)
    return _copysign(select(is_finite(better), better, root), value)


def _gamma(value: Any) -> Any:
    value = as_float(value)
    _in_domain(value != -_INF)
    size = on_tensors(torch.exp, _lgamma(value))
    size = select(is_integer(value) & (value < 15), rint(size), size)
    return _in_range(select((value < 0) & (value % 2 > 1), -size, size), value)


def _lgamma(value: Any) -> Any:
    _in_domain(negation((value <= 0) & is_integer(as_float(value))))
    return _in_range(on_tensors(torch.lgamma, value), value)


def _copysign(size: Any, sign: Any) -> Any:
    size = abs(as_float(size))
    return select((sign < 0) | (on_floats("truediv", 1.0, sign) < 0), -size, size)


def _fmod(left: Any, right: Any) -> Any:
    is_undefined = (abs(as_float(left)) == _INF) | (right == 0)
    _in_domain(negation(is_undefined & (left == left) & (right == right)))
    return on_tensors(torch.fmod, left, right)


def _remainder(left: Any, right: Any) -> Any:
    size, rest = abs(as_float(right)), abs(_fmod(left, right))
    is_odd = on_tensors(torch.fmod, abs(left), 2 * size) >= size
    is_up = (rest > size - rest) | ((rest == size - rest) & is_odd)
    return _copysign(1.0, left) * select(is_up, rest - size, rest)


def _modf(value: Any) -> tuple[Any, Any]:
    whole = on_tensors(torch.trunc, value)
    return _copysign(select(abs(whole) == _INF, 0.0, value - whole), value), whole


def _frexp(value: Any) -> tuple[Any, Any]:
    value = as_float(value)
    powers = torch.tensor([2.0**n for n in range(-1074, 1024)], dtype=torch.float64)
    count = (powers <= torch.full((), abs(value), dtype=torch.float64)).sum().item()
    exponent = select(is_finite(value) & (value != 0), integers.within(count, 0, 2098) - 1074, 0)
    return _scaled(value, -exponent), exponent


def _scaled(value: Any, exponent: Any) -> Any:
    """In three steps, as the power itself may not be a float."""
    exponent = extreme(False, extreme(True, as_int(exponent), -2200), 2200)
    third = exponent // 3
    for part in (third, third, exponent - 2 * third):
        value = value * on_tensors(torch.pow, 2.0, part)
    return value


def _hypot(*sides: Any) -> Any:
    result = on_tensors(lambda *each: functools.reduce(torch.hypot, each).abs(), *sides)
    return with_span(result, Span(0.0, _INF, True))


def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    python_check((rel_tol >= 0) & (abs_tol >= 0), ValueError("tolerances must be non-negative"))
    a, b = as_float(a), as_float(b)
    gap = abs(b - a)
    is_near = (gap <= abs(rel_tol * b)) | (gap <= abs(rel_tol * a)) | (gap <= abs_tol)
    return (a == b) | (is_finite(a) & is_finite(b) & is_near)


def _fsum(*numbers: Any) -> Any:
    """Each sum's rounding error is kept apart, and added at the end."""
    total, lost = 0.0, 0.0
    for each in map(as_float, numbers):
        new = total + each
        part = new - total
        total, lost = new, lost + ((total - (new - part)) + (each - part))
    return select(is_finite(total), total + lost, total)


def _whole(value: Any) -> Any:
    if is_float(value):
        raise TypeError("'float' object cannot be interpreted as an integer")
    return as_int(value)


def _isqrt(value: Any) -> Any:
    python_check(_whole(value) >= 0, ValueError("isqrt() argument must be nonnegative"))
    root = to_int("floor", _unary("sqrt", value))
    root = extreme(False, root, math.isqrt(2**63 - 1))
    return root - (root * root > value)


def _factorial(value: Any) -> Any:
    python_check(_whole(value) >= 0, ValueError("factorial() not defined for negative values"))
    limit(value <= 20, TOO_WIDE)
    return integers.looked_up([math.factorial(n) for n in range(21)], integers.within(value, 0, 20))


def _choices(is_ordered: bool, count: Any, taken: Any = None) -> Any:
    if taken is None:
        return _factorial(count)
    python_check((_whole(count) >= 0) & (_whole(taken) >= 0), ValueError("must be non-negative"))
    steps = taken if is_ordered else extreme(False, as_int(taken), count - taken)
    # With more factors than this, no result fits.
    limit((steps <= 33) | (taken > count), TOO_WIDE)
    result: Any = 1
    for step in range(min(integers.bounds(as_int(steps))[1], 33)):
        is_on = (step < steps) & (taken <= count)
        result = result * select(is_on, count - step, 1)
        result = result if is_ordered else result // select(is_on, step + 1, 1)
    return select(taken > count, 0, result)


def _gcd(*numbers: Any) -> Any:
    tensors = (torch.full((), abs(_whole(each)), dtype=torch.int64) for each in numbers)
    most = max(max(map(abs, integers.bounds(as_int(each)))) for each in numbers)
    return integers.within(functools.reduce(torch.gcd, tensors).item(), 0, most)


def _lcm(*numbers: Any) -> Any:
    return functools.reduce(lambda a, b: abs(a // extreme(True, _gcd(a, b), 1) * b), numbers, 1)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_unary, name) for name in _RISING | _OTHERS},
    **{name: functools.partial(to_int, name) for name in ("floor", "ceil", "trunc")},
    "log": _log,
    "pow": _pow,
    "cbrt": _cbrt,
    "gamma": _gamma,
    "lgamma": _lgamma,
    "copysign": _copysign,
    "fmod": _fmod,
    "remainder": _remainder,
    "modf": _modf,
    "frexp": _frexp,
    "ldexp": lambda value, exponent: _in_range(_scaled(as_float(value), _whole(exponent)), value),
    "hypot": _hypot,
    "atan2": lambda y, x: with_span(on_tensors(torch.atan2, y, x), Span(-4.0, 4.0, True)),
    "fabs": lambda value: abs(as_float(value)),
    "degrees": lambda value: value * (180 / math.pi),
    "radians": lambda value: value * (math.pi / 180),
    "isnan": lambda value: value != value,
    "isinf": lambda value: abs(as_float(value)) == _INF,
    "isfinite": is_finite,
    "isclose": _isclose,
    "isqrt": _isqrt,
    "factorial": _factorial,
    "comb": functools.partial(_choices, False),
    "perm": functools.partial(_choices, True),
    "gcd": _gcd,
    "lcm": _lcm,
}


def as_number(value: Any) -> Any:
    """Python takes a tensor of one element for its number."""
    is_numpys = is_symbolic(value) and value.numpy_type
    return value.item() if is_a(value, Tensor) or is_numpys else value


def _stand_in(builtin: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        args = tuple(map(as_number, args))
        if any(map(is_symbolic, (*args, *kwargs.values()))) and all(map(is_number, args)):
            return function(*args, **kwargs)
        return builtin(*args, **kwargs)

    return call


def _dist(one: Any, other: Any) -> Any:
    pairs = zip(map(as_number, one), map(as_number, other), strict=True)
    return STAND_INS[math.hypot](*(as_float(a) - as_float(b) for a, b in pairs))


STAND_INS: dict[Any, Callable[..., Any]] = {
    getattr(math, name): _stand_in(getattr(math, name), own) for name, own in _FUNCTIONS.items()
}
STAND_INS[math.fsum] = lambda numbers: _stand_in(lambda *each: math.fsum(each), _fsum)(*numbers)
STAND_INS[math.dist] = _dist
