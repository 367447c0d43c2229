"""The generated class checks files, trades snapshots with Python, and sets the threads."""

import ast
import random
import re

import pytest
import torch
from cpp_apps import assert_shown, shown
from cpp_programs import AWKWARD_TEXT, Cache, Heavy, Learning, Remembering, ramp
from safetensors.torch import load_file
from session_programs import assert_state_is

import multientry

CLIENTS = ["files"]
OK, INVALID_STATE, INVALID_ARGUMENT, ACCESS_FAILED = 0, 0x02, 0x12, 0x22
STATE_BYTES = sum(buffer.nbytes for buffer in Cache().buffers())


@pytest.fixture
def start(files, tmp_path):
    session = multientry.load(files / "cache.pte")
    for _ in range(30):
        session.step()
    session.snapshot().save(tmp_path / "start")
    return tmp_path / "start"


def damaged_copies(path, places, folder):
    good = path.read_bytes()
    for place in places:
        data = bytearray(good)
        data[place] ^= random.Random(place).randrange(1, 256)
        (folder / f"byte {place}").write_bytes(data)
        yield folder / f"byte {place}"


def test_a_program_with_any_byte_changed_is_refused(apps, files, tmp_path):
    intact = files / "heavy.pte"
    places = [0, 5, 9, 17, 33, 900, 3000, 2**18, 2**21, -17, -16, -5, -4, -1]
    values = shown(apps / "files", "load", "", *damaged_copies(intact, places, tmp_path), intact)
    for errors in (values["path"], values["loader"]):
        assert [error == OK for error in errors] == [False] * len(places) + [True]


def test_a_snapshot_with_any_byte_changed_is_refused(apps, files, tmp_path):
    multientry.load(files / "cache.pte").snapshot().save(good := tmp_path / "good")
    paths = [*damaged_copies(good, range(good.stat().st_size), tmp_path), good]
    errors = shown(apps / "files", "restore", files / "cache.pte", *paths)["restore"]
    assert [error == OK for error in errors] == [False] * (len(paths) - 1) + [True]


def test_python_and_cpp_read_each_others_snapshots(apps, files, start, tmp_path):
    (tmp_path / "fin é").write_text("an earlier file")
    targets = tmp_path / "fin é", tmp_path / "missing" / "end", tmp_path
    values = shown(apps / "files", "relay", files / "cache.pte", start, *targets)
    assert values == {"restore": [OK], "save": [OK, ACCESS_FAILED, ACCESS_FAILED]}
    assert sorted(tmp_path.iterdir()) == [targets[0], start]
    assert targets[0].stat().st_size < 0.03 * STATE_BYTES
    session = multientry.load(files / "cache.pte")
    session.restore(targets[0])
    assert_state_is(session, Cache().after(32))
    session.snapshot().save(start)
    torch.testing.assert_close(load_file(targets[0]), load_file(start))


def test_an_awkward_name_survives_a_snapshot(apps, files, tmp_path):
    session = multientry.load(files / "awkward.pte")
    session.state[AWKWARD_TEXT] = torch.ones(1)
    session.snapshot().save(tmp_path / "saved")
    shown(apps / "files", "restore awkward", files / "awkward.pte", tmp_path / "saved")
    session.reset_state()
    session.restore(tmp_path / "saved.again")
    assert session.state[AWKWARD_TEXT] == 1


def test_python_state_travels_and_the_header_says_where_it_is(apps, files, tmp_path):
    session, model = multientry.load(files / "remembering.pte"), Remembering()
    for side in (session, model, session, model):
        side.step(ramp(3, start=4))
    session.snapshot().save(path := tmp_path / "saved")
    comments = (files / "remembering.h").read_text().replace("\n//   ", " ")
    count = re.search(r"'count': int in '(.*?)'", comments)[1]
    hidden = re.search(r"'hidden': float32\[3\] in '(.*?)'", comments)[1]
    rows = re.search(r"float32\[0..200, 3\] in .*?, with the sizes \[(.*?), 3\]", comments)[1]
    names = count, hidden, ast.literal_eval(rows)
    values = shown(apps / "files", "remember", files / "remembering.pte", path, *names)
    expected = {"restore": [OK], "step": [model.step(ramp(3))], "get": [3, model.hidden, 3]}
    assert_shown(values, expected)
    session.restore(path)
    torch.testing.assert_close(session.step(ramp(3)), model.step(ramp(3)))


def test_training_goes_on_from_python_to_cpp_and_back(apps, files, tmp_path):
    session, model = multientry.load(files / "learning.pte"), Learning()
    for side in (session, model, session, model):
        side.learn(ramp(3, start=-1))
    session.snapshot().save(path := tmp_path / "learnt")
    values = shown(apps / "files", "learn", files / "learning.pte", path)
    assert_shown(values, {"restore": [OK], "loss": [model.learn(ramp(3)) for _ in range(2)]})
    session.restore(path)
    torch.testing.assert_close(session.state["weight"], model.weight.detach())


def test_a_snapshot_in_an_unknown_form_is_refused_by_both(apps, files, tmp_path):
    session = multientry.load(files / "remembering.pte")
    snapshot = session.snapshot()
    snapshot.buffers["multientry_form"].add_(1)
    snapshot.save(path := tmp_path / "saved")
    with pytest.raises(multientry.Error, match="in a form that no method here gives them"):
        session.restore(path)
    values = shown(apps / "files", "remember", files / "remembering.pte", path)
    assert_shown(values, {"restore": [INVALID_ARGUMENT], "step": [Remembering().step(ramp(3))]})


def test_snapshots_and_forks_take_memory_only_for_what_is_filled(apps, files):
    start, snapshots, forks = shown(apps / "files", "memory", files / "cache.pte")["resident"]
    # The sanitizer's own records are most of this.
    assert snapshots - start < 40 * 0.25 * STATE_BYTES
    assert forks - snapshots < 40 * 0.25 * STATE_BYTES


def test_the_threads_change_only_while_no_session_is_loaded(apps, files):
    expected = {
        "set": [OK, OK, INVALID_STATE] * 2 + [INVALID_ARGUMENT],
        "count": [3, 1],
        "third": [Heavy().third().detach()] * 2,
    }
    assert_shown(shown(apps / "files", "threads", files / "heavy.pte"), expected)
