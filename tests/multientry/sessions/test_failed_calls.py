"""A failed call changes nothing, or else every later call fails until a reset or a restore."""

import pytest
import torch
from executorch.runtime import Runtime
from torch.export import Dim
from twins import Twins, module

import multientry

SMALL, LARGE = 4, 2**15
both_layouts = pytest.mark.parametrize("state", ["shared", "caller"])


def spin(s, turns):
    s.calls += 1

    def turn(count, rows):
        return count + 1, rows.index_fill(0, count.view(1) * 0, 1)

    start = (torch.tensor(0), s.rows)
    s.rows.copy_(torch.while_loop(lambda count, _: count < turns, turn, start)[1])


def fill(s, end):
    def turn(row, rows):
        return row + 1, rows.index_copy(0, row.view(1), torch.ones(1))

    s.rows.copy_(torch.while_loop(lambda row, _: row < end, turn, (end - 3, s.rows))[1])


def twins(size, state, *methods):
    model = module(rows=torch.zeros(size), calls=torch.tensor(0))
    declared = {method.__name__: (method, (torch.tensor(3),)) for method in methods}
    return Twins(model, state=state, total=lambda s: s.rows.sum() + s.calls, **declared)


def assert_half_written(session):
    for use in (session.total, session.snapshot, session.fork, lambda: session.state["rows"]):
        with pytest.raises(multientry.Error, match=r"(?s)earlier call failed.*reset_state"):
            use()


def test_a_loop_that_runs_out_of_instructions_leaves_small_state_as_it_was():
    pair = twins(SMALL, "shared", spin)
    with pytest.raises(multientry.Error, match=r"(?s)ten million.*State is unchanged"):
        pair.session.spin(torch.tensor(10**9))
    pair.call("total")
    pair.call("spin", torch.tensor(2))


def test_a_loop_that_runs_out_of_instructions_in_large_state_fails_later_calls():
    pair = twins(LARGE, "caller", spin)
    assert pair.cost("spin").copied < LARGE
    with pytest.raises(multientry.Error, match=r"(?s)ten million.*half written"):
        pair.session.spin(torch.tensor(10**9))
    assert_half_written(pair.session)
    pair.session.reset_state()
    pair.call("spin", torch.tensor(2))


@both_layouts
def test_a_check_in_a_loop_leaves_small_state_as_it_was(state):
    pair = twins(SMALL, state, fill)
    pair.refuse("fill", torch.tensor(SMALL + 1), match="State is unchanged")
    pair.call("fill", torch.tensor(SMALL))


@both_layouts
def test_a_check_in_a_loop_fails_later_calls_only_if_large_state_was_written(state):
    pair = twins(LARGE, state, fill)
    assert pair.cost("fill").copied < LARGE
    pair.call("fill", torch.tensor(5))
    before, other = pair.session.snapshot(), pair.session.fork()
    pair.refuse("fill", torch.tensor(LARGE + 3), match="State is unchanged")
    with pytest.raises(multientry.Error, match=r"(?s)refused the call.*index_copy.*half written"):
        pair.session.fill(torch.tensor(LARGE + 1))
    assert_half_written(pair.session)
    assert other.total() == 3
    pair.session.restore(before)
    pair.call("total")


def test_a_declared_reset_of_all_state_ends_the_failures_and_one_of_a_part_does_not(tmp_path):
    builder = multientry.Builder(module(rows=torch.zeros(LARGE), calls=torch.tensor(0)))
    builder.share("rows", "calls")
    builder.method(fill, example=(torch.tensor(3),))
    builder.method(lambda s: s.rows.sum(), name="total")
    builder.reset()
    builder.reset("reset_calls", only="calls")
    builder.export(verify=False).save(tmp_path / "model.pte")
    session = multientry.load(tmp_path / "model.pte")
    for call in (lambda: session.fill(torch.tensor(LARGE + 1)), session.reset_calls):
        with pytest.raises(multientry.Error, match="half written"):
            call()
    session.reset()
    assert session.total() == 0


def test_a_plain_runtime_fails_until_reset_state_and_after_a_half_written_call():
    def forward(s):
        return s.rows.sum()

    pair = twins(LARGE, "shared", fill)
    pair.builder.method(forward)
    pair.builder.export(verify=False).save(pair.path)
    program = Runtime.get().load_program(pair.path)

    def call(name, *inputs):
        return program.load_method(name).execute(inputs)

    def assert_not_ready():
        assert call("multientry_ready") == [False]
        for arguments in (["forward"], ["total"], ["fill", torch.tensor(3)]):
            with pytest.raises(RuntimeError, match=r"error 0x2\b"):
                call(*arguments)

    assert_not_ready()
    call("reset_state")
    call("fill", torch.tensor(3))
    assert call("forward") == [3]
    with pytest.raises(RuntimeError, match="error 0x12"):
        call("fill", torch.tensor(LARGE + 1))
    assert_not_ready()


def test_a_plain_runtime_takes_exactly_the_sizes_of_the_signature():
    def mix(s, a, b, c):
        return a.sum() + b.sum() + c.sum()

    n, m = Dim("n", min=2, max=4), Dim("m", min=1, max=3)
    good = [(3, 2), (7,), (2, 3)]
    shapes = ({0: n}, {0: 2 * n + 1}, {0: m, 1: n})
    pair = Twins(module(), mix=(mix, tuple(map(torch.ones, good)), shapes))
    method = Runtime.get().load_program(pair.path).load_method("mix")
    for sizes in (good, [(2, 2), (5,), (1, 2)], [(4, 2), (9,), (3, 4)]):
        inputs = list(map(torch.ones, sizes))
        assert method.execute(inputs) == [mix(None, *inputs)]
    bad = {
        "below the minimum": [(1, 2), (3,), (2, 1)],
        "another fixed size": [(3, 1), (7,), (2, 3)],
        "a derived size": [(3, 2), (6,), (2, 3)],
        "a tied size": [(3, 2), (7,), (2, 2)],
        "above the maximum, with few elements": [(2, 2), (5,), (4, 2)],
        "empty": [(3, 2), (7,), (0, 3)],
    }
    for sizes in bad.values():
        with pytest.raises(RuntimeError, match="error 0x12"):
            method.execute(list(map(torch.ones, sizes)))
