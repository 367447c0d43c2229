"""The line that a mismatch names, for a fault in each place where one can lie."""

import pickle

import pytest
import torch
from attrs import evolve
from session_programs import saved
from tiny_models import tiny
from torch import nn
from torch.export import Dim
from twins import BACKENDS, module

import multientry
from multientry.lowering.ir.observers import observing
from multientry.lowering.ir.writer import rewrite
from multientry.verification import Mismatch, locating, steps

aten = torch.ops.aten
KNOWN = '"Where a file may differ from eager" in docs/operators.md'


def declared(step, *example, model=None, shapes=None):
    builder = multientry.Builder(model or module(total=torch.zeros(4)))
    builder.method(step, example=example or (torch.ones(4),), dynamic_shapes=shapes, name="step")
    return builder


@pytest.fixture
def mismatch(tmp_path):
    def mismatch(builder, exported=None, backend="xnnpack", **options):
        path = saved(exported or builder, tmp_path / "a.pte", backend)
        with pytest.raises(Mismatch) as raised:
            multientry.verify(builder, path, **options)
        assert raised.value.line in str(raised.value)
        return raised.value

    return mismatch


def source(found):
    return found.line.partition(": ")[2]


def broken(stage, op=aten.sinh.default, instead=aten.cosh.default):
    """While this is active, a stage of every export swaps one operator for another."""

    def swap(writer, node):
        return writer.add(evolve(node, op=instead)).results if node.op is op else None

    return observing(lambda now, function: rewrite(function, swap) if now == stage else None)


def straight(s, x):
    y = x * 2
    y = y.sinh() + 3
    s.total += y.sqrt()
    return y / 3


def in_a_branch(s, x):
    def taken(y):
        y = y.sinh() + 3
        return y * 2

    return torch.cond(x.sum() > 0, taken, lambda y: y - 1, (x / 2,)) + x.shape[0]


def in_a_loop(s, x):
    def turn(n, y):
        y = y * (n == 2)
        y = y.sinh() + 3
        return n + 1, y / 2

    return torch.while_loop(lambda n, y: n < 3, turn, (torch.tensor(0), x))[1] * 3


@pytest.mark.parametrize(
    ("stage", "text"),
    [("capture", "The traced graph"), ("folding", "The pass 'folding'"), ("kernels", "A kernel")],
)
def test_the_line_and_the_stage_of_a_fault_are_named(mismatch, stage, text):
    with broken(stage):
        found = mismatch(declared(straight))
    assert (found.method, source(found)) == ("step", "y = y.sinh() + 3")
    assert text in found.cause
    assert KNOWN not in str(found)
    copy = pickle.loads(pickle.dumps(found))
    assert (str(copy), copy.line, copy.where) == (str(found), found.line, "buffer total")


@pytest.mark.parametrize("stage", ["folding", "kernels"])
@pytest.mark.parametrize("step", [in_a_branch, in_a_loop])
def test_a_fault_is_found_inside_a_block_with_dynamic_sizes(mismatch, step, stage):
    with broken(stage):
        found = mismatch(declared(step, shapes=({0: Dim("n", min=2, max=9)},)))
    assert source(found) == "y = y.sinh() + 3", str(found)


def test_a_difference_that_reaches_no_wrong_value_is_not_blamed(mismatch):
    def step(s, x):
        harmless = x.sinh()
        s.total += harmless * 0
        harmful = (x * 2).sinh()
        return harmful + 1

    with broken("kernels"):
        assert source(mismatch(declared(step))) == "harmful = (x * 2).sinh()"


def test_a_fault_is_found_deep_in_a_language_model(mismatch):
    with broken("kernels", aten.argmax.default, aten.argmin.default):
        model = tiny("llama")
        model.model.layers[1].mlp.act_fn = Shifted()
        found = mismatch(multientry.recipes.causal_lm(model, max_length=32))
    assert source(found) == "shift = x.argmax(-1, keepdim=True)"


class Shifted(nn.Module):
    def forward(self, x):
        shift = x.argmax(-1, keepdim=True)
        return x + shift


def test_a_delegate_that_differs_is_found_among_the_lines_that_it_holds(mismatch):
    """XNNPACK takes subnormal numbers for zero."""

    def step(s, x):
        y = x.abs() + x.abs()
        y = y * 1e-20 * 1e-20 * 1e30 * 1e10
        return y.sqrt() + x

    found = mismatch(declared(step, torch.ones(4096)))
    assert source(found) == "y = y * 1e-20 * 1e-20 * 1e30 * 1e10"


