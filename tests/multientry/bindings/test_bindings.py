"""`multientry bindings`. C runs against eager. Kotlin and Swift are parsed."""

import subprocess
import sys
from pathlib import Path

import pytest
import tree_sitter
import tree_sitter_kotlin
import tree_sitter_swift
from binding_programs import assert_follows_the_script
from commands import command, refusal
from cpp_apps import EXECUTORCH, run
from cpp_programs import awkward_builder

ROOT = Path(__file__).parents[3]
WARNINGS = ["-Wall", "-Wextra", "-Werror"]


def generated(program, language, folder):
    done = command("bindings", program, "--language", language, "-o", folder)
    assert done.code == 0, done.err
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    path = tmp_path_factory.mktemp("awkward") / "awkward.pte"
    awkward_builder().export(verify=False).save(path)
    return path


def test_a_c_app_matches_eager_and_a_warm_call_allocates_nothing(kinds, tmp_path):
    source, _ = generated(kinds / "shared/kinds.pte", "c", tmp_path)
    flags = run("pkg-config", "--cflags", "--libs", EXECUTORCH / "lib/pkgconfig/executorch.pc")
    client, app = tmp_path / "client.o", tmp_path / "app"
    script = Path(__file__).with_name("client.c")
    run("cc", "-std=c99", "-pedantic", *WARNINGS, "-I", tmp_path, "-c", script, "-o", client)
    run(
        *["c++", "-std=c++17", *WARNINGS, client, source, "-o", app, *flags.stdout.split()],
        *["-Wl,--no-as-needed", "-lexecutorch_backend_xnnpack", "-lexecutorch_kernels_optimized"],
    )
    # The first number says that the count saw the allocations of loading.
    assert assert_follows_the_script([app], kinds / "shared") == {"allocations": [[1, 0]]}


def test_awkward_names_and_text_stay_so_in_c(awkward, tmp_path):
    _, header = generated(awkward, "c", tmp_path)
    run("cc", "-std=c99", "-pedantic", "-Wall", "-Werror", "-fsyntax-only", header)


@pytest.mark.parametrize(
    ("language", "grammar"), [("kotlin", tree_sitter_kotlin), ("swift", tree_sitter_swift)]
)
def test_the_code_for_phones_parses(language, grammar, kinds, awkward, tmp_path):
    parser = tree_sitter.Parser(tree_sitter.Language(grammar.language()))
    generated(awkward, language, tmp_path)
    files = generated(kinds / "shared/kinds.pte", language, tmp_path)
    assert [path.stem for path in files] == ["Awkward", "Kinds", "Multientry"]
    for path in files:
        assert not parser.parse(path.read_bytes()).root_node.has_error, path.name
        assert parser.parse(path.read_bytes() + b"{").root_node.has_error


def test_an_older_file_gets_c_and_no_kotlin(tmp_path):
    old = ROOT / "tests/formats/version_2/shared.pte"
    assert "Export it again" in refusal("bindings", old, "--language", "kotlin", "-o", tmp_path)
    assert [path.name for path in generated(old, "c", tmp_path)] == ["shared.cpp", "shared.h"]
    blocked = tmp_path / "shared.h" / "folder"
    assert "Cannot make" in refusal("bindings", old, "--language", "cpp", "-o", blocked)


def test_inspect_writes_the_kernels_for_a_selective_build(kinds, tmp_path):
    done = command("inspect", kinds / "shared/kinds.pte", "--operators", tmp_path / "list.txt")
    kernels = (tmp_path / "list.txt").read_text().split(",")
    assert "aten::topk.values" in kernels and not any("prim" in name for name in kernels)
    assert "delegates: XnnpackBackend" in done.out


def test_the_example_calls_the_c_binding_from_python(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples/c/build.py", tmp_path], check=True)
    done = run(sys.executable, "-S", ROOT / "examples/c/call.py", tmp_path)
    assert done.stdout.splitlines() == ["[1.0, 2.0, 3.0, 4.0]", "[2.0, 4.0, 6.0, 8.0]"]
