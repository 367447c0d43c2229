"""The generated class against eager, in an app built with the address sanitizer."""

import copy
import random

import pytest
import torch
from cpp_apps import assert_shown, run, shown, state_of
from cpp_programs import AWKWARD_METHODS, AWKWARD_TEXT, CONSTANTS, Counter, Heavy, Notebook, ramp
from safetensors.torch import save_file

import multientry
from multientry.state.snapshot import Snapshot

CLIENTS = ["app", "app_without_xnnpack"]
OK, INVALID_ARGUMENT, NOT_FOUND, ACCESS_FAILED, INVALID_PROGRAM = 0, 0x12, 0x20, 0x22, 0x23
INVALID_EXTERNAL_DATA = 0x24


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=["notebook.pte", "notebook_caller.pte"])
def notebook(request, apps, files):
    """Runs a scenario of apps/main.cpp, whose code is the same for both layouts."""
    return lambda scenario, *more: shown(apps / "app", scenario, files / request.param, *more)


def test_the_manuals_counter_works_as_written(apps, files):
    model = Counter()
    model.tick()
    expected = {
        "load": [OK],
        "first": [model.peek()[0]],
        "from a loader": [Counter().peek()],
        "no loader": [INVALID_ARGUMENT],
    }
    assert_shown(shown(apps / "app", "count", files / "counter.pte"), expected)


def test_a_file_with_other_values_and_backend_loads(apps, tmp_path):
    Counter(initial=-3.0).builder().export("xnnpack").save(tmp_path / "other.pte")
    assert shown(apps / "app", "count", tmp_path / "other.pte")["first"] == [-2]


@pytest.mark.parametrize(("size", "state"), [(5, "shared"), (4, "caller")])
def test_a_file_with_other_signatures_is_refused_at_load(apps, tmp_path, size, state):
    Counter(size).builder().export("portable", state).save(tmp_path / "other.pte")
    done = run(apps / "app", "count", tmp_path / "other.pte")
    assert done.stdout == f'["load",{INVALID_PROGRAM}]\n'
    assert "Run `multientry header` on it" in done.stderr


def test_a_missing_or_cut_off_file_is_an_error(apps, files, tmp_path):
    assert shown(apps / "app", "count", tmp_path / "absent.pte") == {"load": [ACCESS_FAILED]}
    (tmp_path / "cut.pte").write_bytes((files / "counter.pte").read_bytes()[:500])
    assert shown(apps / "app", "count", tmp_path / "cut.pte")["load"] != [OK]


def test_awkward_names_reach_their_own_methods(apps, files):
    assert shown(apps / "app", "names", files / "awkward.pte") == {
        "calls": list(range(len(AWKWARD_METHODS))),
        "fields": [[4], [6], [7]],
        "text": [AWKWARD_TEXT],
        "buffers": [AWKWARD_TEXT],
        "other file": [0x23],
    }


@pytest.mark.parametrize("seed", range(3))
def test_two_interleaved_conversations_match_eager(notebook, seed):
    script = "".join(random.Random(seed).choices("aabprsuAABPRSU", k=60))
    first, second = Notebook(), Notebook()
    saved = copy.deepcopy(first.state_dict())
    expected = {}
    for turn, letter in enumerate(script):
        model, start = second if letter.isupper() else first, turn % 7
        match letter.lower():
            case "a" if model.position + 2 + turn % 3 > 8:
                label, value = "append", {"error": INVALID_ARGUMENT}
            case "a":
                label, value = "append", model.append(ramp(2 + turn % 3, 4, start=start))
            case "b":
                gain = torch.tensor(start / 3).item()
                label, value = "blend", model.blend(ramp(3, start=start), gain, turn, turn % 2 == 1)
            case "p":
                label, value = "peek", model.peek().clone()
            case "s":
                saved = copy.deepcopy(model.state_dict())
                continue
            case other:
                model.load_state_dict(saved if other == "u" else Notebook().state_dict())
                label, value = "restore" if other == "u" else "reset", OK
        expected.setdefault(label, []).append(value)
    expected |= state_of("first", first) | state_of("second", second)
    assert_shown(notebook("replay", script), expected)


