"""Dicts, sets and enums, used with an int that is known only at run time and so has no hash."""

import math
import numbers
import operator
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import torch

_KINDS: tuple[type, ...] = (
    dict,
    set,
    frozenset,
    Counter,
    OrderedDict,
    defaultdict,
    type({0: 0}.keys()),
)
_READS = ("get", "pop", "discard", "remove", "move_to_end", "__contains__", "__delitem__")
_WRITES = ("add", "setdefault", "__setitem__")
_NEVER_AN_INT = (str, bytes, tuple, type(None))


class _Missing:
    def __repr__(self) -> str:
        return "a key that is not there"


class _Keyed:
    """Stands for the container in one subscript or one `in`."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def __getitem__(self, key: Any) -> Any:
        return self._container[_plain(self._container, key, type(self._container) is defaultdict)]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._container[_plain(self._container, key, True)] = value

    def __delitem__(self, key: Any) -> None:
        del self._container[_plain(self._container, key, False)]

    def __contains__(self, key: Any) -> bool:
        return _plain(self._container, key, False) in self._container


def keyed(container: Any) -> Any:
    return _Keyed(container) if type(container) in _KINDS else container


def keyed_method(method: Any) -> Callable[..., Any]:
    """What to call in place of a method that is written in C."""
    container, name = method.__self__, method.__name__
    if type(container) not in _KINDS or name not in _READS + _WRITES:
        return method

    def call(*args: Any, **kwargs: Any) -> Any:
        keys = [_plain(container, key, name in _WRITES) for key in args[:1]]
        return method(*keys, *args[1:], **kwargs)

    return call


def known(key: Any) -> Any:
    """The key with plain numbers in it. Each value that they can have gets a path."""
    if type(key) is tuple:
        return tuple(map(known, key))
    if isinstance(key, torch.SymBool):
        return bool(key)
    return operator.index(key) if isinstance(key, torch.SymInt) else key


def _plain(container: Any, key: Any, may_add: bool) -> Any:
    """An int is compared with each key that is there, so that it needs no bound to be looked up."""
    if not isinstance(key, torch.SymInt):
        return known(key)
    for other in container:
        if isinstance(other, numbers.Real):
            if math.isfinite(other) and other == math.floor(other) and key == math.floor(other):
                return other
        elif not isinstance(other, _NEVER_AN_INT):
            return known(key)
    return known(key) if may_add else _Missing()
