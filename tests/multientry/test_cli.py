"""The commands, as a person or a script meets them."""

import contextlib
import os
import pty
import subprocess
import sys

import pytest
import torch
from commands import command, refusal
from editing import Draft
from safetensors.torch import save_file

import multientry

COUNTER = """
import sys

import torch

import multientry

assert len(sys.argv) == 1, "The module must not see the command's arguments."


def make(gain=1):
    model = torch.nn.Linear(32, 4)
    torch.nn.init.constant_(model.weight, gain / 32)
    torch.nn.init.zeros_(model.bias)
    builder = multientry.Builder(model)
    builder.buffer("total", torch.zeros(4))

    @builder.method(example=(torch.ones(1, 32),))
    def step(s, x):
        return s.total.add_(s(x)[0])

    builder.reset()
    return builder


builder, doubled, number = make(), make(2), 3

if __name__ == "__main__":
    raise SystemExit("This must not run.")
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The current folder, with counter.py in it."""
    (tmp_path / "counter.py").write_text(COUNTER)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return tmp_path


@pytest.fixture
def exported(project):
    assert command("export", "counter.py:builder", "-o", "counter.pte").code == 0
    return project / "counter.pte"


def test_export_writes_a_program_and_sums_it_up(project):
    done = command("export", "counter.py:builder", "-o", "compté 1.pte")
    assert (done.code, done.err) == (0, "")
    assert done.row("step")[:3] == ["step", "16 B", "0 B"]
    assert done.out.splitlines()[-1].startswith("Wrote compté 1.pte (")
    session = multientry.load(project / "compté 1.pte")
    session.step(torch.ones(1, 32))
    assert session.step(torch.ones(1, 32)).tolist() == [2.0] * 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "xnnpack, shared state"),
        (["--backend", "portable", "--state", "caller"], "portable, caller state"),
        (["--quantize", "int8"], "xnnpack, int8 weights, shared state"),
    ],
)
def test_exports_options_reach_the_file(options, words):
    assert command("export", "counter.py:builder", "-o", "counter.pte", *options).code == 0
    assert words in command("inspect", "counter.pte").out.splitlines()[0]


@pytest.mark.parametrize("target", ["counter.py:make", "my models/é.py:builder", "zoo.net:builder"])
def test_a_target_is_a_function_a_file_with_neighbours_or_a_module(project, target):
    for folder in ("my models", "zoo"):
        (project / folder).mkdir()
    (project / "my models" / "neighbour.py").write_text(COUNTER)
    (project / "my models" / "é.py").write_text("from neighbour import builder")
    (project / "zoo" / "net.py").write_text(COUNTER)
    assert command("export", target, "-o", "counter.pte").code == 0
    assert multientry.load("counter.pte").step(torch.ones(1, 32)).tolist() == [1.0] * 4


def test_verify_counts_the_calls_that_match(exported):
    done = command("verify", "counter.py:builder", exported)
    assert (done.code, done.err) == (0, "")
    assert "calls match eager: step" in done.out


def test_verify_exits_1_on_a_mismatch_and_shows_the_calls(exported):
    done = command("verify", "counter.py:doubled", "counter.pte")
    assert done.code == 1
    assert "  1. step(" in done.out
    assert done.err == "multientry: counter.pte differs from eager after 1 call.\n"


@pytest.mark.parametrize(("options", "name"), [([], "Counter"), (["--name", "Tally"], "Tally")])
def test_header_writes_the_class(exported, options, name):
    done = command("header", exported, "-o", "counter.h", *options)
    assert (done.code, done.out, done.err) == (0, "Wrote counter.h.\n", "")
    assert f"\nclass {name} : " in exported.with_suffix(".h").read_text()


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("counter.py", "as in counter.py:builder"),
        ("absent.py:builder", "absent.py is not a file"),
        ("absent:builder", "No module named 'absent'"),
        ("counter.py:bilder", "counter.py has no bilder. Its builders are: builder, doubled."),
        ("counter.py:number", "counter.py:number gives a value of type int"),
    ],
)
def test_a_target_that_is_no_builder_is_refused(target, words):
    assert words in refusal("export", target, "-o", "counter.pte")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("x = 1\ny = x / 0", "broken.py:2: ZeroDivisionError: division by zero"),
        ("def (", "SyntaxError"),
        ("import sys\nsys.exit(0)", "broken.py:2: SystemExit"),
        ("from counter import *\nbuilder.share('typo')", "broken.py:2: "),
        (
            "from counter import *\nbuilder.share('bias')\n"
            "@builder.method\ndef wipe(s):\n    s.weight.zero_()",
            "broken.py:5: s.weight.zero_()",
        ),
    ],
)
def test_a_fault_in_the_users_code_is_named_and_the_earlier_file_stays(project, code, words):
    (project / "broken.py").write_text(code)
    (project / "counter.pte").write_text("earlier")
    assert words in refusal("export", "broken.py:builder", "-o", "counter.pte")
    assert (project / "counter.pte").read_text() == "earlier"
    sys.modules.pop("counter", None)


