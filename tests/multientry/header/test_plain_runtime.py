"""What the manual promises to a client of ExecuTorch's own Module, which has no header."""

import pytest
import torch
from cpp_apps import assert_shown, shown
from cpp_programs import Counter, Notebook, ramp

from multientry.sessions.loading import read_manifest

CLIENTS = ["plain"]
INVALID_STATE, INVALID_ARGUMENT = 0x2, 0x12


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def test_a_module_that_shares_arenas_shares_state(apps, files):
    model = Counter()
    totals = [model.peek().clone()]
    model.init()
    totals += [model.step(ramp(4, start=start)).clone() for start in (1, 5)]
    expected = {"ready": [False, True], "total": [*totals, model.peek()]}
    expected["status"] = [INVALID_STATE, 0, 0]
    assert_shown(shown(apps / "plain", "shared", files / "counter.pte"), expected)


def test_a_module_on_default_flags_is_never_ready_and_fails_every_call(apps, files):
    values = shown(apps / "plain", "unshared", files / "counter.pte")
    assert values == {"ready": [False, False], "status": [INVALID_STATE, 0, *[INVALID_STATE] * 5]}


def test_the_calling_convention(apps, files):
    values = shown(apps / "plain", "convention", files / "notebook.pte")
    (number,) = values.pop("failed check")
    append = next(m for m in read_manifest(files / "notebook.pte").methods if m.name == "append")
    assert number > 0
    assert "index_copy_" in append.checks[number - 1].line

    model, x = Notebook(), ramp(3)
    summary = model.summary(ramp(5))
    expected = {
        "status": [0, 0],
        "nested": [model.nested((x, ramp(3, start=5)), {"gain": 0.25})],
        "summary": [5, summary["length"], summary["unit"], summary["ends"][1]],
        "shift": [len(model.shift(x)), x],
        "append": [0, 0, INVALID_ARGUMENT],
    }
    assert_shown(values, expected)


def test_two_conversations_over_default_flags_as_the_phone_bindings_call(apps, files):
    path = files / "notebook_caller.pte"
    append = next(method for method in read_manifest(path).methods if method.name == "append")
    models = Notebook(), Notebook()
    turns = enumerate([0, 1, 1, 0, 1, 0])
    expected = {
        "ready": [False, True] * 2,
        "status": [0, 0],
        "append": [models[who].append(ramp(2, 4, start=start)) for start, who in turns],
    }
    assert_shown(shown(apps / "plain", "phone", path, "".join(map(str, append.blocks))), expected)
