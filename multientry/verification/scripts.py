"""The calls that the user wrote: examples, and a script."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from multientry.lowering.capture.model.declarations import (
    EntryPoint,
    MethodDeclaration,
)
from multientry.sessions.arguments import flattener
from multientry.sessions.notation import value_text
from multientry.state.errors import Error
from multientry.state.manifest import Manifest, Method
from multientry.verification.calls import Call


def example_of(entry: EntryPoint | None) -> inspect.BoundArguments:
    if isinstance(entry, MethodDeclaration):
        return inspect.BoundArguments(entry.signature(), entry.arguments())
    return inspect.Signature().bind()


def scripted_calls(script: Iterable[Any], manifest: Manifest) -> list[Call]:
    """The user's calls, each checked against the file's signature."""
    methods = manifest.public_methods()
    if not isinstance(script, Iterable):
        raise Error(f"The script is {value_text(script)}.", 'Pass a list, such as [("step", x)].')
    calls = []
    for number, item in enumerate(script, 1):
        written = isinstance(item, tuple | list) and item and isinstance(item[0], str)
        if not written and not isinstance(item, Call):
            raise Error(
                f"Call {number} of the script is {value_text(item)}.",
                'Write each call as a tuple, such as ("step", x) or ("reset",).',
            )
        name = item[0] if written else item.method
        if name not in methods:
            raise Error(
                f"Call {number} of the script names {name!r}.", f"Use one of {list(methods)}."
            )
        call = call_from_values(methods[name], item[1:]) if written else item
        try:
            flattener(name, methods[name].signature)(call.args, call.kwargs)
        except Error as error:
            cause = f"Call {number} of the script does not fit the file. {error.cause}"
            raise Error(cause, error.remedy) from None
        calls.append(attrs.evolve(call, scripted=True))
    return calls


def call_from_values(method: Method, values: Sequence[Any]) -> Call:
    """A call from values that, as in an example, may go on into keyword-only parameters."""
    parameters = method.signature.parameters
    keywords = [p.name for p in parameters if p.passing == "keyword"]
    split = sum(p.passing in ("positional", "either") for p in parameters)
    if any(p.passing == "args" for p in parameters) or len(values) > split + len(keywords):
        split = len(values)
    return Call(
        method.name, tuple(values[:split]), dict(zip(keywords, values[split:], strict=False))
    )
