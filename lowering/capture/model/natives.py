"""Objects whose data lies in C, such as arrays and generators.

A file cannot keep such data, so export has to show that it does not change. Each object gets a
summary, from its buffer or from what it would give to pickle. One with neither may not be used.
"""

import contextlib
import copy
import gc
import io
import os
import random
import threading
import types
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from attrs import field, frozen

from multientry.lowering.capture.model.containers import Part
from multientry.lowering.capture.model.stand_in import is_a
from multientry.lowering.upstream.tracing import untraced

# These are behind the functions of `random` and of `numpy.random`.
DEFAULT_GENERATORS = {"random": random._inst, "numpy.random": np.random.mtrand._rand}
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
GENERATORS += (np.random.BitGenerator,)  # type: ignore[assignment]
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_DEEPEST = 8


@frozen
class Summary:
    """`saved` is what puts the data back, where something can."""

    facts: Any
    saved: Any = field(default=None, eq=False)


@frozen(eq=False)
class Native(Part):
    item: Any
    is_single = is_opaque = True

    def entries(self) -> dict[Any, Any]:
        return {0: _summary(self.item)}

    def put(self, key: Any, value: Summary) -> None:
        item = self.item
        if value.saved is None:
            return
        if is_a(item, np.ndarray):
            item[...] = value.saved
        elif is_a(item, np.random.Generator):
            item.bit_generator.state = value.saved
        elif hasattr(item, "__setstate__"):
            item.__setstate__(value.saved)
        else:
            item[:] = value.saved

    def is_readable(self) -> bool:
        return _summary(self.item).facts is not None


class Settings(Part):
    """What a method can set for the whole process, and so for its next call."""

    is_single = is_opaque = True

    def __init__(self, has_environment: bool) -> None:
        self._has_environment = has_environment

    def entries(self) -> dict[Any, Any]:
        environment = tuple(os.environ.items()) if self._has_environment else None
        return {0: Summary((torch.get_default_dtype(), environment))}

    def put(self, key: Any, value: Summary) -> None:
        dtype, environment = value.facts
        torch.set_default_dtype(dtype)
        if environment is not None:
            for name in os.environ.keys() - dict(environment).keys():
                del os.environ[name]
            os.environ.update(environment)


def _summary(item: Any) -> Summary:
    if is_a(item, np.ndarray):
        return Summary((item.shape, item.tobytes()), item.copy())
    if is_a(item, np.random.Generator):
        state = item.bit_generator.state
        return Summary(_facts(state, set()), state)
    if is_a(item, _LOCKS):
        return Summary(repr(item))
    if is_a(item, types.GeneratorType):
        frame = item.gi_frame
        held = [x for x in gc.get_referents(item) if type(x) not in (types.FrameType, dict)]
        return Summary((frame and frame.f_lasti, _facts(held, set(), is_shallow=True)))
    if is_a(item, memoryview):
        return Summary(item.tobytes(), copy.copy(item.obj) if item.obj == item else None)
    with contextlib.suppress(TypeError, ValueError, BufferError), memoryview(item) as view:
        return Summary(view.tobytes(), copy.copy(item) if not view.readonly else None)
    held_ids = set(map(id, gc.get_referents(item)))
    if (reduced := _reduced(item)) is None:
        return Summary(None)
    can_set = (len(reduced) > 2 and not is_a(item, Iterator)) or is_a(item, io.IOBase)
    saved = reduced[2] if can_set and hasattr(item, "__setstate__") else None
    return Summary(_facts(reduced[1:], held_ids), saved)


def _reduced(item: Any) -> Any:
    with untraced(), warnings.catch_warnings(action="ignore"):
        try:
            return item.__reduce_ex__(2)
        except Exception:  # Each library has its own way to say that it cannot.
            return None


def _facts(value: Any, held: set[int], is_shallow: bool = False, depth: int = 0) -> Any:
    """Equal for equal data. An object that the walk also visits is known by its id."""
    kind = type(value)
    if kind in _PLAIN:
        return repr(value) if kind in (float, complex) else value
    if depth > _DEEPEST or (id(value) in held and not is_a(value, Iterator)) or callable(value):
        return id(value)
    if kind in (tuple, list, dict) and not (is_shallow and depth):
        items = value.items() if kind is dict else value
        if kind is tuple and set(map(type, value)) <= {int}:
            return value
        return tuple(_facts(item, held, is_shallow, depth + 1) for item in items)
    if kind is np.ndarray:
        return value.tobytes()
    if kind is torch.Tensor and not is_shallow:
        with untraced():
            return value.tolist()
    if is_shallow and not is_a(value, Iterator):
        return id(value)
    if kind is types.GeneratorType:
        return _summary(value).facts
    reduced = _reduced(value)
    return id(value) if reduced is None else _facts(reduced[1:], held, False, depth + 1)
