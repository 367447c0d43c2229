"""The names that a function uses, read from its bytecode, so that code without source has them."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType

from attrs import frozen


@frozen(eq=False)
class Detour:
    """The last constant of code that a function has in place of its own, which is `code`."""

    code: CodeType


@frozen
class Names:
    """`mentioned` has every name of a variable or an attribute, and every string that could be one.

    `assigned` has the globals and attributes that the code sets or deletes, and `assigned_on` each
    global with an attribute that is set on it. `modules` has what it imports, with the level.
    """

    globals: tuple[str, ...]
    mentioned: tuple[str, ...]
    assigned: frozenset[str]
    assigned_on: frozenset[tuple[str, str]]
    modules: tuple[tuple[str, int], ...]


class Rewritten:
    """The base of the last constant of code that has been compiled again for tracing."""


def is_rewritten(code: CodeType) -> bool:
    return bool(code.co_consts) and isinstance(code.co_consts[-1], Rewritten)


def code_of(function: FunctionType) -> CodeType:
    constants = function.__code__.co_consts
    return constants[-1].code if constants and type(constants[-1]) is Detour else function.__code__


@functools.lru_cache(maxsize=8192)
def names_in(code: CodeType) -> Names:
    steps = [step for step in instructions(code) if step.opname != "EXTENDED_ARG"]
    named = [step for step in steps if step.opcode in dis.hasname]
    strings = (step.argval for step in steps if step.opname == "LOAD_CONST")
    mentioned = [step.argval for step in named]
    mentioned += [text for text in strings if type(text) is str and text.isidentifier()]
    globals_ = (step.argval for step in named if step.opname.endswith(("_GLOBAL", "LOAD_NAME")))
    return Names(
        tuple(dict.fromkeys(globals_)),
        tuple(dict.fromkeys(mentioned)),
        frozenset(step.argval for step in named if step.opname.startswith(("STORE", "DELETE"))),
        frozenset(
            (owner.argval, step.argval)
            for owner, step in itertools.pairwise(steps)
            if (owner.opname, step.opname) == ("LOAD_GLOBAL", "STORE_ATTR")
        ),
        tuple(
            (step.argval, steps[index - 2].argval)
            for index, step in enumerate(steps)
            if step.opname == "IMPORT_NAME"
        ),
    )


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of the functions that are defined inside it too."""
    for each in nested_code(code):
        yield from dis.get_instructions(each)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if type(inner) is CodeType:
            yield from nested_code(inner)
