"""What can be declared, and that it then behaves as the Python does."""

import copy
import dataclasses
import gc
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from twins import BACKENDS, Twins, module

import multientry

Point = namedtuple("Point", "x y")


def loaded(builder, folder, **options):
    builder.export(**options).save(str(folder / "mon modèle.pte"))
    return multientry.load(folder / "mon modèle.pte")


def test_the_counter(tmp_path):
    builder = multientry.Builder()
    builder.buffer("total", torch.full((4,), 5.0))

    @builder.method
    def init(s):
        s.total.fill_(0)

    @builder.method(example=(torch.ones(4),))
    def step(s, x):
        s.total.add_(x)
        return s.total

    builder.reset()
    session = loaded(builder, tmp_path)
    assert session.step(torch.ones(4)).tolist() == [6] * 4
    assert session.init() is None
    assert session.step(torch.ones(4)).tolist() == [1] * 4
    session.reset()
    assert session.state["total"].tolist() == [5] * 4


@pytest.mark.parametrize("state", ["shared", "caller"])
def test_initial_values_of_every_dtype_hold(state, tmp_path):
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    dtypes += [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
    dtypes += [torch.complex128, torch.uint16, torch.uint32]
    shapes = {"ramp": torch.arange(5), "ones": torch.ones(3, 2), "zero": torch.tensor(0)}
    initial = {f"{n} {d}".replace(".", " "): t.to(d) for n, t in shapes.items() for d in dtypes}
    initial |= {"empty": torch.zeros(0, 3), "signed": torch.full((3,), -0.0)}
    initial |= {"nan": torch.full((3,), torch.nan), "big": torch.full((2,), 2**62 + 1)}
    builder = multientry.Builder()
    for name, tensor in initial.items():
        builder.buffer(name, tensor)
    builder.reset()
    session = loaded(builder, tmp_path, state=state)
    for name, tensor in initial.items():
        assert repr(session.state[name].tolist()) == repr(tensor.tolist()), name


def test_a_reset_restores_only_what_it_names(tmp_path):
    whole = torch.arange(6.0)
    model = module(front=whole[:2], whole=whole, cache=module(k=torch.ones(2), v=torch.zeros(2)))
    builder = multientry.Builder(model)
    builder.method(
        lambda s: [x.add_(1) for x in (s.whole, s.cache.k, s.cache.v)] and None, name="bump"
    )
    builder.reset("clear", only="cache.*")
    builder.reset("clear_front", only=["front"])
    session = loaded(builder, tmp_path)
    session.bump()
    session.clear()
    session.clear_front()
    assert session.state["whole"].tolist() == [0, 1, 3, 4, 5, 6]
    assert (session.state["cache.k"].tolist(), session.state["cache.v"].tolist()) == (
        [1, 1],
        [0, 0],
    )


@pytest.mark.parametrize(
    "value", [3, -2.5, True, "naïve", None, [1, 2], {"rate": 16_000, "names": ("a", "b")}]
)
def test_a_constant_comes_back_as_it_was_given(value, tmp_path):
    builder = multientry.Builder()
    builder.constant("fixed", value)
    assert repr(loaded(builder, tmp_path).fixed()) == repr(value)


def test_equal_constants_are_stored_once_and_reported(tmp_path):
    table = torch.randn(64, 1024)
    builder = multientry.Builder(module(first=table, second=table.clone()))
    builder.buffer("memory", table)
    builder.constant("table", table)
    builder.method(lambda s, x: F.linear(x, s.first), example=(torch.ones(1, 1024),), name="head")
    builder.method(lambda s, i: s.second[i], example=(torch.tensor([0]),), name="embed")
    builder.reset()
    program = builder.export()
    (stored,) = [constant for constant in program.constants if constant.nbytes == table.nbytes]
    assert set(stored.methods) == {"table", "head", "embed", "reset", "reset_state"}
    assert set(stored.places) == {"constant segment", "XnnpackBackend"}
    assert {"first", "second", "memory"} <= set(stored.names)
    session = loaded(builder, tmp_path)
    assert (tmp_path / "mon modèle.pte").stat().st_size < 1.1 * table.nbytes
    assert torch.equal(session.table(), table)
    torch.testing.assert_close(session.head(table[:1]), table[:1] @ table.T, rtol=1e-5, atol=1e-4)


def test_export_leaves_the_model_and_the_example_as_they_were():
    def step(s, x):
        s.inner.weight.mul_(2)
        s.hidden = s.hidden + F.relu(x, inplace=True)
        s.extra += 1

    model = module(hidden=torch.ones(2), inner=nn.Linear(2, 2)).train()
    before, hidden, example = copy.deepcopy(model), model.hidden, torch.tensor([-1.0, 1.0])
    builder = multientry.Builder(model)
    builder.buffer("extra", torch.tensor(0))
    builder.method(step, example=(example,))
    builder.export()
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert model.hidden is hidden and model.training and model.inner.weight.requires_grad
    assert not hasattr(model, "extra")
    assert example.tolist() == [-1, 1]


def test_nested_arguments_keywords_and_defaults():
    def step(s, items, point, nothing=None, *, gain=2.0, mode="add"):
        s.total += items["a"][0] * gain + items["b"] + point.x - point.y
        return {"total": s.total.clone(), "more": [None, (point.y * 2, 3, mode)]}

    def arguments():
        return {"a": [torch.randn(2)], "b": torch.randn(2)}, Point(torch.randn(2), torch.randn(2))

    pair = Twins(module(total=torch.zeros(2)), step=(step, arguments()))
    pair.call("step", *arguments())
    pair.call("step", *arguments(), gain=-0.5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_python_numbers_change_from_call_to_call(backend):
    def step(s, x, count, gain, flag):
        s.total += x * gain**2 / (count % 3 + 1) + flag * count
        return count // 2 - 1, gain * count, count > 2, s.total.sum().item(), 1 - flag

    pair = Twins(module(total=torch.zeros(2)), backend, step=(step, (torch.ones(2), 1, 1.0, True)))
    for numbers in [(1, 1.0, True), (-7, 0.25, False), (0, -3.5, True), (2**40, 0.0, False)]:
        pair.call("step", torch.randn(2), *numbers)


@pytest.mark.parametrize(
    "step",
    [
        lambda s, x, flag, gain: (x if flag else -x) * gain,
        lambda s, x, flag, gain: (x if flag is True else -x) * gain,
        lambda s, x, flag, gain: [-x, x][flag] * gain,
    ],
)
def test_the_code_may_branch_on_a_number(step):
    pair = Twins(module(), step=(step, (torch.ones(2), True, 1.0)))
    pair.call("step", torch.randn(2), True, 4.0)
    pair.call("step", torch.randn(2), False, 1.0)


def test_a_number_that_decides_the_structure_of_the_result_stays_free():
    def step(s, x, both, gain):
        return (x, x * gain) if both else x

    pair = Twins(module(), step=(step, (torch.ones(2), True, 1.0)))
    pair.call("step", torch.randn(2), True, 4.0)
    pair.call("step", torch.randn(2), False, 1.0)


def test_a_number_stays_free_though_its_example_does_not_suit_every_size():
    def step(s, x, j):
        n = x.shape[0]
        x.split(2)[0].mul_(s.total[0, n - 1])
        s.total[:, j % 3 : j % 3 + n] += s.gain[:, :n]

    declared = (step, (torch.ones(2, 4), 2), ({0: Dim("n", max=4)}, None))
    pair = Twins(module(total=torch.randn(4, 4), gain=torch.randn(4, 4)), step=declared)
    for length, j in [(1, 2), (2, 1), (3, 4), (4, 0)]:
        pair.call("step", torch.randn(length, 4), j)


def test_a_size_of_one_works_where_zero_does_not():
    def read(s, x):
        return x[:1].expand(5, 2) + x.unbind()[-1]

    pair = Twins(module(), read=(read, (torch.ones(2, 2),), ({0: Dim("n", max=3)},)))
    for length in (1, 2, 3):
        pair.call("read", torch.randn(length, 2))
    pair.refuse("read", torch.ones(0, 2), match="n=1..3")


def test_a_slice_that_proves_to_have_one_row_broadcasts_to_none():
    def read(s, x):
        return s.rows[-2 : -2 + x.shape[0]] + s.rows[2:2]

    pair = Twins(
        module(rows=torch.randn(4, 4)), read=(read, (torch.ones(2),), ({0: Dim("n", max=4)},))
    )
    for length in range(5):
        pair.call("read", torch.ones(length))


@pytest.mark.parametrize("backend", BACKENDS)
def test_code_may_branch_on_a_dynamic_size(backend):
    def step(s, x):
        if x.shape[0] == 0:
            return s.total - 1
        s.total += x.mean(0) if x.shape[0] > 3 else x[-1]
        return s.total * len(x.shape)

    declared = (step, (torch.ones(2, 3),), ({0: Dim("n", max=9)},))
    pair = Twins(module(total=torch.zeros(3)), backend, step=declared)
    for rows in (0, 1, 3, 4, 9):
        pair.call("step", torch.randn(rows, 3))


@pytest.mark.parametrize("activation", [lambda x: F.relu(x, inplace=True), F.elu_])
def test_an_activation_in_place_changes_the_argument_and_adds_no_output(activation):
    declared = (
        lambda s, x: (activation(x) * 2, x.sum()),
        (torch.ones(3, 4),),
        ({0: Dim("n", max=5)},),
    )
    pair = Twins(module(), step=declared)
    pair.call("step", torch.randn(2, 4))
    pair.call("step", torch.randn(4, 5).T)
    assert len(pair.plan("step").outputs) == 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_aliases_see_each_others_writes(backend):
    def step(s, x):
        s.matrix.diagonal().add_(x)
        s.row.mul_(2)
        s.same.T[1] = s.column + 1
        s.matrix.view(-1)[::4] -= x
        return s.same.sum(0) + s.column

    matrix = torch.randn(3, 3)
    model = module(matrix=matrix, same=matrix, row=matrix[1], column=matrix[:, 2])
    pair = Twins(model, backend, step=(step, (torch.ones(3),)))
    for _ in range(3):
        pair.call("step", torch.randn(3))


@pytest.mark.parametrize(
    "name", ["x", "input", "self", "add", "b_x", "forward", "type", "é", "a b"]
)
def test_any_name_works_for_a_buffer(name, tmp_path):
    builder = multientry.Builder()
    builder.buffer(name, torch.ones(2))
    builder.method(lambda s, x: getattr(s, name).add_(x), example=(torch.ones(2),), name="step")
    session = loaded(builder, tmp_path)
    session.step(x=torch.ones(2))
    assert session.state[name].tolist() == [2, 2]


def test_a_model_in_training_updates_its_statistics():
    model = module(norm=nn.BatchNorm1d(3)).train()
    pair = Twins(model, step=(lambda s, x: s.norm(x), (torch.randn(4, 3),)))
    for _ in range(2):
        pair.call("step", torch.randn(4, 3))
    assert pair.session.state["norm.num_batches_tracked"] == 2


def test_shared_tensors_are_state_even_if_no_method_writes_them(tmp_path):
    builder = multientry.Builder(module(layer=nn.Linear(2, 2, bias=False)))
    builder.share("layer.*")
    builder.method(lambda s, x: s.layer(x), example=(torch.ones(1, 2),), name="apply")
    session = loaded(builder, tmp_path)
    session.state["layer.weight"] = 3 * torch.eye(2)
    assert session.apply(torch.ones(1, 2)).tolist() == [[3, 3]]


def test_a_check_and_an_assert_hold_in_the_file():
    def step(s, count, x):
        s.total += 1
        torch._check(count < 5, lambda: "too many")
        assert x.sum() > 0
        return s.total * (10 // count)

    pair = Twins(module(total=torch.zeros(2)), step=(step, (1, torch.ones(2))))
    pair.refuse("step", 5, torch.ones(2), match="too many")
    pair.refuse("step", 1, -torch.ones(2))
    pair.refuse("step", 0, torch.ones(2), match="ZeroDivisionError")
    pair.call("step", -3, torch.ones(2))


@pytest.mark.parametrize(
    ("default", "example"), [(0.5, 2), (torch.ones(1) * 1j, torch.ones(1) * 1j)]
)
def test_a_default_that_the_file_cannot_take_has_to_be_passed(default, example):
    pair = Twins(module(), step=(lambda s, gain=default: gain * 2, (example,)))
    pair.call("step", example)
    assert "gain:" in repr(pair.session) and "=" not in repr(pair.session)


def test_state_can_be_read_as_a_list_of_numbers():
    def step(s, x):
        (row, column), _ = s.places.tolist()
        s.places += 1
        return x[row, column] + 1

    pair = Twins(module(places=torch.tensor([[0, 1], [2, 3]])), step=(step, (torch.ones(3, 3),)))
    pair.call("step", torch.randn(3, 3))
    pair.call("step", torch.randn(3, 3))
    pair.refuse("step", torch.randn(3, 3))


@pytest.mark.parametrize("derivative", [torch.func.jacrev, torch.func.grad])
def test_a_filter_may_take_a_derivative_with_torch_func(derivative):
    def step(s, x):
        s.guess -= 0.1 * derivative(lambda guess: (guess.sin() * x).sum())(s.guess)

    pair = Twins(module(guess=torch.randn(3)), step=(step, (torch.ones(3),)))
    pair.call("step", torch.randn(3))
    pair.call("step", torch.randn(3))


@dataclasses.dataclass(frozen=True)
class Frame:
    samples: torch.Tensor
    gain: float


class Bag:
    def __init__(self, *items):
        self.items = items


pytree.register_pytree_node(Bag, lambda bag: (list(bag.items), None), lambda items, _: Bag(*items))


def test_dataclasses_and_other_pytrees_are_arguments_and_results(tmp_path):
    builder = multientry.Builder()
    example = (Frame(torch.ones(3), 1.0), Bag(torch.ones(1), 2))

    @builder.method(example=example, dynamic_shapes=([{0: Dim("n", max=8)}, None], None))
    def step(s, frame, bag):
        return Frame(frame.samples * frame.gain + bag.items[0], 0.5), Bag(bag.items[1] + 1)

    builder.export().save(tmp_path / "a.pte")
    session = multientry.load(tmp_path / "a.pte")
    frame, (count,) = session.step(Frame(torch.ones(2), 3.0), Bag(torch.ones(1), 6))
    assert (frame.samples.tolist(), frame.gain, count) == ([4, 4], 0.5, 7)
    multientry.verify(builder, tmp_path / "a.pte", sequences=1)
    with pytest.raises(multientry.Error, match="Argument frame of step is a value of type Bag"):
        session.step(Bag(1), Bag(torch.ones(1), 6))


def test_an_export_keeps_no_weight_alive():
    model = nn.Linear(4, 4)
    storage = StorageWeakRef(model.weight.untyped_storage())
    builder = multientry.Builder(model)
    builder.method(model, example=(torch.ones(2, 4),), dynamic_shapes=({0: Dim("n", max=8)},))
    builder.export()
    del model, builder
    gc.collect()
    assert storage.expired()