def test_debug_lets_the_traceback_through(project):
    (project / "broken.py").write_text("1 / 0")
    done = command("--debug", "export", "broken.py:builder", "-o", "counter.pte")
    assert done.code == 2
    assert "Traceback" in done.err and "    1 / 0" in done.err


@pytest.mark.parametrize(
    ("output", "words"),
    [(".", "it is a folder"), ("a/b.pte", "there is no folder a"), ("counter.py", "input")],
)
def test_an_output_that_cannot_or_must_not_be_written_is_refused(project, output, words):
    assert words in refusal("export", "counter.py:builder", "-o", output)
    assert (project / "counter.py").read_text() == COUNTER


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["expert"], "No such command"),
        (["export", "counter.py:builder"], "--output"),
        (["export", "counter.py:builder", "-o", "a.pte", "--backend", "gpu"], "'xnnpack'"),
        (["inspect"], "PROGRAM"),
    ],
)
def test_a_wrong_command_line_is_one_line_too(arguments, words):
    assert words in refusal(*arguments)


def bad_programs(good):
    """For each name, the bytes of a file and what the error must say."""
    newer, crowded = Draft(good, "step"), Draft(good, "step")
    newer.edit_manifest(lambda manifest: manifest.update(version=99))
    crowded.edit_manifest(lambda manifest: manifest.update(buffers=manifest["buffers"] * 10_001))
    return {
        "empty": (b"", "is empty"),
        "cut head": (good[:100], "is cut off"),
        "cut tail": (good[:-1], "is cut off"),
        "text": (COUNTER.encode(), "is not an ExecuTorch program"),
        "zeroed": (good[:40] + bytes(len(good) - 40), "damaged"),
        "newer runtime": (good.replace(b"ET12", b"ET13"), "format ET13"),
        "newer": (newer.bytes(), "has format version 99"),
        "crowded": (crowded.bytes(), "the limit is 10,000"),
    }


@pytest.mark.parametrize(
    "arguments",
    [["inspect"], ["inspect", "--json"], ["verify", "counter.py:builder"], ["header", "-o", "a.h"]],
    ids=" ".join,
)
def test_a_bad_program_is_named_with_the_cause(exported, project, arguments):
    causes = {"absent": "No such file", "folder": "not a regular file"}
    for name, (data, cause) in bad_programs(exported.read_bytes()).items():
        (project / name).write_bytes(data)
        causes[name] = cause
    (project / "folder").mkdir()
    torch.save({"total": torch.zeros(4)}, "pickled")
    save_file({"total": torch.zeros(4)}, "snapshot")
    causes |= dict.fromkeys(["pickled", "snapshot"], "is not an ExecuTorch program")
    for name, cause in causes.items():
        message = refusal(*arguments, name)
        assert name in message and cause in message, message
    assert not (project / "a.h").exists()


def test_help_lists_the_commands_without_importing_torch():
    code = "import sys; from multientry.cli import main; main([]); sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert all(name in done.stdout for name in ("export", "verify", "inspect", "header"))


def test_a_process_that_refuses_a_file_prints_nothing_of_the_runtimes(exported):
    exported.write_bytes(bad_programs(exported.read_bytes())["zeroed"][0])
    arguments = [sys.executable, "-m", "multientry", "inspect", "counter.pte"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_a_terminal_sees_progress_by_stage_and_method():
    screen, terminal = pty.openpty()
    arguments = [sys.executable, "-m", "multientry", "export", "counter.py:builder", "-o", "a.pte"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=terminal, env=environment)
    os.close(terminal)
    shown = b""
    # Linux raises an error where a pipe would end.
    with open(screen, "rb", buffering=0) as stream, contextlib.suppress(OSError):
        while chunk := stream.read(4096):
            shown += chunk
    summary, _ = process.communicate()
    assert process.returncode == 0
    assert b"capture: step" in shown and b"audit" in shown
    assert b"Wrote a.pte" in summary and b"\x1b" not in summary
