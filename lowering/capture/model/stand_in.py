"""The base of the objects that traced code gets in place of values known only at run time.

Each gives eager's type as its `__class__`, so that `isinstance` and `match` work in any code. Our
own code asks `is_a`, which sees the real type and runs nothing of the user's.
"""

from typing import Any, NoReturn

from multientry.state.errors import Refusal


class StandIn:
    def settled(self) -> Any:
        """The plain value on this path. Each value that it can have gets a path of its own."""
        raise NotImplementedError


class Transparent:
    """An object of ours whose attributes are part of the model's state, as those of the user's are."""


class UnstorableObject:
    """Takes the place of what a file cannot keep or compute. That matters only if it is used."""

    def __init__(self, cause: str, remedy: str) -> None:
        vars(self).update(_cause=cause, _remedy=remedy)

    def refuse(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise Refusal(self._cause, self._remedy)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()

    __bool__ = __call__ = __eq__ = __getitem__ = __iter__ = __next__ = __len__ = refuse
    __str__ = __format__ = __setattr__ = __setitem__ = __float__ = __index__ = refuse
    __lt__ = __le__ = __gt__ = __ge__ = __contains__ = __enter__ = __exit__ = refuse
    __hash__ = object.__hash__


def is_a(value: Any, kinds: Any) -> bool:
    return issubclass(type(value), kinds)


def settled(key: Any) -> Any:
    """A key or an index with plain values in it."""
    if type(key) is tuple:
        return tuple(map(settled, key)) if has_stand_in(key) else key
    return key.settled() if is_a(key, StandIn) else key


def has_stand_in(key: Any) -> bool:
    return any(map(has_stand_in, key)) if type(key) is tuple else is_a(key, StandIn)
