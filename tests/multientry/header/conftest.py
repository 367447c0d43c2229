from pathlib import Path

import pytest
from cpp_apps import build
from cpp_programs import Cache, Counter, Heavy, Learning, Notebook, Remembering, awkward_builder

from multientry.header import write_header


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder with each program and its header."""
    folder = tmp_path_factory.mktemp("exported é")
    programs = {
        "counter": Counter().builder().export("portable"),
        "cache": Cache().builder().export("portable"),
        "remembering": Remembering().builder().export("portable"),
        "learning": Learning().builder().export("portable"),
        "awkward": awkward_builder().export(),
    }
    for name, model in {"notebook": Notebook(), "heavy": Heavy()}.items():
        programs[name] = model.builder().export()
        programs[f"{name}_caller"] = model.builder().export(state="caller")
    for name, program in programs.items():
        program.save(folder / f"{name}.pte")
        write_header(folder / f"{name}.pte", folder / f"{name}.h")
    return folder


@pytest.fixture(scope="module")
def apps(request, files, tmp_path_factory):
    """A folder with the clients under apps/ that the test module lists in CLIENTS, built."""
    folder = tmp_path_factory.mktemp("apps")
    build(Path(__file__).parent / "apps", folder, request.module.CLIENTS, GENERATED=files)
    return folder