def test_nested_arguments_defaults_structs_and_constants(notebook):
    model = Notebook()
    expected = {"defaults": [model.blend(ramp(3))]}
    model.append(ramp(3, 4))
    summary = model.summary(ramp(5))
    expected |= {
        "summary": [summary["total"], summary["length"], summary["unit"], *summary["ends"]],
        "nested": [model.nested((ramp(3), ramp(3, start=5)), {"gain": 0.25})],
        "tied": [model.tied(ramp(3), ramp(6))],
        "fixed": [model.branch(ramp(3), True)],
        "constants": [*list(CONSTANTS.values())[:-1], CONSTANTS["stops"][2]],
    }
    assert_shown(notebook("signatures"), expected)


def test_a_result_can_be_an_argument_and_outlives_other_calls(notebook):
    model = Notebook()
    left, right = model.cross(*reversed(model.cross(ramp(3), ramp(3, start=5))))
    expected = {
        "crossed": [left, right],
        "chained": [model.blend(model.blend(left))],
        "before": [model.peek()],
        "window": [CONSTANTS["window"]],
        "edge": [model.edge()],
        "twice": list(model.shift(model.shift(ramp(3))[0])),
    }
    assert_shown(notebook("results"), expected)


def test_strided_arguments_are_read_and_written_as_in_eager(notebook):
    model, memory = Notebook(), ramp(16)
    expected = {
        "transposed": [model.append(memory.as_strided((3, 4), (1, 3)))],
        "dim order alone": [model.append(memory.as_strided((2, 4), (1, 2)))],
        "no strides": [model.blend(memory[:3])],
        "stepped": [model.blend(memory[:11:5])],
        "expanded": [model.blend(memory[2].expand(3))],
    }
    model.shift(memory[:3])
    model.shift(memory[4::4])
    expected |= {"memory": [memory], "grid": [memory.as_strided((3, 4), (1, 3))]}
    assert_shown(notebook("strides"), expected)


REFUSALS = {
    "dtype": "append got float64[2, 4] for x. Pass float32[n=2..4, 4].",
    "rank": "append got float32[8] for x.",
    "fixed size": "append got float32[2, 3] for x.",
    "too short": "append got float32[1, 4] for x.",
    "too long": "append got float32[5, 4] for x.",
    "untied": "tied got float32[4] for double. Pass float32[2*n=4..8].",
    "odd": "tied got float32[7] for double.",
    "null": "append got no tensor for x.",
    "no memory": "blend got no tensor for x.",
    "overlap": "add_to writes to target, which shares memory with source. Pass a copy.",
    "expanded": "shift writes to x, which shares memory with itself.",
    "full": "self.rows.index_copy_(",
    "get unknown": "There is no buffer named page.",
    "set unknown": "There is no buffer named page.",
    "set shape": "The buffer column got float32[4]. Pass float32[3].",
    "set dtype": "The buffer position got float32[]. Pass int64[].",
    "restore aliases": "shares memory with itself or another buffer",
    "restore shape": "The buffer rows got float32[4].",
    "restore part": "The snapshot lacks rows.",
}


def test_a_refused_call_says_why_and_changes_nothing(notebook):
    values = notebook("refusals")
    for label, text in REFUSALS.items():
        error, message = values.pop(label)
        assert error == (NOT_FOUND if "unknown" in label else INVALID_ARGUMENT), label
        assert text in message, label
    model = Notebook()
    model.append(ramp(4, 4))
    model.append(ramp(3, 4))
    assert_shown(values, {"x": [ramp(4)], **state_of("after", model)})


def test_state_goes_out_and_in_by_name_through_aliases(notebook):
    model = Notebook()
    expected = {"column": [model.column.clone()]}
    model.column.copy_(ramp(3, start=70))
    expected["blend"] = [model.blend(ramp(3))]
    expected |= state_of("after", model) | state_of("reset", Notebook())
    assert_shown(notebook("aliases"), expected)


