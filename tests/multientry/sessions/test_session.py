import copy
import gc
import inspect
import pydoc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from session_programs import Notebook, assert_state_is, rand, saved
from torch.testing import assert_close

import multientry


def test_calls_give_what_eager_gives(notebook_file):
    session, model = multientry.load(str(notebook_file)), Notebook()
    assert_state_is(session, model)
    for seed, size in enumerate([2, 2, 4]):
        x = rand(size, 4, seed=seed)
        assert_close(session.append(x), model.append(x))
        assert session.put(-seed, x[0]) is model.put(-seed, x[0])
        ours, theirs = x[:2].clone(), x[:2].clone()
        session.drain(ours)
        model.drain(theirs)
        assert_close(ours, theirs)
        assert_state_is(session, model)
    session.reset()
    assert_state_is(session, Notebook())


def test_a_later_call_never_changes_a_result_or_an_argument(notebook_file):
    session, model = multientry.load(notebook_file), Notebook()
    arguments = [rand(2, 4, seed=seed) for seed in range(4)]
    results = [(session.append(x), session.peek()) for x in arguments]
    del session
    gc.collect()
    assert_close(results, [(model.append(x), model.peek().clone()) for x in arguments])
    assert_close(arguments, [rand(2, 4, seed=seed) for seed in range(4)])


@pytest.mark.parametrize("width", [2, 20_000], ids=["small", "large"])
def test_runs_of_calls_with_one_shape_see_each_new_argument(tmp_path, state, width):
    """The runtime is given tensors anew only when a shape, or the session, changes."""

    def step(s, x, at):
        s.total[at] += x.mean()
        return x * s.total.sum()

    builder, shapes = multientry.Builder(), ({0: torch.export.Dim("n", max=4)}, None)
    builder.buffer("total", torch.zeros(3))
    builder.method(step, example=(rand(2, width), 0), dynamic_shapes=shapes)
    builder.method(lambda s, x: x.cos() * 2, example=(rand(64),), name="scribble")
    first = multientry.load(saved(builder, tmp_path / "runs.pte", state=state))
    sides = [(each, SimpleNamespace(total=torch.zeros(3))) for each in (first, first.fork())]
    for run, (side, size) in enumerate([(0, 2), (0, 3), (1, 3), (0, 3), (0, 1)]):
        session, model = sides[side]
        for number in range(5):
            x = rand(size, width, seed=10 * run + number)
            assert_close(session.step(x, number % 3), step(model, x, number % 3))
            session.scribble(rand(64))
        with pytest.raises(multientry.Error, match="step refused the call"):
            session.step(x, 3)
        assert_close(session.step(-x, 0), step(model, -x, 0))


def test_changing_a_result_does_not_change_the_state(notebook_file):
    session = multientry.load(notebook_file)
    session.peek().zero_()
    assert_state_is(session, Notebook())


def test_a_step_past_the_end_of_a_cache_changes_nothing(notebook_file):
    session, model = multientry.load(notebook_file), Notebook()
    for side in (session, model):
        side.append(rand(3, 4))
        side.append(rand(3, 4))
    message = r"(?s)append refused the call.*session_programs.py.*index_copy_.*State is unchanged"
    for _ in range(3):
        with pytest.raises(multientry.Error, match=message):
            session.append(rand(3, 4))
        assert_state_is(session, model)
    assert_close(session.append(rand(2, 4)), model.append(rand(2, 4)))


@pytest.mark.parametrize("index", [8, -9, 2**40, -(2**63)])
def test_a_write_at_an_index_out_of_range_changes_nothing(notebook_file, index):
    session, model = multientry.load(notebook_file), Notebook()
    with pytest.raises(multientry.Error, match="put refused the call"):
        session.put(index, rand(4))
    session.put(-8, rand(4))
    model.put(-8, rand(4))
    assert_state_is(session, model)


@pytest.mark.parametrize("size", [2, 2**14])
def test_a_kernel_that_fails_changes_nothing_or_says_what_it_has(tmp_path, state, size):
    builder = multientry.Builder()
    builder.buffer("count", torch.full((size,), 100))
    by, zero, into = torch.full((size,), 5), torch.arange(size).flip(0), torch.zeros(2)

    @builder.method(example=(by, into))
    def divide(s, by, into):
        into.add_(1)
        s.count.floor_divide_(by)

    session = multientry.load(saved(builder, tmp_path / "divide.pte", state=state))
    with pytest.raises(multientry.Error) as raised:
        session.divide(zero, into)
    assert into.tolist() == [0, 0]
    if "State is half written" in str(raised.value):
        assert size > 2
        session.reset_state()
    session.divide(by, into)
    assert session.state["count"].tolist() == [20] * size


def test_sessions_and_forks_never_share_state(notebook_file):
    first = multientry.load(notebook_file)
    first.append(rand(2, 4))
    sessions = [first, first.fork(), copy.copy(first), copy.deepcopy(first)]
    models = [Notebook() for _ in sessions]
    for model in models:
        model.append(rand(2, 4))
    sessions.append(multientry.load(notebook_file))
    models.append(Notebook())
    for repeats in (1, 2):
        for seed, (session, model) in enumerate(zip(sessions, models, strict=True)):
            for x in rand(repeats, 2, 4, seed=seed):
                assert_close(session.append(x), model.append(x))
    for session, model in zip(sessions, models, strict=True):
        assert_state_is(session, model)


