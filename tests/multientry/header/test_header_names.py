"""Any name gives a header that compiles, and a user's text stays text."""

import keyword
import random
import re
import unicodedata

import attrs
import pytest
from cpp_apps import EXECUTORCH, STRICT, run

from multientry import Error
from multientry.bindings.cpp.source import header_source
from multientry.bindings.names import MEMBERS, TYPES, class_name, identifiers
from multientry.header import write_header
from multientry.sessions.loading import read_manifest
from multientry.state.manifest import Method
from multientry.state.signature import GroupSpec, NumberSpec, Parameter, Signature

INCLUDE = EXECUTORCH / "include"
COMPILER = [
    *["c++", "-std=gnu++20", *STRICT.split(), "-Wtrigraphs", "-DC10_USING_CUSTOM_GENERATED_MACROS"],
    *["-isystem", INCLUDE, "-isystem", INCLUDE / "executorch/runtime/core/portable_type/c10"],
]


def test_a_header_holds_no_character_that_hides_or_reorders_text(files):
    text = (files / "awkward.h").read_text(encoding="utf-8").replace("\n", "")
    assert {unicodedata.category(c) for c in text}.isdisjoint({"Cc", "Cf", "Zl", "Zp"})
    assert b"\r" not in (files / "awkward.h").read_bytes()


def test_every_macro_and_word_of_the_header_can_be_a_name(files, tmp_path):
    counter = files / "counter.h"
    macros = re.findall(r"#define (\w+)", run(*COMPILER, "-x", "c++", "-dM", "-E", counter).stdout)
    words = re.findall(r"[A-Za-z_]\w*", counter.read_text())
    rng = random.Random(0)
    pieces = [*"aA_1 .é́ß步\"'\\/*#\0\ud800\u202e", "??/", "Result", "int", "multientry_"]
    noise = ["".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(300)]
    # A leading underscore is dropped, so a few of those macros stand for the thousands.
    reserved = rng.sample(sorted(macro for macro in macros if macro.startswith("_")), 50)
    macros = [*reserved, *sorted(macro for macro in macros if not macro.startswith("_"))]
    names = list(dict.fromkeys([*macros, *words, *noise]))
    number = NumberSpec("int")

    def method(name, parameters=(), keys=(), doc=""):
        result = GroupSpec("dict", (number,) * len(keys), tuple(keys))
        return Method(name, "method", Signature(tuple(parameters), result), doc=doc)

    manifest = read_manifest(files / "counter.pte")
    known = {method.name for method in manifest.methods}
    methods = [method(name, doc=name) for name in names if name not in known]
    methods = [each for each in methods if not each.name.startswith("multientry_")]
    for start in range(0, len(names), 100):
        keys = names[start : start + 100]
        arguments = [Parameter(key, number) for key in keys if is_parameter(key)]
        methods.append(method(f"wide {start}", arguments, keys))
    manifest = attrs.evolve(manifest, methods=(*manifest.methods, *methods))
    (tmp_path / "all.cpp").write_text(header_source(manifest, "Session"), encoding="utf-8")
    run(*COMPILER, "-fsyntax-only", tmp_path / "all.cpp")


def is_parameter(name):
    return name.isidentifier() and not keyword.iskeyword(name)


def test_every_inherited_name_is_kept_from_the_files_methods(files):
    session = (files / "counter.h").read_text().split("class Session {")[1].split("protected:")[0]
    assert set(re.findall(r"using (\w+) =", session)) == TYPES
    # A method with this newer name keeps it, as in the headers that apps were built with.
    members = MEMBERS | {"set_num_threads"}
    assert set(re.findall(r"^  \w[^(\n]* (\w+)\(", session, re.MULTILINE)) == members


def test_a_name_that_is_valid_is_kept_whatever_comes_before_it():
    assert identifiers(["a b", "a-b", "a_b", "a_b_", "relu_", "MAX_LENGTH", "_x"]) == [
        *["a_b_2", "a_b_3", "a_b", "a_b_", "relu_", "MAX_LENGTH", "x"]
    ]


@pytest.mark.parametrize(
    ("stem", "name"),
    [
        ("counter", "Counter"),
        ("my-model.v2", "MyModelV2"),
        ("LSTM", "LSTM"),
        ("débruiteur", "Debruiteur"),
        ("3d", "Program3d"),
        ("--", "Program"),
        ("error", "Error_"),
        ("FILE", "FILE_"),
    ],
)
def test_the_class_is_named_for_the_file(stem, name):
    assert class_name(stem, None) == name


def test_the_class_takes_the_name_that_is_asked_for(files, tmp_path):
    write_header(str(files / "counter.pte"), str(tmp_path / "tally.h"), name="Tally")
    assert "\nclass Tally : " in (tmp_path / "tally.h").read_text()


@pytest.mark.parametrize("name", ["", "class", "size_t", "2x", "A b", "A;int x", "EOF", "É"])
def test_a_name_that_cannot_be_a_class_is_refused_and_nothing_is_lost(files, tmp_path, name):
    header = tmp_path / "counter.h"
    header.write_text("earlier")
    with pytest.raises(Error, match=r"cannot name the class.*such as '[A-Z]"):
        write_header(files / "counter.pte", header, name)
    assert header.read_text() == "earlier"


def test_each_member_shows_its_names_and_shapes(files):
    header = (files / "notebook.h").read_text()
    assert (
        "  // append(x: float32[n=2..4, 4]) -> float32[4]\n  Result<Tensor> append(TensorRef x) {"
    ) in header
    assert "blend(TensorRef x, double gain = 0.5, std::int64_t offset = -2, bool flip = f" in header
    assert "//   'column': float32[3]\n" in header
