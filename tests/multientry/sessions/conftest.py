import pytest
from session_programs import Notebook, Signatures, saved


@pytest.fixture(scope="session")
def notebook_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("carnet d'été")
    return {
        state: saved(Notebook().builder(), folder / f"{state}.pte", state=state)
        for state in ("shared", "caller")
    }


@pytest.fixture(params=["shared", "caller"])
def state(request):
    return request.param


@pytest.fixture
def notebook_file(notebook_files, state):
    return notebook_files[state]


@pytest.fixture(scope="session")
def signatures_file(tmp_path_factory):
    return saved(Signatures().builder(), tmp_path_factory.mktemp("signatures") / "signatures.pte")
