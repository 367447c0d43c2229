"""Keeping a trace's fake tensors out of the caches of the code that it runs."""

import functools
from collections.abc import Iterable
from typing import Any

from multientry.lowering.capture.model.lines import is_users_module

CACHED_FUNCTION = type(functools.cache(len))


class Caches:
    """Functions under `functools.lru_cache`, such as one that makes masks or mel filters."""

    def __init__(self, functions: Iterable[Any]) -> None:
        self._misses: dict[Any, int] = {}
        for function in functions:
            self.watch(function)

    def watch(self, function: Any) -> None:
        if is_users_module(getattr(function, "__module__", None)):
            self._misses.setdefault(function, function.cache_info().misses)

    def forget_new(self) -> None:
        for function, misses in self._misses.items():
            if function.cache_info().misses != misses:
                function.cache_clear()
                self._misses[function] = 0
