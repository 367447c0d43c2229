"""Bad input gets an error that names the method, the buffer, the line and the remedy."""

import os

import pytest
import torch
from torch import nn
from torch.export import Dim
from twins import Twins, module

import multientry
from multientry.state import limits


def refusal(step, example=(), shared=None, **options):
    model = module(cache=module(keys=torch.zeros(4)), total=torch.zeros(4), calls=0)
    builder = multientry.Builder(model)
    with pytest.raises(multientry.Error) as caught:
        if shared:
            builder.share(shared)
        builder.method(step, example=example, **options)
        builder.export()
    assert (model.calls, model.total.tolist()) == (0, [0] * 4)
    return str(caught.value)


def test_a_write_to_undeclared_state():
    def step(s):
        s.total += 1
        s.cache.keys[0] = 1

    first, line, remedy = refusal(step, shared="total").splitlines()
    assert first == "step writes cache.keys, which is not declared as state."
    assert line.startswith("  at test_refusals.py:") and line.endswith("s.cache.keys[0] = 1")
    assert remedy == 'Add "cache.keys" to builder.share(...), or write to a copy.'


def leaves_torch(s, x):
    return x.numpy()


def differentiates(s, x):
    return torch.autograd.grad(x.sum(), x)


def draws_noise(s, x):
    return x + torch.randn(4)


def misfits(s, x):
    return x @ torch.ones(3, 3)


def smears(s, x):
    s.total[1:] += s.total[:-1]


def needs_a_kernel(s, x):
    return torch.linalg.eigvals(x.view(2, 2))


@pytest.mark.parametrize(
    ("step", "cause", "line"),
    [
        (leaves_torch, "Tensor.numpy", "x.numpy()"),
        (differentiates, "takes a gradient", "autograd.grad"),
        (draws_noise, "random numbers", "torch.randn(4)"),
        (misfits, "fails on its example", "x @ torch.ones"),
        (smears, "has yet to read", "s.total[1:] +="),
        (needs_a_kernel, "no kernel for aten.", "eigvals"),
    ],
)
def test_code_that_a_file_cannot_follow(step, cause, line):
    first, *_, place, remedy = refusal(step, (torch.ones(4),)).splitlines()
    assert step.__name__ in first and cause in first
    assert place.startswith("  at test_refusals.py:") and line in place
    assert remedy.endswith(".")


def takes_one(s, x):
    return x + s.total


@pytest.mark.parametrize(
    ("example", "shapes", "message"),
    [
        ((), None, "The example does not fit takes_one"),
        (torch.ones(4), None, r"example=(x,)"),
        ((object(),), None, "holds a object"),
        ((torch.ones(4),), ({0: Dim("n", max=3)},), "n is 4 there"),
        ((torch.ones(4),), ({3: Dim("n", max=8)},), "does not fit dynamic_shapes at x"),
        ((torch.ones(4),), {"y": None}, "do not fit its arguments (x)"),
        ((torch.ones(4, 4),), ({0: Dim("n")},), "no upper bound"),
    ],
)
def test_an_example_that_does_not_fit(example, shapes, message):
    assert message in refusal(takes_one, example, dynamic_shapes=shapes)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda b: b.buffer("count", torch.ones(1)), "already a buffer named 'count'"),
        (lambda b: b.buffer("weight", torch.ones(1)), "already has an attribute 'weight'"),
        (lambda b: b.buffer("a.b", torch.ones(1)), "no dot"),
        (lambda b: b.buffer("long", torch.zeros(1).expand(2**40)), "2,147,483,647 elements"),
        (lambda b: b.buffer("wide", torch.zeros(1).cdouble().expand(2**30)), "17,179,869,184"),
        (lambda b: b.buffer("other", 3), "Pass a tensor"),
        (lambda b: b.constant("reset", 1), "already a method named 'reset'"),
        (lambda b: b.reset("reset_state"), "reserved"),
        (lambda b: b.constant("multientry_x", 1), "reserved"),
        (lambda b: b.method(lambda s: None), "lambda has no name"),
        (lambda b: b.reset("clear", only=5), "not a int"),
        (lambda b: b.share("cache.*"), "matches no tensor"),
        (lambda b: (b.reset("clear", only="nothing"), b.export()), "matches no state"),
        (lambda b: b.export(state="mine"), "not a layout"),
    ],
)
def test_a_bad_declaration(declare, message):
    builder = multientry.Builder(nn.Linear(2, 2))
    builder.buffer("count", torch.zeros(1))
    builder.reset()
    with pytest.raises(multientry.Error, match=message):
        declare(builder)


def test_a_builder_with_no_method():
    with pytest.raises(multientry.Error, match="no method"):
        multientry.Builder().export()


def test_nesting_past_the_limit():
    nested = torch.ones(1)
    for _ in range(limits.NESTING + 1):
        nested = [nested]
    assert "nested more than" in refusal(takes_one, (nested,))


