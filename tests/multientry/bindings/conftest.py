import pytest
from binding_programs import kinds_builder, save_start


@pytest.fixture(scope="session")
def kinds(tmp_path_factory):
    """A folder with the program in both layouts, and a snapshot of each."""
    folder = tmp_path_factory.mktemp("kinds")
    for state in ("shared", "caller"):
        (folder / state).mkdir()
        kinds_builder().export(state=state, verify=False).save(folder / state / "kinds.pte")
        save_start(folder / state / "kinds.pte", folder / state / "start.safetensors")
    return folder
