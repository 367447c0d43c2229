"""What a method reaches is state, or is shown not to change, or is the reason for a refusal."""

import argparse
import functools
import importlib.util
import itertools
import queue
import signal
from collections import deque

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensor
from twins import Twins, assert_same, module

import multientry

X = (torch.ones(2),)


class Counts(list):
    calls = 0


def in_a_namespace():
    held = argparse.Namespace(total=torch.zeros(2))

    def step(s, x):
        held.total = held.total + x
        return held.total

    return step


def in_a_default():
    def step(s, x):
        return remember(x)

    def remember(x, last=[0.0]):  # noqa: B006
        last[0] = last[0] / 2 + x.sum().item()
        return last[0]

    return step


def on_a_function():
    def step(s, x):
        step.calls += 1
        return x * step.calls

    step.calls = 0
    return step


def on_a_subclass_of_list():
    counts = Counts([1])

    def step(s, x):
        counts.calls += 1
        return x * counts.calls

    return step


def behind_a_partial():
    add = functools.partial(torch.Tensor.add_, torch.zeros(2))
    return lambda s, x: add(x) * 1


def loaded(step, folder, model=None):
    builder = multientry.Builder(model)
    builder.method(step, example=X, name="step")
    builder.export(verify=False).save(folder / "model.pte")
    return multientry.load(folder / "model.pte")


@pytest.mark.parametrize(
    "make", [in_a_namespace, in_a_default, on_a_function, on_a_subclass_of_list, behind_a_partial]
)
def test_state_is_found_wherever_it_lies_and_is_left_as_it_was(make, tmp_path):
    session = loaded(step := make(), tmp_path)
    for x in torch.randn(4, 2):
        expected = step(None, x)
        assert not isinstance(expected, FakeTensor)
        assert_same(session.step(x), expected)


def first_of(numbers):
    def step(s, x):
        for number in numbers:
            return x * number

    return step


@pytest.mark.parametrize("make", [itertools.count, lambda: iter([*range(9)])])
def test_an_iterator_that_a_loop_advances_is_state(make, tmp_path):
    session, eager = loaded(first_of(make()), tmp_path), first_of(make())
    for _ in range(3):
        assert_same(session.step(*X), eager(None, *X))


def test_a_running_generator_is_refused_with_the_line(tmp_path):
    with pytest.raises(multientry.Error, match=r"test_failing_closed\.py:\d+"):
        loaded(first_of(n for n in range(99)), tmp_path)


def test_a_queue_of_pythons_library_is_never_frozen(tmp_path):
    def make():
        waiting = queue.Queue()
        waiting.put(torch.zeros(2))
        return lambda s, x: (waiting.put(x * 2), waiting.get())[1]

    session, eager = loaded(make(), tmp_path), make()
    for x in torch.randn(3, 2):
        assert_same(session.step(x), eager(None, x))


def test_a_write_to_an_array_under_a_buffer_is_refused(tmp_path):
    array = np.zeros(2, np.float32)

    def step(s, x):
        array[0] += 1
        return x + s.offset

    with pytest.raises(multientry.Error, match="array"):
        loaded(step, tmp_path, module(offset=torch.from_numpy(array)))
    assert not array.any()


def test_where_code_is_installed_changes_nothing(tmp_path):
    path = tmp_path / "site-packages" / "tally.py"
    path.parent.mkdir()
    path.write_text(
        "CALLS = 0\ndef step(s, x):\n    global CALLS\n    CALLS += 1\n    return x * CALLS\n"
    )
    spec = importlib.util.spec_from_file_location("tally", path)
    spec.loader.exec_module(tally := importlib.util.module_from_spec(spec))
    session = loaded(tally.step, tmp_path)
    for _ in range(3):
        assert_same(session.step(*X), tally.step(None, *X))


def test_a_subclass_of_tensor_is_never_dropped():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return result.as_subclass(torch.Tensor) * 2 if func is torch.mul else result

    gain = torch.full((2,), 3.0).as_subclass(Doubling)
    with pytest.raises(multientry.Error, match=r"uses a Doubling(.|\n)*torch\.mul"):
        Twins(module(), step=(lambda s, x: torch.mul(x, gain), X))


def test_a_bare_except_cannot_take_ctrl_c(tmp_path):
    def step(s, x):
        try:
            signal.raise_signal(signal.SIGINT)
            return x + 1
        except:  # noqa: E722
            return x

    with pytest.raises(KeyboardInterrupt):
        loaded(step, tmp_path)
    assert type(torch.ones(1)) is torch.Tensor and torch.is_grad_enabled()


def test_the_dump_gives_the_reason_for_each_restart(tmp_path, monkeypatch):
    monkeypatch.setenv("MULTIENTRY_DUMP", str(tmp_path))

    def step(s, x):
        for _ in range(8):
            if x.sum() > 0:
                x = x - 1
        return x

    loaded(step, tmp_path)
    assert "the code branches" in (tmp_path / "restarts.txt").read_text()


def test_a_number_that_keeps_the_examples_value_gets_a_note():
    builder = multientry.Builder()
    builder.method(lambda s, x, n: x.view([1] * n + [2]), example=(*X, 2), name="step")
    with pytest.warns(UserWarning, match="step takes only n=2"):
        builder.export()


def test_an_int_that_no_float_equals_is_compared_exactly():
    def step(s, value):
        wholes = (2**53 + 1, -(2**53) - 1, 10**400)
        return [(n == value, n != value, n < value, n <= value, n > value) for n in wholes]

    pair = Twins(module(), step=(step, (1.0,)))
    for value in (2.0**53, 2.0**53 + 2, -(2.0**53), -(2.0**53) - 2, torch.inf, torch.nan):
        pair.call("step", value)


@pytest.mark.parametrize("make", [deque, functools.partial(deque, maxlen=3), set])
def test_a_container_that_grows_in_a_loop_over_it_never_gives_a_result(make, tmp_path):
    def step(s, x):
        items = make([1, 2, 3])
        add = items.add if isinstance(items, set) else items.append
        for item in items:
            if x[0] < -item:
                add(0)
        return x + len(items)

    with pytest.raises(RuntimeError):
        step(None, -9 * X[0])
    with pytest.raises(multientry.Error, match=r"during iteration|in a loop over it"):
        loaded(step, tmp_path).step(-9 * X[0])


def test_the_least_by_a_key_of_a_list_that_starts_empty():
    def step(s, x):
        s.events.append(int(x[0]))
        s.seen.add(s.events[-1])
        return min(s.events, key=abs, default=0)

    pair = Twins(module(events=[], seen=set()), max_length=40, step=(step, X))
    for value in (5, -3, 3, 1):
        assert pair.session.step(X[0] * value) == step(pair.eager, X[0] * value)
