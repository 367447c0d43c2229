import pickle

import pytest
import torch
from editing import Draft, move, offset
from session_programs import Notebook, Signatures, rand, saved
from tiny_models import tiny
from torch import nn
from torch.export import Dim

import multientry
from multientry.verification import Mismatch


def declared(methods, **buffers):
    """A builder from `name=(function, *example)`. A 1-D example of size 3 is dynamic."""
    builder = multientry.Builder()
    for name, initial in ({"total": torch.zeros(4)} | buffers).items():
        builder.buffer(name, initial)
    for name, (function, *example) in methods.items():
        dynamic = [getattr(x, "shape", None) == (3,) for x in example]
        shapes = tuple({0: Dim("n", min=1, max=50)} if d else None for d in dynamic)
        builder.method(function, example=example, name=name, dynamic_shapes=shapes or None)
    return builder


@pytest.fixture
def mismatch(tmp_path):
    """What verify finds when the file was exported from another builder."""

    def mismatch(right, wrong, **options):
        with pytest.raises(Mismatch) as raised:
            multientry.verify(right, saved(wrong, tmp_path / "wrong.pte"), **options)
        return raised.value

    return mismatch


def names(found):
    return [call.method for call in found.calls]


@pytest.fixture(scope="module")
def notebook_file(tmp_path_factory):
    return saved(Notebook().builder(), tmp_path_factory.mktemp("verify") / "notebook.pte")


@pytest.mark.parametrize("model", [Notebook, Signatures])
@pytest.mark.parametrize(("backend", "state"), [("xnnpack", "shared"), ("portable", "caller")])
def test_a_right_file_passes_and_every_method_is_compared(tmp_path, model, backend, state, capfd):
    builder = model().builder()
    report = multientry.verify(builder, str(saved(builder, tmp_path / "a.pte", backend, state)))
    assert min(report.compared.values()) > 0
    assert sum(report.compared.values()) > 100
    assert "calls match eager" in str(report)
    assert capfd.readouterr() == ("", "")


def test_verify_changes_neither_the_model_nor_the_random_state(notebook_file):
    model = Notebook()
    tensors, random_state = model.state_dict(keep_vars=True), torch.get_rng_state()
    multientry.verify(model.builder(), notebook_file, sequences=1)
    assert all(now is tensors[name] for name, now in model.state_dict(keep_vars=True).items())
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), Notebook().state_dict())


def test_a_seed_fixes_the_calls_and_they_stay_within_what_eager_accepts(notebook_file):
    first, again, other = (
        multientry.verify(Notebook().builder(), notebook_file, seed=seed, sequences=2)
        for seed in (1, 1, 2)
    )
    assert first == again != other
    assert first.rejected["append"] > 0


def test_other_weights_are_found(notebook_file):
    with pytest.raises(Mismatch, match=r"(?s)after 1 call:\n  1\. append\(.*buffer rows") as raised:
        multientry.verify(Notebook(seed=1).builder(), notebook_file)
    assert pickle.loads(pickle.dumps(raised.value)).where == "buffer rows"


def test_another_initial_value_is_found_before_any_call(mismatch):
    methods = {"peek": (lambda s: s.total + 0,)}
    found = mismatch(declared(methods), declared(methods, total=torch.eye(4)[2]))
    assert (found.calls, found.where) == ((), "buffer total")
    assert "1 of 4 elements differ. At [2] the file has 1, and eager has 0" in str(found)


WRONG = {
    "result": (lambda s, x: (x, {"y": x + 1}), lambda s, x: (x, {"y": x}), "result[1]['y']"),
    "dtype": (lambda s, x: x + 1, lambda s, x: (x + 1).double(), "result"),
    "shape": (lambda s, x: x + 1, lambda s, x: x[None] + 1, "result"),
    "number": (lambda s, x: 1, lambda s, x: 2, "result"),
    "not a number": (lambda s, x: x * 0, lambda s, x: x * torch.nan, "result"),
    "lost write": (lambda s, x: s.total.add_(x), lambda s, x: s.total + x, "buffer total"),
    "lost argument": (lambda s, x: x.add_(1), lambda s, x: x + 1, "argument x"),
    "spoilt argument": (lambda s, x: x + 1, lambda s, x: x.add_(1), "argument x"),
    "negative values": (lambda s, x: x + 0, lambda s, x: x.relu(), "result"),
}


