import pytest
import torch
from session_programs import Notebook, assert_state_is, rand, saved
from torch.testing import assert_close

import multientry


def started(side):
    side.append(rand(3, 4))
    return side


def test_a_snapshot_rewinds_any_number_of_times(notebook_file):
    session = started(multientry.load(notebook_file))
    snapshot = session.snapshot()
    for seed in range(3):
        x = rand(4, 4, seed=seed)
        assert_close(session.append(x), started(Notebook()).append(x))
        session.restore(snapshot)


def test_a_saved_snapshot_restores_into_another_backend_and_layout(notebook_files, tmp_path):
    path = tmp_path / "début du texte.safetensors"
    started(multientry.load(notebook_files["shared"])).snapshot().save(str(path))
    model = Notebook()
    builder = model.builder()
    builder.method(lambda s: s.rows.sum(), name="total")
    session = multientry.load(saved(builder, tmp_path / "new.pte", "portable", "caller"))
    session.restore(str(path))
    assert_close(session.append(rand(2, 4)), started(model).append(rand(2, 4)))


def test_a_snapshot_restores_into_a_quantised_export(notebook_file, tmp_path):
    session = multientry.load(saved(Notebook().builder(), tmp_path / "int8.pte", quantize="int8"))
    session.restore(started(multientry.load(notebook_file)).snapshot())
    assert_state_is(session, started(Notebook()))


def test_other_weights_are_refused_unless_asked_for(notebook_files, tmp_path):
    snapshot = started(multientry.load(notebook_files["shared"])).snapshot()
    session = multientry.load(saved(Notebook(seed=1).builder(), tmp_path / "tuned.pte"))
    with pytest.raises(multientry.Error, match=r"other weights .*tuned.pte.*allow_other_weights"):
        session.restore(snapshot)
    assert_state_is(session, Notebook())
    session.restore(snapshot, allow_other_weights=True)
    assert_state_is(session, started(Notebook()))


@pytest.mark.parametrize("allow", [False, True])
def test_other_state_is_refused_whole_with_each_difference(notebook_file, tmp_path, allow):
    builder = multientry.Builder()
    builder.buffer("rows", torch.ones(9, 4))
    builder.buffer("level", torch.ones(4))
    builder.buffer("extra", torch.ones(1))
    builder.reset()
    path = tmp_path / "other.safetensors"
    multientry.load(saved(builder, tmp_path / "other.pte")).snapshot().save(path)
    session = multientry.load(notebook_file)
    with pytest.raises(multientry.Error, match=r"other.safetensors holds other state") as refusal:
        session.restore(path, allow_other_weights=allow)
    assert sorted(line.strip() for line in str(refusal.value).splitlines()[1:-1]) == [
        "extra is only in the snapshot",
        "length is not in the snapshot",
        "rows is float32[9, 4] in the snapshot, and float32[8, 4] here",
    ]
    assert_state_is(session, Notebook())


def test_restore_says_what_it_takes(notebook_file):
    session = multientry.load(notebook_file)
    with pytest.raises(multientry.Error, match=r"restore got a dict\. Pass a snapshot"):
        session.restore(dict(session.state))


def test_every_dtype_and_shape_of_state_survives_a_file(tmp_path, state):
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
    values = {f"as {name}": (rand(3).abs() * 9).to(getattr(torch, name)) for name in names}
    values |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 2), "clé": rand(2, 3)}
    builder = multientry.Builder()
    for name, value in values.items():
        builder.buffer(name, torch.zeros_like(value))
    builder.reset()
    session = multientry.load(saved(builder, tmp_path / "all.pte", state=state))
    for name, value in values.items():
        session.state[name] = value
    session.snapshot().save(tmp_path / "all.safetensors")
    session.reset()
    assert not any(value.any() for value in session.state.values())
    session.restore(tmp_path / "all.safetensors")
    assert_close(dict(session.state), values, rtol=0, atol=0)