def test_sharing_that_an_assignment_makes_and_a_write_would_show():
    builder = multientry.Builder(module(now=torch.zeros(2), before=torch.zeros(2)))

    @builder.method
    def remember(s):
        s.before = s.now

    @builder.method
    def bump(s):
        s.now.add_(1)

    with pytest.raises(multientry.Error, match=r"bump writes now in place(.|\n)*clone"):
        builder.export()


def assigned_and_used(assign, use):
    def keep(s, x):
        s.rows = assign(x)

    def swap(s):
        s.rows, s.spare = s.spare, s.rows

    model = module(rows=torch.zeros(3, 3), spare=torch.zeros(3, 3))
    return Twins(model, keep=(keep, (torch.ones(5, 5),)), swap=swap, use=use)


@pytest.mark.parametrize(
    "assign", [lambda x: x[0, :3].expand(3, 3), lambda x: (x[0] + 1).unfold(0, 3, 1)]
)
@pytest.mark.parametrize("name", ["rows", "spare"])
def test_a_write_in_place_to_a_buffer_that_was_assigned_repeated_elements(assign, name):
    with pytest.raises(multientry.Error, match=r"the elements of rows can share(.|\n)*clone"):
        assigned_and_used(assign, lambda s: getattr(s, name)[0].add_(1))


def reads_after_a_write(s):
    flat = s.rows.flatten()[1:]
    s.rows.add_(1)
    return flat


@pytest.mark.parametrize("assign", [lambda x: x[:3, :3].clone().T, lambda x: (x + 1)[:3, 2:]])
@pytest.mark.parametrize(
    "use",
    [
        lambda s: s.rows.reshape(-1).zero_(),
        lambda s: s.spare.contiguous()[0].add_(1),
        reads_after_a_write,
    ],
)
def test_a_write_that_shows_whether_a_reshape_copies(assign, use):
    with pytest.raises(multientry.Error, match=r"use reshapes (rows|spare)(.|\n)*contiguous"):
        assigned_and_used(assign, use)


@pytest.mark.parametrize(
    ("assign", "use"),
    [
        (lambda x: x[0, :3].expand(3, 3), lambda s: s.rows.reshape(-1) * 2),
        (lambda x: x[0, :3].expand(3, 3).clone(), lambda s: s.rows[0].add_(1)),
        (lambda x: (x + 1)[:3, 2:], lambda s: s.rows.contiguous().sum() + s.rows.add_(1)),
        (lambda x: (x + 1)[:3, 2:].contiguous(), reads_after_a_write),
        (lambda x: (x + 1)[::2, ::2], lambda s: s.rows[0].add_(1)),
    ],
)
def test_an_assignment_whose_strides_no_write_shows_is_kept(assign, use):
    pair = assigned_and_used(assign, use)
    for _ in range(2):
        pair.call("keep", torch.randn(5, 5))
        pair.call("use")
        pair.call("swap")


def test_a_failed_save_leaves_the_earlier_file_whole(tmp_path):
    resource = pytest.importorskip("resource")
    builder = multientry.Builder()
    builder.constant("table", torch.randn(2**18))
    program, path = builder.export(), tmp_path / "model.pte"
    path.write_bytes(b"earlier")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, before[1]))
    try:
        with pytest.raises(multientry.Error, match="Cannot write"):
            program.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [
        ("model.pte", b"earlier")
    ]


def test_a_save_keeps_a_files_permissions_and_replaces_no_pipe(tmp_path):
    builder = multientry.Builder()
    builder.constant("answer", 42)
    program, private, pipe = builder.export(), tmp_path / "private.pte", tmp_path / "pipe"
    private.touch(0o600)
    program.save(private)
    assert private.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe)
    with pytest.raises(multientry.Error, match="a device or a pipe"):
        program.save(pipe)
    assert pipe.is_fifo()


@pytest.mark.parametrize("text", [lambda x: f"{x.sum().item()}", str])
def test_text_that_shows_a_value_known_only_at_run_time(text):
    found = refusal(
        lambda s, x: text(x), (torch.ones(2),), name="step", dynamic_shapes=({0: Dim("n", max=4)},)
    )
    assert found.startswith("step depends on text that is made from a value")


def test_a_layer_that_has_no_weights():
    with pytest.raises(multientry.Error, match="a lazy layer"):
        multientry.Builder(module(inner=nn.LazyLinear(2)))


def test_a_dim_past_the_limit():
    shapes = ({0: Dim("n", max=2**31)},)
    assert "the limit is 2,147,483,647" in refusal(
        takes_one, (torch.ones(4),), dynamic_shapes=shapes
    )


def test_an_oversized_tensor_is_refused_before_it_is_copied():
    huge = torch.zeros(1).expand(2**40)
    with pytest.raises(multientry.Error, match="more than 2,147,483,647 elements"):
        Twins(module(), step=(lambda s, x: x + huge[:1], (torch.ones(1),)))