@pytest.mark.parametrize(("right", "wrong", "where"), WRONG.values(), ids=WRONG)
def test_the_first_thing_that_differs_is_named(mismatch, right, wrong, where):
    found = mismatch(*(declared({"step": (f, torch.ones(4))}) for f in (right, wrong)))
    assert (names(found), found.where) == (["step"], where)


@pytest.mark.parametrize(
    "wrong", [lambda s, x: x[:49].sum(), lambda s, x: x.sum() * min(x.shape[0], 2) / 2]
)
def test_a_fault_at_either_end_of_a_dynamic_size_is_found(mismatch, wrong):
    found = mismatch(*(declared({"f": (f, torch.ones(3))}) for f in (lambda s, x: x.sum(), wrong)))
    assert len(found.calls[0].args[0]) in (1, 50)


def test_a_fault_at_another_index_than_the_examples_is_found(mismatch):
    right, wrong = (lambda s, i: s.table[i]), (lambda s, i: s.table[i.clamp(max=12)])
    table, example = torch.arange(16.0), torch.tensor([1])
    found = mismatch(*(declared({"f": (f, example)}, table=table) for f in (right, wrong)))
    assert found.calls[0].args[0] > 12


def test_a_fault_that_needs_an_order_is_shown_by_the_shortest_sequence(mismatch, tmp_path):
    def program(limit):
        def tick(s):
            s.count.add_(1)

        def read(s):
            return s.count.clamp(max=limit)

        methods = {"read": (read,), "noise": (lambda s, x: s.total.add_(x), rand(4))}
        return declared(methods | {"tick": (tick,)}, count=torch.tensor(0))

    found = mismatch(program(100), program(2))
    assert names(found) == ["tick", "tick", "tick", "read"]
    assert "4. read()\nFirst in result: the file has 2, and eager has 3.\n" in str(found)
    with pytest.raises(Mismatch, match="after 4 calls"):
        multientry.verify(program(100), tmp_path / "wrong.pte", script=found.calls, sequences=0)


def test_methods_that_do_not_share_their_state_are_found(tmp_path):
    methods = {"put": (lambda s, x: s.total.copy_(x), rand(4)), "get": (lambda s: s.total.sin(),)}
    builder = declared(methods, spare=torch.zeros(4))
    draft = Draft(saved(builder, tmp_path / "a.pte", "portable").read_bytes(), "reset_state")
    spare = offset(draft.named("spare"))
    draft.plan = draft.plans["get"]
    for tensor in draft.planned(2):
        # The marker stays, or the call would fail.
        if tensor.sizes == [4]:
            move(tensor, 2, spare)
    (tmp_path / "a.pte").write_bytes(draft.bytes())
    with pytest.raises(Mismatch) as raised:
        multientry.verify(builder, tmp_path / "a.pte")
    assert (names(raised.value), raised.value.where) == (["put", "get"], "result")


def test_a_reset_of_too_much_is_found(mismatch):
    builders = []
    for only in ("total", None):
        builders.append(declared({"step": (lambda s: s.count.add_(1),)}, count=torch.tensor(0)))
        builders[-1].reset(only=only)
    found = mismatch(*builders)
    assert (names(found), found.where) == (["step", "reset"], "buffer count")


def test_a_tensor_that_the_file_froze_is_found(mismatch):
    builders = [multientry.Builder(Notebook()) for _ in range(2)]
    builders[0].method(lambda s: s.level.add_(1), name="step")
    builders[1].method(lambda s: s.level + 1, name="step")
    assert "level: eager changes it, but it is not state" in str(mismatch(*builders))


def test_other_methods_are_found_before_any_call(mismatch):
    right = declared({"a": (lambda s: 1,), "b": (lambda s, x: x, rand(4))})
    found = mismatch(right, declared({"b": (lambda s, x: x, rand(5)), "c": (lambda s: 1,)}))
    assert found.calls == ()
    assert "method a: the file does not have it.\nAlso in method b, method c" in str(found)


