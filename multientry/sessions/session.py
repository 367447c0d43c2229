"""A loaded program with its state."""

import difflib
import inspect
import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from multientry.sessions.buffers import Buffers
from multientry.sessions.loading import ProgramFile
from multientry.sessions.notation import python_signature
from multientry.sessions.runner import Runner
from multientry.sessions.snapshots import copy_blocks, restore_snapshot, take_snapshot
from multientry.state.errors import Error
from multientry.state.manifest import RESET_STATE, Manifest, Method
from multientry.state.snapshot import Snapshot, read_snapshot
from multientry.terminal import printable

# With caller state, all sessions of the same bytes run over one loaded program.
_RUNNERS: "weakref.WeakValueDictionary[Hashable, Runner]" = weakref.WeakValueDictionary()


class UnknownMethod(Error, AttributeError):
    pass


class Session:
    """A loaded program with its state. The file's methods are attributes of the session.

    session = multientry.load("counter.pte")
    session.step(torch.ones(4))
    session.state["total"]
    """

    __slots__ = ("__weakref__", "_blocks", "_buffers", "_calls", "_runner")

    def __init__(self, runner: Runner) -> None:
        self._runner, self._calls = runner, runner.calls
        self._blocks = runner.new_blocks()
        self._buffers = Buffers(runner, self._blocks)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method by name, also one whose name the session uses itself."""
        try:
            call = self._calls[name]
        except (KeyError, TypeError):
            raise self._unknown(name) from None
        return call(self._blocks, args, kwargs)

    @property
    def state(self) -> Buffers:
        """The buffers by name. Reading one gives a copy, and assigning to one changes the state."""
        return self._buffers

    def snapshot(self) -> Snapshot:
        """A copy of the state, to `restore` later or to `save` to a file."""
        with self._runner.lock:
            return take_snapshot(self._runner.manifest, self._blocks)

    def restore(
        self, snapshot: Snapshot | str | os.PathLike[str], *, allow_other_weights: bool = False
    ) -> None:
        """Replaces all the state with a snapshot, or with the one saved at a path."""
        source = "The snapshot"
        if isinstance(snapshot, str | os.PathLike):
            source, snapshot = os.fsdecode(snapshot), read_snapshot(snapshot)
        elif not isinstance(snapshot, Snapshot):
            raise Error(
                f"restore got a {type(snapshot).__name__}.",
                "Pass a snapshot or the path of one, or assign single buffers to session.state.",
            )
        with self._runner.lock:
            restore_snapshot(self._runner, self._blocks, snapshot, source, allow_other_weights)

    def fork(self) -> "Session":
        """A new session that starts from a copy of this one's state."""
        runner = self._runner
        if runner.manifest.state == "shared":
            runner = Runner(runner.file, runner.manifest)
        fork = type(self)(runner)
        with self._runner.lock:
            copy_blocks(self._blocks, fork._blocks)
        return fork

    def __copy__(self) -> "Session":
        return self.fork()

    def __deepcopy__(self, memo: object) -> "Session":
        return self.fork()

    def __getattr__(self, name: str) -> Any:
        raise self._unknown(name)

    def __repr__(self) -> str:
        methods = self._runner.manifest.public_methods().values()
        lines = "".join(f"\n  {m.name}{python_signature(m.signature)}" for m in methods)
        return f"<Session of {printable(self._runner.file.name)}{lines}\n>"

    def _unknown(self, name: object) -> UnknownMethod:
        names = list(self._runner.manifest.public_methods())
        near = difflib.get_close_matches(str(name), names, n=8, cutoff=0)
        return UnknownMethod(
            f"{self._runner.file.name} has no method {name!r}.", f"The nearest names are {near}."
        )


def load(path: str | os.PathLike[str]) -> Session:
    """Returns a session at the initial state. It needs only the file."""
    file = ProgramFile(path)
    runner = _RUNNERS.get(file.identity) or Runner(file, file.manifest())
    if runner.manifest.state == "caller":
        _RUNNERS[file.identity] = runner
    session = _session_class(runner.manifest)(runner)
    session.call(RESET_STATE)
    return session


def _session_class(manifest: Manifest) -> type[Session]:
    """A class with the file's methods, which is where `help` and `inspect` look for them."""
    taken = set(dir(Session))
    methods = {
        method.name: _function(method)
        for method in manifest.public_methods().values()
        if method.name not in taken
        and not (method.name.startswith("__") and method.name.endswith("__"))
    }
    return type("Session", (Session,), {"__slots__": (), "__doc__": Session.__doc__, **methods})


def _function(method: Method) -> Callable[..., Any]:
    name = method.name

    def function(self: Session, /, *args: Any, **kwargs: Any) -> Any:
        return self._calls[name](self._blocks, args, kwargs)

    signature = python_signature(method.signature)
    receiver = "self"
    while receiver in signature.parameters:
        receiver += "_"
    parameters = [inspect.Parameter(receiver, inspect.Parameter.POSITIONAL_ONLY)]
    parameters += signature.parameters.values()
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    function.__name__ = function.__qualname__ = name
    function.__doc__ = "\n".join(map(printable, method.doc.splitlines()))
    return function
