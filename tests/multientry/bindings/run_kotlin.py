"""The generated Kotlin on a Linux JVM: `make test-kotlin ANDROID_BINDING=folder`.

The name of this file keeps it out of the main suite, as no package has the Android binding built
for Linux. The folder holds its jars, those that it needs, and its native libraries.
"""

import os
from pathlib import Path

import pytest
from binding_programs import assert_follows_the_script
from commands import command
from cpp_apps import run
from cpp_programs import awkward_builder


@pytest.mark.parametrize("state", ["shared", "caller"])
def test_a_kotlin_app_matches_eager(state, kinds, tmp_path):
    binding = Path(os.environ["ANDROID_BINDING"]).resolve()
    jars = os.pathsep.join(map(str, binding.glob("*.jar")))
    awkward_builder().export(verify=False).save(tmp_path / "awkward.pte")
    for program in (kinds / state / "kinds.pte", tmp_path / "awkward.pte"):
        assert command("bindings", program, "--language", "kotlin", "-o", tmp_path).code == 0
    sources, app = (
        [Path(__file__).with_name("Client.kt"), *tmp_path.glob("*.kt")],
        tmp_path / "a.jar",
    )
    run("kotlinc", "-Werror", "-cp", jars, "-include-runtime", "-d", app, *sources)
    java = ["java", f"-Djava.library.path={binding}", "-cp", f"{app}{os.pathsep}{jars}", "ClientKt"]
    assert assert_follows_the_script(java, kinds / state) == {}