@pytest.mark.filterwarnings("ignore:.*Overriding a previously registered kernel")
def test_a_custom_operator_whose_kernel_differs_is_found(mismatch):
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401

    def step(s, row):
        row = row * 2
        torch.ops.llama.update_cache(row, s.cache, 1)
        return s.cache.sum()

    def adds(row, cache, position):
        cache[:, position : position + 1] += row
        return row.new_empty(1)

    builder = declared(step, torch.ones(1, 1, 2, 4), model=module(cache=torch.zeros(1, 4, 2, 4)))
    with torch.library._scoped_library("llama", "IMPL") as library:
        library.impl("update_cache", adds, "CPU")
        found = mismatch(builder)
    assert len(found.calls) == 2
    assert source(found) == "torch.ops.llama.update_cache(row, s.cache, 1)"


def test_a_cast_out_of_range_points_to_the_manual(mismatch):
    """Processors differ in what they give, so here the cast is made to saturate."""

    def step(s, x):
        y = x * 1e12
        y = y.to(torch.int16)
        return y + 1

    def saturate(writer, node):
        if node.op is aten._to_copy.default and node.result.dtype == torch.int16:
            return [writer.full(node.result.shape, 12345, torch.int16)]

    with observing(lambda now, f: rewrite(f, saturate) if now == "kernels" else None):
        found = mismatch(declared(step))
    assert source(found) == "y = y.to(torch.int16)"
    assert "Clamp it first" in found.remedy
    assert KNOWN in found.remedy


def test_a_nan_that_disappears_points_to_the_manual(mismatch):
    """Attention skips the masked end of a cache, where eager multiplies NaN by zero."""

    def step(s, x):
        s.cache[0, 0], s.cache[0, 40] = x, x * torch.nan
        mask = (torch.arange(64) < s.filled)[None]
        s.filled.clamp_(min=1)
        return nn.functional.scaled_dot_product_attention(x[None, None], s.keys, s.cache, mask)

    cache = torch.zeros(1, 64, 4)
    model = module(keys=torch.ones(1, 64, 4), cache=cache, filled=torch.tensor(1))
    found = mismatch(declared(step, model=model))
    assert "scaled_dot_product_attention" in found.line
    assert KNOWN in found.remedy


def exported_branch(s, x):
    y = x + 1
    if torch.compiler.is_compiling():
        y = y * 2
    return y.sin()


def eager_branch(s, x):
    y = x + 1
    if not torch.compiler.is_compiling():
        y = y * 2
    return y.sin()


@pytest.mark.parametrize("step", [exported_branch, eager_branch])
def test_a_line_that_runs_on_one_side_alone_is_found(mismatch, step):
    found = mismatch(declared(step))
    assert source(found) == "y = y * 2"
    assert "The traced graph" in found.cause


@pytest.mark.parametrize("backend", BACKENDS)
def test_other_weights_are_named_at_the_line_that_first_reads_them(mismatch, backend):
    def step(s, x):
        x = s.first(x).relu()
        x = s.second(x)
        return x.tanh()

    builders = []
    for change in (0, 1):
        torch.manual_seed(0)
        model = module(first=nn.Linear(4, 4), second=nn.Linear(4, 4))
        model.second.weight.data += change
        builders.append(declared(step, torch.ones(2, 4), model=model))
    found = mismatch(*builders, backend)
    assert source(found) == "x = s.second(x)"
    assert "other code or weights" in found.cause
    assert "second.weight" in found.cause


def test_other_code_is_named_where_the_difference_first_shows(mismatch):
    def new(s, x):
        s.total += x
        y = x.sin()
        return y, x.exp()

    found = mismatch(declared(new), declared(lambda s, x: (s.total.add_(x), x.cos(), x.exp())[1:]))
    assert (source(found), found.remedy) == ("y = x.sin()", "Export it again.")


@pytest.mark.parametrize(
    ("owner", "limit", "text"),
    [
        (locating, "MODEL_BYTES", "the model takes more"),
        (steps, "INTERMEDIATE_BYTES", "one call computes more"),
        (steps, "SECONDS", "it took more"),
    ],
)
def test_the_search_stops_at_its_limits(mismatch, monkeypatch, owner, limit, text):
    monkeypatch.setattr(owner, limit, 0)
    found = mismatch(declared(straight), declared(lambda s, x: s.total.add_(x) + 0))
    assert (found.where, found.line) == ("buffer total", "")
    assert text in found.cause


def test_a_search_that_fails_does_not_hide_the_mismatch(mismatch):
    found = mismatch(declared(lambda s, x: x + x.numpy().sum()), declared(lambda s, x: x + 0))
    assert (found.where, len(found.calls)) == ("result", 1)
    assert "The search for the line stopped" in found.cause


def test_the_search_leaves_the_model_as_it_was(mismatch):
    model = module(total=torch.zeros(4))
    total, random_state = model.total, torch.get_rng_state()
    with broken("capture"):
        mismatch(declared(straight, model=model))
    assert model.total is total
    assert not total.any()
    assert torch.equal(torch.get_rng_state(), random_state)
