import re
import runpy
from pathlib import Path


def test_the_demo_removes_the_hum_as_eager_does(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "filter.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert float(re.search(r"fell by (\S+) dB", printed)[1]) > 40
    assert float(re.search(r"whole signal is (\S+)\.", printed)[1]) < 1e-5
