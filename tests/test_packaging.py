"""What a user gets from a wheel or a git URL, away from the checkout."""

import ast
import importlib.metadata
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FOLDERS = {
    "multientry": "multientry",
    "lowering": "multientry/lowering",
    "state": "multientry/state",
}
# The build uses the setuptools that is here, and nothing is downloaded.
OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]

COUNTER = """
import torch

import multientry
import state

builder = multientry.Builder()
builder.buffer("total", torch.zeros(4))


@builder.method
def init(s):
    s.total.fill_(state.START)


@builder.method(example=(torch.ones(4),))
def step(s, x):
    s.total.add_(x)
    return s.total


builder.export().save("counter.pte")
session = multientry.load("counter.pte")
session.init()
session.step(torch.ones(4))
print(session.step(torch.ones(4)).tolist())
print(multientry.lowering.__file__)
"""


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def sources():
    """Each file of the packages, by the name that it should have once installed."""
    return {
        f"{installed}/{Path(folder, name).relative_to(ROOT / top).as_posix()}": Path(folder, name)
        for top, installed in FOLDERS.items()
        for folder, _, names in os.walk(ROOT / top)
        for name in names
        if "__pycache__" not in folder
    }


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that a build leaves nothing behind here."""
    copy = tmp_path_factory.mktemp("repository")
    for folder in FOLDERS:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", "init", "--quiet", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", *author, "-c", "commit.gpgsign=false", "commit", "--message=Copy", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, repository, cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_of_the_packages_under_one_name(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    about = {name for name in names if re.match(r"multientry-[^/]*\.dist-info/", name)}
    assert names - about == set(sources())
    assert "multientry/py.typed" in names
    assert any(name.endswith("/LICENSE") for name in about)


def libraries_of(path):
    imported = set()
    for node in ast.walk(ast.parse(path.read_text() if path.suffix == ".py" else "")):
        if isinstance(node, ast.Import):
            imported.update(alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported.add(node.module.partition(".")[0])
    return imported - sys.stdlib_module_names - {"multientry"}


def test_every_imported_library_is_declared_and_only_recipes_need_an_extra():
    providers = importlib.metadata.packages_distributions()
    for name, path in sources().items():
        extra = PROJECT["optional-dependencies"]["transformers"] if "/recipes/" in name else []
        declared = {re.match(r"[\w-]+", each)[0] for each in PROJECT["dependencies"] + extra}
        for library in libraries_of(path):
            assert declared & {each.replace("_", "-") for each in providers[library]}, (
                f"{name} imports {library}"
            )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_elsewhere_it_runs_the_counter_beside_a_users_state_module(
    source, wheel, repository, tmp_path
):
    home, work = tmp_path / "env", tmp_path / "my project"
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    # This lends it torch and the rest. The hooks that lead to the checkout stay behind, because
    # Python reads no .pth files in a folder that a .pth file names.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = home / "bin" / "python"
    wanted = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    run(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", wanted, cwd=tmp_path)

    work.mkdir()
    (work / "state.py").write_text("START = 5\n")
    (work / "lowering.py").write_text("raise ImportError\n")
    (work / "counter.py").write_text(COUNTER)
    total, location = run(python, "counter.py", cwd=work).splitlines()
    assert total == "[7.0, 7.0, 7.0, 7.0]"
    assert Path(location).is_relative_to(packages)
    assert "inspect" in run(home / "bin" / "multientry", "--help", cwd=work)
