"""Random stateful programs against eager, on both backends and in both layouts.

For a long run: `PROGRAMS=1000 PROGRAMS_SEED=7 pytest tests/lowering/test_generated_programs.py -s`
"""

import collections
import os

import hypothesis
import pytest
import torch
from program_checks import check, reduced
from program_oracle import Fault, eager_steps, exported, replay
from program_strategy import programs

COUNT = int(os.environ.get("PROGRAMS", "40"))


def test_generated_programs_match_eager(tmp_path):
    totals = collections.Counter()

    @hypothesis.seed(int(os.environ.get("PROGRAMS_SEED", "0")))
    @hypothesis.settings(
        max_examples=COUNT,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs)
    def run(source):
        try:
            totals.update(check(source, tmp_path / "model.pte"), programs=1)
        except Fault as fault:
            hypothesis.note(reduced(source, fault.kind, tmp_path / "model.pte"))
            raise

    run()
    print(dict(totals))
    assert totals["calls that both accept"] > 5 * COUNT
    assert totals["calls that both reject"] > 0
    # PyTorch needs a size's value for a few views of strided tensors.
    assert totals["runs cut short by a fixed number"] <= COUNT / 20


class Adder(torch.nn.Module):
    def __init__(self, row):
        super().__init__()
        self.rows, self.row = torch.zeros(3, 2), row

    def add(self, i):
        self.rows[i + self.row] += 1


@pytest.mark.parametrize(
    ("row", "i", "kind"),
    [(1, 0, "state differs"), (1, 2, "a good call is refused"), (-1, 3, "a bad call is accepted")],
)
def test_the_comparison_sees_a_file_that_is_wrong(tmp_path, row, i, kind):
    examples = {"add": {"example": (1,)}}
    session = exported(Adder(row), examples, tmp_path / "model.pte", "portable", "shared")
    with pytest.raises(Fault, match=kind):
        replay(session, eager_steps(Adder(0), [("add", (i,))]))
