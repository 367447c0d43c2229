"""The sequences of calls that `verify` makes: the user's script, and seeded ones."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from multientry.lowering.capture.model.attributes import Attributes
from multientry.lowering.capture.model.declarations import (
    Declarations,
    EntryPoint,
    MethodDeclaration,
)
from multientry.lowering.capture.random.stream import MANUAL_SEED
from multientry.sessions.arguments import flattener
from multientry.sessions.notation import value_text
from multientry.state.errors import Error
from multientry.state.manifest import RESET_STATE, Manifest, Method
from multientry.verification.calls import Call
from multientry.verification.replay import Replay
from multientry.verification.sampling import Sampler, Sizes, argument_sizes

# A call is tried in these ways until eager accepts one, and last of all with its example. Each
# says whether values may leave the example's range, and whether a NaN rejects the call: NaN mostly
# means that a value left a function's domain, and kernels differ in how they pass it on.
_ATTEMPTS = ((True, True), (True, True), (True, True), (False, True), (False, False))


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
        call = _from_values(methods[name], item[1:]) if written else item
        try:
            flattener(name, methods[name].signature)(call.args, call.kwargs)
        except Error as error:
            cause = f"Call {number} of the script does not fit the file. {error.cause}"
            raise Error(cause, error.remedy) from None
        calls.append(attrs.evolve(call, scripted=True))
    return calls


def _from_values(method: Method, values: Sequence[Any]) -> Call:
    """A call from values that, as in an example, may go on into keyword-only parameters."""
    parameters = method.signature.parameters
    keywords = [p.name for p in parameters if p.passing == "keyword"]
    split = sum(p.passing in ("positional", "either") for p in parameters)
    if any(p.passing == "args" for p in parameters) or len(values) > split + len(keywords):
        split = len(values)
    return Call(
        method.name, tuple(values[:split]), dict(zip(keywords, values[split:], strict=False))
    )


class Explorer:
    """Makes seeded calls. What it tries next depends on what eager accepted."""

    def __init__(
        self,
        replay: Replay,
        declarations: Declarations,
        attributes: Attributes,
        manifest: Manifest,
        seed: int,
    ) -> None:
        self._replay, self._methods = replay, manifest.public_methods()
        self._entries = {entry.name: entry for entry in declarations.entry_points}
        self._has_seed = declarations.has_seed
        shapes = [tensor.shape for tensor in attributes.tensors.values()]
        extents = [size for shape in shapes for size in shape]
        for method in self._methods.values():
            extents += [size.maximum for size in argument_sizes(method.signature)]
        self._sampler = Sampler(seed, extents)

    def run(self, sequences: int, length: int) -> None:
        self._replay.run([self._example(name) for name in [*self._entries, RESET_STATE]])
        for name, method in self._methods.items():
            if any(size.minimum < size.maximum for size in argument_sizes(method.signature)):
                # The largest size may fit only while the state is fresh.
                for sizes in ("largest", "smallest"):
                    self._replay.restart()
                    self._call(name, sizes)
        for number in range(sequences):
            self._replay.restart()
            for name in self._order(length, with_resets=number % 2 == 1):
                self._call(name, "any")

    def _order(self, length: int, with_resets: bool) -> list[str]:
        """Each method once, among calls that favour a few, to take state far from its start."""
        random = self._sampler.random
        plain = [name for name, method in self._methods.items() if method.role == "method"]
        resets = [name for name, method in self._methods.items() if method.role == "reset"]
        if self._has_seed:  # This takes the generator back to a start, so it is as rare as a reset.
            plain.remove(MANUAL_SEED)
            resets.append(MANUAL_SEED)
        names = [*plain, *([*resets, RESET_STATE] if with_resets else ())]
        if plain:
            weights = [0.02 + random.random() ** 3 for _ in plain]
            names += random.choices(plain, weights, k=max(length - len(names), 0))
        random.shuffle(names)
        return names

    def _call(self, name: str, sizes: Sizes) -> None:
        signature = self._methods[name].signature
        example = example_of(self._entries.get(name))
        for bold, rejects_nan in _ATTEMPTS if signature.inputs() else ():
            values = self._sampler.arguments(signature, example.arguments, sizes, bold)
            bound = inspect.BoundArguments(example.signature, values)
            if self._replay.step(Call(name, bound.args, bound.kwargs), rejects_nan):
                return
        self._replay.step(self._example(name))

    def _example(self, name: str) -> Call:
        """The example as it was written, so that the file's own defaults fill in the rest."""
        entry = self._entries.get(name)
        values = entry.example if isinstance(entry, MethodDeclaration) else ()
        return _from_values(self._methods[name], values)
