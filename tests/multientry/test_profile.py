"""`multientry profile`, from the command line and from a session."""

import json
from pathlib import Path

import pytest
import torch
from commands import command, refusal
from torch import nn

import multientry
from multientry.notes import Note
from multientry.profiling.report import OUTSIDE
from multientry.state.lines import MethodLines, pack_lines

FORMATS = Path(__file__).parent.parent / "formats"


def declared():
    builder = multientry.Builder(nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 8)))
    builder.buffer("calls", torch.tensor(0))
    builder.buffer("log", torch.zeros(2, 8))

    @builder.method(example=(torch.ones(96, 512),))
    def step(s, x):
        hidden = s[0](x).relu()
        ranked = hidden.sort(-1).values
        s.log[s.calls] = s[1](ranked)[0]
        s.calls += 1
        x.zero_()

    @builder.method(example=(torch.ones(96, 512),))
    def project(s, x):
        wide = s[0](x)
        gated = wide.tanh()
        return s[1](gated)

    @builder.method(example=(7,))
    def picky(s, n):
        torch._check(n == 7)
        return s.log * n

    return builder


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "model.pte"
    with pytest.warns(Note):
        declared().export(verify=False).save(path)
    return path


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr("multientry.profiling._MOST_ROUNDS", 3)


def row_with(rows, text):
    return next(row for row in rows if text in row.name)


def test_the_slow_line_comes_first_with_advice(path):
    found = multientry.profile(multientry.load(path), "step", torch.randn(96, 512))
    first = found.lines[0]
    assert first.name.startswith("test_profile.py:") and "hidden.sort(-1)" in first.name
    assert "topk" in first.advice and first.delegated < 0.5
    assert (found.operators[0].name, found.operators[0].delegated) == ("topk", 0)
    assert row_with(found.lines, "s[0](x).relu()").delegated == 1


def test_each_line_inside_one_delegate_has_its_own_operators(path, tmp_path):
    found = multientry.profile(multientry.load(path), "project", torch.randn(96, 512))
    found.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    ran = [
        (e["name"], e["args"]["line"].split(": ")[1]) for e in events if e["args"].get("delegated")
    ]
    assert ran == [
        ("Fully Connected", "wide = s[0](x)"),
        ("TanH", "gated = wide.tanh()"),
        ("Fully Connected", "return s[1](gated)"),
    ]
    assert not any(row.advice for row in found.lines if "tanh" in row.name)
    total = sum(row.seconds for row in found.lines if row.name != OUTSIDE)
    assert events[1]["dur"] == pytest.approx(total * 1e6, abs=0.1)


def test_a_profile_starts_from_the_state_and_changes_nothing(path):
    session, x = multientry.load(path), torch.ones(96, 512)
    session.step(x.clone())
    multientry.profile(session, "step", x=x)
    assert session.state["calls"] == 1 and x.all()
    session.step(x.clone())
    with pytest.raises(multientry.Error, match="out of range"):
        multientry.profile(session, "step", x)


def test_the_command_profiles_each_method_and_writes_a_trace(path, tmp_path):
    done = command("profile", path, "--trace", tmp_path / "trace.json")
    assert done.code == 0
    assert "Slow for its size: topk at test_profile.py" in done.out
    assert "project: " in done.out and "picky takes none of the arguments" in done.out
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [e["args"]["name"] for e in events if e["ph"] == "M"] == ["step", "project"]


def test_the_command_refuses_what_it_cannot_run(path, tmp_path):
    assert "nearest names" in refusal("profile", path, "stepp")
    assert "multientry.profile(session" in refusal("profile", path, "picky")
    assert "Cannot read" in refusal("profile", tmp_path / "none.pte")
    assert "this command's input" in refusal("profile", path, "--trace", path)


@pytest.mark.parametrize("file", ["version_1/shared.pte", "version_2/caller.pte"])
def test_an_older_file_is_profiled_by_operator(file):
    done = command("profile", FORMATS / file)
    assert done.code == 0 and "no table of lines" in done.out and "index_put_" in done.out


def test_export_notes_a_slow_kernel_and_no_other_method():
    with pytest.warns(Note, match=r"step spends an estimated .* topk at test_profile") as notes:
        costs = declared().export(verify=False).costs
    assert len([each for each in notes if each.category is Note]) == 1
    assert costs["project"].slow is None


def test_the_table_of_lines_grows_little_with_layers():
    layer = tuple(f"model.py:{number}: x = self.layer{number}(x)" for number in range(40))
    sizes = [len(pack_lines({"step": MethodLines(layer * n, {}, ())})) for n in (1, 100)]
    assert sizes[1] < sizes[0] + 200
