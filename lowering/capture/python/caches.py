"""Keeping a trace's fake tensors out of the caches of the code that it runs."""

import functools
import gc
from typing import Any

from multientry.lowering.capture.python.lines import is_users_module

_CACHED_FUNCTION = type(functools.cache(len))


class Caches:
    """Each `functools.lru_cache` in the process, such as one of masks or of mel filters."""

    def __init__(self) -> None:
        found: list[Any] = [each for each in gc.get_objects() if type(each) is _CACHED_FUNCTION]
        found = [each for each in found if is_users_module(getattr(each, "__module__", None))]
        self._misses = {cache: cache.cache_info().misses for cache in found}

    def forget_new(self) -> None:
        for cache, misses in self._misses.items():
            if cache.cache_info().misses != misses:
                cache.cache_clear()
                self._misses[cache] = 0
