"""Every conformance case matches eager: results, arguments and state, after each call.

The dispatcher gives the same results as the methods themselves.
"""

import importlib.util

import cases
import control_flow
import learning
import numerics
import pytest
import python_semantics
import python_state
import torch
from case import fresh
from dispatching import Dispatched
from twins import assert_same_state, values_in

import multientry

TOLERANCE = {"rtol": 2e-3, "atol": 1e-4}
# What eager changes in these cases and no call reads.
NOTES = {
    "MemoAndNotesOnSelf": ["size", "memo"],
    "TransformersOwnCache": ["cache.layers.0._sliding_window_tensor"],
}
EVERY_WAY = [(b, s) for b in ("portable", "xnnpack") for s in ("shared", "caller")]
RUNS = [(case, *way) for case in cases.CASES for way in EVERY_WAY]
OTHERS = numerics.CASES + python_state.CASES + learning.CASES + python_semantics.CASES
REFUSED = next(case for case in OTHERS if case.name == "TextEndsWith")
OTHERS.remove(REFUSED)
# These take long, so they run on XNNPACK alone.
SLOW = ("ThousandsOfConstantsInOneDelegate", "TransformersOwnCache")
RUNS += [(case, "xnnpack", "shared") for case in OTHERS]
RUNS += [(case, "portable", "caller") for case in OTHERS if case.name not in SLOW]


@pytest.mark.parametrize(("case", "backend", "state"), RUNS, ids=lambda x: getattr(x, "name", x))
def test_a_case_matches_eager(case, backend, state, tmp_path):
    if case.name.startswith("Transformers") and not importlib.util.find_spec("transformers"):
        pytest.skip("This case needs transformers.")
    model, eager = case.module(), case.module()
    initial = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, values_in(eager))
    # Export's own check must raise no false alarm, and the other run shows that it hides nothing.
    verify = case in python_semantics.CASES and backend == "xnnpack"
    builder_for(case, model).export(backend, state, verify=verify).save(tmp_path / "case.pte")
    session = multientry.load(tmp_path / "case.pte")
    dispatched = Dispatched(tmp_path / "case.pte")
    for name, *args in case.script:
        ours, theirs = fresh(args), fresh(args)
        with torch.set_grad_enabled(case.gradients):
            expected = getattr(eager, name)(*theirs)
        actual = getattr(session, name)(*ours)
        torch.testing.assert_close((actual, ours), (expected, theirs), equal_nan=True, **TOLERANCE)
        also = dispatched.call(name, *fresh(args))
        torch.testing.assert_close(also, actual, rtol=0, atol=0, equal_nan=True)
        if case in python_semantics.CASES:
            # Their state lies where the names of attributes do not reach. The results show it.
            continue
        if case.gradients:
            assert_same_training(session, eager, model)
        else:
            assert_same_state(session, eager, initial, NOTES.get(case.name, ()), **TOLERANCE)


@pytest.mark.parametrize("case", control_flow.CASES, ids=lambda case: case.name)
def test_a_case_of_control_flow_matches_eager(case, tmp_path):
    builder_for(case, case.module()).export(verify=False).save(tmp_path / "case.pte")
    session, eager = multientry.load(tmp_path / "case.pte"), case.module()
    for name, *args in case.script:
        with torch.no_grad():
            expected = getattr(eager, name)(*fresh(args))
        torch.testing.assert_close(getattr(session, name)(*fresh(args)), expected, **TOLERANCE)


def test_text_that_holds_a_run_time_number_is_refused_with_its_line():
    with pytest.raises(multientry.Error, match=r"python_semantics\.py:\d+"):
        builder_for(REFUSED, REFUSED.module()).export(verify=False)


def builder_for(case, model):
    builder = multientry.Builder(model, **case.options)
    for name, example in case.examples().items():
        shapes = case.dynamic_shapes.get(name)
        builder.method(getattr(model, name), example=example, dynamic_shapes=shapes)
    return builder


def assert_same_training(session, eager, untouched):
    """A gradient is state only if a later call reads it. Weights and moments always are."""
    expected, grads = eager.state_dict(), {}
    for name, weight in eager.named_parameters():
        moments = eager.optimiser.state.get(weight, {})
        expected |= {f"optimiser.state.{name}.{key}": x for key, x in moments.items()}
        grads[f"{name}.grad"] = weight.grad
    actual = untouched.state_dict() | dict(session.state)
    expected |= {name: grad for name, grad in grads.items() if name in actual}
    torch.testing.assert_close({name: actual[name] for name in expected}, expected, **TOLERANCE)
