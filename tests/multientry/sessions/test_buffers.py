import numpy as np
import pytest
import torch
from session_programs import Notebook, assert_state_is, rand, saved
from torch import nn
from torch.testing import assert_close

import multientry


def test_reading_a_buffer_gives_a_copy(notebook_file):
    session = multientry.load(notebook_file)
    before = session.state["level"]
    session.state["level"].zero_()
    session.put(0, rand(4))
    assert before.tolist() == [0, 1, 2, 3]
    assert session.state["level"].tolist() == [0, 2, 4, 6]


def test_methods_see_an_assigned_buffer(notebook_file):
    session, model = multientry.load(notebook_file), Notebook()
    model.rows, model.length, model.level = rand(4, 8).T, torch.tensor(5), rand(4)
    session.state["rows"] = model.rows.detach().requires_grad_()
    session.state["length"] = np.int64(5)
    session.state["level"] = model.level.numpy()
    assert_close(session.append(rand(2, 4)), model.append(rand(2, 4)))
    assert_state_is(session, model)


@pytest.mark.parametrize(
    ("value", "came"),
    [(rand(1), r"float32\[1\]"), (rand(4).double(), r"float64\[4\]"), (0.0, "0.0")],
)
def test_a_value_of_another_shape_or_dtype_is_refused(notebook_file, value, came):
    session = multientry.load(notebook_file)
    with pytest.raises(multientry.Error, match=rf"for level is {came}\. Assign float32\[4\]"):
        session.state["level"] = value
    assert_state_is(session, Notebook())


def test_state_is_a_mapping_of_the_users_names(notebook_file):
    state = multientry.load(notebook_file).state
    assert sorted(state) == ["length", "level", "rows"]
    assert "mix.weight" not in state
    assert state.get("levle") is None
    assert "'rows': float32[8, 4]" in repr(state)
    with pytest.raises(multientry.Error, match=r"no buffer 'levle'.* are \['level'"):
        state["levle"] = rand(4)


def test_state_outlives_its_session(notebook_file):
    state = multientry.load(notebook_file).state
    assert state["level"].tolist() == [0, 1, 2, 3]


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("whole", torch.arange(6.0).view(2, 3))
        self.register_buffer("column", self.whole[:, 1])

    def step(self):
        self.column.mul_(2)
        return self.whole + 0


def test_buffers_that_share_memory_go_on_sharing_it(tmp_path, state):
    model = Aliased()
    builder = multientry.Builder(model)
    builder.method(model.step)
    session = multientry.load(saved(builder, tmp_path / "aliased.pte", state=state))
    session.state["column"] = model.column.copy_(rand(2))
    session.restore(session.snapshot())
    assert_close(session.step(), model.step())
    snapshot = session.snapshot()
    snapshot.buffers["column"].zero_()
    with pytest.raises(multientry.Error, match="shares memory with another buffer here"):
        session.restore(snapshot)
    assert_state_is(session, model)
