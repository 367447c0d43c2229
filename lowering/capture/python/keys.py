"""Dicts and sets, used with an int that is known only at run time and so has no hash."""

import operator
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import torch

_KINDS = (dict, set, frozenset, Counter, OrderedDict, defaultdict)
_READS = ("get", "pop", "discard", "remove", "move_to_end", "__contains__", "__delitem__")
_WRITES = ("add", "setdefault", "__setitem__")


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


def _plain(container: Any, key: Any, may_add: bool) -> Any:
    """Each key that is there gets a path. So does each value of a key that may be added."""
    if isinstance(key, torch.SymBool):
        return bool(key)
    if not isinstance(key, torch.SymInt):
        return key
    for known in container:
        if isinstance(known, int | float) and key == known:
            return known
    return operator.index(key) if may_add else _Missing()