def test_a_fork_outlives_its_parent(notebook_file):
    fork = multientry.load(notebook_file).fork()
    gc.collect()
    assert_close(fork.append(rand(2, 4)), Notebook().append(rand(2, 4)))


def test_sessions_with_caller_state_run_over_one_loaded_program(notebook_files):
    first = multientry.load(notebook_files["caller"])
    assert first.fork()._runner is first._runner
    assert multientry.load(notebook_files["caller"])._runner is first._runner


@pytest.fixture
def eager_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def test_threads_share_a_session(tmp_path, state, eager_thread_switches):
    builder = multientry.Builder()
    builder.buffer("first", torch.zeros(64))
    builder.buffer("second", torch.zeros(64))

    @builder.method(example=(torch.ones(64),))
    def step(s, x):
        s.first.add_(1)
        s.second.add_(1)
        return x * 2, s.first[0]

    session = multientry.load(saved(builder, tmp_path / "step.pte", state=state))

    def work(number):
        own, seen = session.fork(), []
        start = own.state["first"]
        for _ in range(100):
            x = torch.full((64,), float(number))
            doubled, count = session.step(x)
            assert torch.equal(doubled, x * 2)
            assert torch.equal(*session.snapshot().buffers.values())
            own.step(x)
            seen.append(int(count))
        assert torch.equal(own.state["second"], start + 100)
        return seen

    with ThreadPoolExecutor(4) as pool:
        counts = [count for seen in pool.map(work, range(4)) for count in seen]
    assert sorted(counts) == list(range(1, 401))


def test_inference_mode_may_come_and_go(notebook_file):
    model = Notebook()
    with torch.inference_mode():
        session = multientry.load(notebook_file)
        inside = [session.append(rand(2, 4)) for _ in range(3)]
        snapshot, into = session.snapshot(), torch.zeros(2, 4)
    session.restore(snapshot)
    assert_close(
        [*inside, session.append(rand(2, 4))], [model.append(rand(2, 4)) for _ in range(4)]
    )
    session.drain(into)
    assert_close(into, model.level.expand(2, 4))


def test_dir_repr_and_help_show_the_methods(notebook_file):
    session = multientry.load(notebook_file)
    public = {name for name in dir(session) if not name.startswith("_")}
    own = {"call", "fork", "restore", "snapshot", "state"}
    assert public == own | {"append", "put", "peek", "drain", "reset", "reset_state"}
    signature = "(x: float32[n=2..4, 4]) -> float32[4]"
    assert str(inspect.signature(session.append)) == signature
    assert f"append{signature}" in repr(session)
    assert "drain(into: mutated float32[2, 4]) -> None" in repr(session)
    shown = pydoc.render_doc(session, renderer=pydoc.plaintext)
    assert "x: float32[n=2..4, 4]" in shown
    assert "Adds rows after the last." in shown


def test_an_unknown_method_is_answered_with_the_nearest_names(notebook_file):
    session = multientry.load(notebook_file)
    assert not hasattr(session, "apend")
    for attempt in (lambda: session.apend(), lambda: session.call("apend")):
        with pytest.raises(multientry.Error, match=r"no method 'apend'.* are \['append'"):
            attempt()


def test_call_reaches_a_method_whose_name_the_session_uses(tmp_path):
    builder = multientry.Builder()
    names = ["fork", "state", "call", "_calls", "__init__", "two words", "é", "save", "class"]
    for number, name in enumerate(names):
        builder.constant(name, number)
    builder.method(lambda s, self, name: self - name, example=(5, 1), name="odd")
    session = multientry.load(saved(builder, tmp_path / "names.pte")).fork()
    assert [session.call(name) for name in names] == list(range(len(names)))
    assert (session.é(), session.save()) == (6, 7)
    assert session.odd(self=9, name=2) == session.call("odd", self=9, name=2) == 7
    assert dict(session.state) == {}


def test_load_keeps_the_thread_count_and_does_not_import_the_exporter(notebook_files):
    code = """
import sys, torch, multientry
from executorch.extension.pybindings import _C
_C._unsafe_reset_threadpool(3)
for path in sys.argv[1:]:
    session = multientry.load(path)
    session.append(torch.ones(2, 4))
    session.fork().restore(session.snapshot())
print(_C._threadpool_get_thread_count())
print([name for name in sys.modules if name.startswith(("multientry.lowering", "executorch.exir"))])
"""
    command = [sys.executable, "-c", code, *notebook_files.values()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "3\n[]\n"


def test_a_hundred_methods_and_a_thousand_buffers(tmp_path):
    builder = multientry.Builder()
    for number in range(1000):
        builder.buffer(f"b{number}", torch.full((2,), float(number)))

    def adder(first):
        def add(s, x):
            for number in range(first, 1000, 100):
                getattr(s, f"b{number}").add_(x)

        return add

    for number in range(100):
        builder.method(adder(number), example=(torch.ones(2),), name=f"add{number}")
    path = saved(builder, tmp_path / "large.pte", "portable")
    session = multientry.load(path)
    for number in range(100):
        session.call(f"add{number}", torch.full((2,), float(number)))
    session.fork().snapshot().save(tmp_path / "large.safetensors")
    other = multientry.load(saved(builder, tmp_path / "caller.pte", "portable", "caller"))
    other.restore(tmp_path / "large.safetensors")
    other.add7(torch.ones(2))
    expected = {f"b{n}": [n + n % 100 + (n % 100 == 7)] * 2 for n in range(1000)}
    assert {name: value.tolist() for name, value in other.state.items()} == expected