def test_a_script_reaches_what_seeded_calls_do_not(mismatch, tmp_path):
    right = declared({"f": (lambda s, key: key * 1, torch.tensor(1))})
    wrong = declared({"f": (lambda s, key: key * (key != 123_456), torch.tensor(1))})
    script = [("f", torch.tensor(key)) for key in (1, 123_456, 2)]
    assert repr(mismatch(right, wrong, script=script).calls) == "(f(tensor(123456)),)"
    report = multientry.verify(right, tmp_path / "wrong.pte", script=script[::2], sequences=0)
    assert report.compared == {"f": 2}


def test_a_scripted_call_that_eager_rejects_must_be_refused(mismatch, tmp_path):
    right = declared({"f": (lambda s, i: s.total[i], torch.tensor([1]))})
    wrong = declared({"f": (lambda s, i: s.total[i % 4], torch.tensor([1]))})
    options = {"script": [("f", torch.tensor([4]))], "sequences": 0}
    assert "the file accepts it, but eager does not" in str(mismatch(right, wrong, **options))
    report = multientry.verify(right, saved(right, tmp_path / "right.pte"), **options)
    assert report.rejected == {"f": 1}
    assert "eager accepts it, but the file does not" in str(mismatch(wrong, right))


def test_a_tolerance_can_be_given(mismatch, tmp_path):
    right, wrong = (declared({"f": (f, rand(4))}) for f in (lambda s, x: x, lambda s, x: x * 1.01))
    assert mismatch(right, wrong).where == "result"
    assert multientry.verify(right, tmp_path / "wrong.pte", rtol=0.02).rtol == 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"script": 3}, "The script is 3"),
        ({"script": ["peek"]}, "Call 1 of the script is 'peek'. Write each call as a tuple"),
        ({"script": [("peek",), ("poke",)]}, "Call 2 of the script names 'poke'"),
        ({"script": [("append", rand(9, 4))]}, "Call 1 of the script does not fit the file"),
        ({"sequences": 0}, "nothing to verify"),
        ({"length": -1}, "length=-1"),
        ({"rtol": "tight"}, "rtol='tight'"),
    ],
)
def test_bad_options_are_refused(notebook_file, options, message):
    with pytest.raises(multientry.Error, match=message):
        multientry.verify(Notebook().builder(), notebook_file, **options)


def test_a_method_that_was_never_compared_is_no_pass(tmp_path):
    builder = declared({"f": (lambda s: s.total[s.at],)}, at=torch.tensor([9]))
    with pytest.raises(multientry.Error, match=r"could not compare f: eager rejected .*IndexError"):
        multientry.verify(builder, saved(builder, tmp_path / "never.pte"))


def recurrent(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128)).to(dtype)
    builder = multientry.Builder(model)
    builder.buffer("hidden", torch.zeros(2, 128, dtype=dtype))
    example = (rand(2, 128).to(dtype),)
    builder.method(lambda s, x: s.hidden.copy_(s(x + s.hidden)), example=example, name="step")
    return builder


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_quantised_file_is_compared_with_the_quantised_model(tmp_path, scheme):
    path = saved(recurrent(), tmp_path / "small.pte", quantize=scheme)
    assert multientry.verify(recurrent(), path, sequences=2).compared["step"] > 50
    with pytest.raises(Mismatch, match="buffer hidden"):
        multientry.verify(recurrent(seed=1), path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gets_a_tolerance_that_fits_it(tmp_path, dtype):
    path = saved(recurrent(dtype=dtype), tmp_path / "half.pte")
    assert multientry.verify(recurrent(dtype=dtype), path, sequences=2).compared["step"] > 50
    with pytest.raises(Mismatch, match="buffer hidden"):
        multientry.verify(recurrent(seed=1, dtype=dtype), path)


def test_an_activation_that_rounds_the_other_way_is_no_mismatch(tmp_path):
    builder = multientry.recipes.causal_lm(tiny("llama"), max_length=32, llm_runner=False)
    path = saved(builder, tmp_path / "int4.pte", quantize="int4")
    assert multientry.verify(builder, path, sequences=1).compared["step"] > 0
    tuned = tiny("llama")
    tuned.model.layers[1].mlp.down_proj.weight.data *= 1.5
    with pytest.raises(Mismatch, match="First in result"):
        multientry.verify(multientry.recipes.causal_lm(tuned, 32, llm_runner=False), path)
