"""Every conformance case matches eager: results, arguments and state, after each call."""

import pytest
import torch
from case import fresh
from cases import CASES

import multientry


@pytest.mark.parametrize("state", ["shared", "caller"])
@pytest.mark.parametrize("backend", ["portable", "xnnpack"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_case_matches_eager(case, backend, state, tmp_path):
    model, eager = case.module(), case.module()
    builder = multientry.Builder(model)
    for name, example in case.examples().items():
        shapes = case.dynamic_shapes.get(name)
        builder.method(getattr(model, name), example=example, dynamic_shapes=shapes)
    builder.export(backend, state).save(tmp_path / "case.pte")
    session = multientry.load(tmp_path / "case.pte")
    for name, *args in case.script:
        ours, theirs = fresh(args), fresh(args)
        with torch.no_grad():
            expected = getattr(eager, name)(*theirs)
        actual = getattr(session, name)(*ours)
        torch.testing.assert_close((actual, ours), (expected, theirs), rtol=2e-3, atol=1e-4)
        for buffer, tensor in session.state.items():
            torch.testing.assert_close(tensor, eager.get_buffer(buffer), rtol=2e-3, atol=1e-4)
