"""Finding the builder that a command line names, as in `model.py:builder`."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from multientry.builder import Builder
from multientry.state.errors import Error


def find_builder(target: str) -> Builder:
    """`target` is a file or a module, a colon, and a builder or a function that returns one."""
    source, colon, name = target.rpartition(":")
    if not (source and name.isidentifier()):
        file = target if target and not colon else "model.py"
        raise Error(
            f"{target} does not name a builder.",
            f"Give the file and the variable, as in {file}:builder.",
        )
    with _users_code(source):
        module = _run(Path(source)) if _is_path(source) else _import(source)
    if not hasattr(module, name):
        others = [key for key, value in vars(module).items() if isinstance(value, Builder)]
        remedy = (
            f"Its builders are: {', '.join(others)}."
            if others
            else 'Make a Builder at its top level, outside any `if __name__ == "__main__"`.'
        )
        raise Error(f"{source} has no {name}.", remedy)
    found = getattr(module, name)
    if callable(found):
        with _users_code(source):
            found = found()
    if not isinstance(found, Builder):
        raise Error(
            f"{target} gives a value of type {type(found).__name__}.",
            "Name a multientry.Builder, or a function without arguments that returns one.",
        )
    return found


def _is_path(source: str) -> bool:
    return source.endswith(".py") or not all(part.isidentifier() for part in source.split("."))


def _run(path: Path) -> ModuleType:
    if not path.is_file():
        raise Error(f"{path} is not a file.", "Give the Python file that makes the builder.")
    sys.path.insert(0, str(path.resolve().parent))
    # Under its own name, a file such as types.py would stand in for another module.
    name = "__multientry_target__"
    loader = importlib.machinery.SourceFileLoader(name, str(path.resolve()))
    spec = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _import(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


@contextmanager
def _users_code(source: str) -> Iterator[None]:
    """Runs it as if it had no command line, and names the line at which it fails."""
    arguments, sys.argv = sys.argv, [source]
    try:
        yield
    except (Exception, SystemExit) as error:
        folder = Path(source).resolve().parent
        places = [
            f"{os.path.relpath(frame.filename)}:{frame.lineno}"
            for frame in traceback.extract_tb(error.__traceback__)
            if _is_users(Path(frame.filename), folder)
        ]
        if isinstance(error, Error) and not places:
            raise
        kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
        raise Error(f"{places[-1] if places else source}: {kind}{error}") from error
    finally:
        sys.argv = arguments


def _is_users(file: Path, folder: Path) -> bool:
    installed = "site-packages" in file.parts or file.is_relative_to(Path(__file__).parent)
    return file.is_relative_to(folder) and not installed