def test_forks_run_on_two_threads(notebook):
    first, second = Notebook(), Notebook()
    for _ in range(300):
        first.blend(ramp(3, start=2))
        second.blend(ramp(3, start=1))
    assert_shown(notebook("threads"), state_of("first", first) | state_of("second", second))


def resumed(model, error):
    return {"restore": [error], "append": [model.append(ramp(2, 4))], **state_of("after", model)}


@pytest.fixture(scope="module")
def prompt(files):
    """A snapshot file from Python, and the calls that led to it."""

    def begin(target):
        target.append(ramp(3, 4, start=2))
        target.blend(ramp(3))
        return target

    path = files / "prompt.safetensors"
    begin(multientry.load(files / "notebook.pte")).snapshot().save(path)
    return path, begin


def test_a_snapshot_from_python_reaches_the_app(notebook, prompt):
    path, begin = prompt
    values = notebook("resume", path)
    assert values.pop("why") == [""]
    assert_shown(values, resumed(begin(Notebook()), OK))


def test_a_snapshot_from_other_weights_is_refused_unless_allowed(notebook, prompt, tmp_path):
    begun = prompt[1](Notebook(seed=1))
    buffers = {name: buffer.contiguous().clone() for name, buffer in begun.named_buffers()}
    Snapshot(buffers, weights="other").save(tmp_path / "other")
    values = notebook("resume", tmp_path / "other")
    assert "was made with other weights" in values.pop("why")[0]
    assert_shown(values, resumed(Notebook(), INVALID_EXTERNAL_DATA))

    begun.project = Notebook().project
    values = notebook("resume anyway", tmp_path / "other")
    assert_shown(values, {"why": [""], **resumed(begun, OK)})


def test_a_damaged_snapshot_is_refused_and_changes_nothing(apps, files, prompt, tmp_path):
    good = prompt[0].read_bytes()
    deep = b"[" * 100_000
    save_file({"rows": torch.zeros(8, 4)}, tmp_path / "foreign")
    damaged = {
        "empty": b"",
        "cut index": good[:40],
        "cut data": good[:-1],
        "huge index": b"\xff" * 7 + b"\x7f" + good[8:],
        "deep": len(deep).to_bytes(8, "little") + deep,
        "dtype": good.replace(b"F32", b"F33"),
        "shape": good.replace(b"[8,4]", b"[9,4]"),
        "foreign": (tmp_path / "foreign").read_bytes(),
    }
    for name, data in damaged.items():
        (tmp_path / name).write_bytes(data)
        values = shown(apps / "app", "resume", files / "notebook.pte", tmp_path / name)
        assert "is not a snapshot, or is damaged" in values.pop("why")[0], name
        assert_shown(values, resumed(Notebook(), INVALID_EXTERNAL_DATA))
    values = shown(apps / "app", "resume", files / "notebook.pte", tmp_path / "absent")
    assert values["restore"] == [ACCESS_FAILED]


@pytest.mark.parametrize("name", ["heavy.pte", "heavy_caller.pte"])
def test_all_methods_of_nine_sessions_share_one_packed_weight(apps, files, name):
    values = shown(apps / "app", "weigh", files / name)
    model, seconds = Heavy(), []
    assert values.pop("bytes")[0] < 1.2 * model.layer.weight.nbytes
    for fork in range(8):
        model.first(ramp(1, 1024, start=fork))
        seconds.append(model.second())
    assert_shown(values, {"load": [OK], "second": seconds})


def test_an_app_without_xnnpack_runs_portable_files_and_is_told_of_others(apps, files):
    app = apps / "app_without_xnnpack"
    assert shown(app, "count", files / "counter.pte")["first"] == [11]
    done = run(app, "weigh", files / "heavy.pte")
    assert done.stdout == f'["load",{NOT_FOUND}]\n'
    assert "Cannot load first. Link the kernels and backends" in done.stderr
