import re
import runpy
from pathlib import Path


def test_the_classifier_learns_a_gesture_and_keeps_it_after_a_restart(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "learn.py"), run_name="__main__")
    _, new_at_first, known, new = map(int, re.findall(r"(\d+)%", capsys.readouterr().out))
    assert new_at_first < 10 and known > 90 and new > 80
