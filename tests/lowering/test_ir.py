"""The printer, the verifier and the interpreter."""

import copy

import pytest
import sympy
import torch
import torch.nn.functional as F
from attrs import evolve
from torch import nn
from torch.export import Dim
from twins import Twins, assert_same, fresh, module

import multientry
from multientry.lowering.ir.graph import Body, Function, Node, Op, Value
from multientry.lowering.ir.interpreter import interpret, resolved
from multientry.lowering.ir.observers import observing
from multientry.lowering.ir.printer import function_text
from multientry.lowering.ir.sizes import Ranges
from multientry.lowering.ir.verifier import InvalidGraph, verify_graph
from multientry.lowering.ir.writer import constant
from multientry.state.manifest import Check

aten = torch.ops.aten


def graphs_of(model, method, *example, shapes=None, **options):
    """The method's graph after each stage before partitioning."""
    graphs, builder = {}, multientry.Builder(model)
    builder.method(method, example=example, dynamic_shapes=shapes, name="step")

    def keep(stage, function):
        if function.name == "step":
            graphs[stage] = function

    with observing(keep):
        builder.export(**options)
    return {stage: graphs[stage] for stage in list(graphs)[: list(graphs).index("partition")]}


def branches(s, x):
    return torch.cond(x.sum() > 0, lambda: x @ s.weight, lambda: x[:, :2] - s.count)


def loops(s, x):
    steps = lambda n, y: (n + 1, y * 2 + s.count)  # noqa: E731
    return torch.while_loop(lambda n, y: n < x.shape[0], steps, (torch.tensor(0), x))[1]


def attends(s, x):
    s.cache.index_copy_(0, s.count + torch.arange(x.shape[0]), x)
    s.count += x.shape[0]
    mask = torch.arange(64) < s.count
    return F.scaled_dot_product_attention(x[None], s.cache[None], s.cache[None], mask[None])


def swaps(s, x):
    before = s.cache[:2].clone()
    s.cache[:2], s.weight[:] = s.weight.T.clone(), before.T
    x.mul_(2)
    return before


def counts(s, x):
    return x[x > 0].cumsum(0) * (x.sum().item() / 2) + x.shape[0] // 2


@pytest.mark.parametrize("method", [branches, loops, attends, swaps, counts])
def test_the_interpreter_follows_eager_after_every_stage(method):
    model = module(cache=torch.randn(64, 4), weight=torch.randn(4, 2), count=torch.tensor(1))
    graphs = graphs_of(model, method, torch.ones(3, 4), shapes=({0: Dim("n", max=8)},))
    for function in graphs.values():
        eager, state = copy.deepcopy(model), fresh(model.state_dict())
        for x in (torch.rand(1, 4), -torch.rand(5, 4), torch.randn(8, 4)):
            ours, theirs = x.clone(), x.clone()
            (result,) = interpret(function, [ours], state)
            assert_same((result, ours, state), (method(eager, theirs), theirs, eager.state_dict()))


@pytest.mark.parametrize(("index", "line"), [(9, "s.cache[index] = 1"), (3, "torch._check(")])
def test_a_failed_check_stops_the_interpreter_before_any_write(index, line):
    def step(s, index):
        s.cache[index] = 1
        torch._check(index.item() != 3)

    state = {"cache": torch.zeros(4)}
    function = graphs_of(module(**state), step, torch.tensor([1]))["capture"]
    with pytest.raises(multientry.Error, match="step refused the call") as raised:
        interpret(function, [torch.tensor([index])], state)
    assert line in raised.value.line
    assert not state["cache"].any()


@torch.library.custom_op("test_ir::take_half", mutates_args=["x"])
def take_half(x: torch.Tensor) -> torch.Tensor:
    return x.div_(2).clone()


take_half.register_fake(torch.empty_like)


def test_an_operator_that_writes_leaves_the_earlier_version_as_it_was():
    def step(s):
        before = s.total.clone()
        return take_half(s.total) + before

    state = {"total": torch.full((2,), 4.0)}
    (result,) = interpret(graphs_of(module(**state), step)["capture"], [], state)
    assert (result.tolist(), state["total"].tolist()) == ([6, 6], [2, 2])


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_the_interpreter_rounds_a_quantised_layer_as_the_runtime_does(scheme, tmp_path):
    model, x = nn.Linear(64, 8), torch.randn(3, 64)
    *_, function = graphs_of(model, model.forward, x, quantize=scheme).values()
    assert not torch.equal(interpret(function, [x], {})[0], model(x))
    builder = multientry.Builder(model)
    builder.method(model.forward, example=(x,))
    builder.export(quantize=scheme).save(tmp_path / "a.pte")
    assert_same(interpret(function, [x], {})[0], multientry.load(tmp_path / "a.pte").forward(x))


def test_a_comparison_with_nan_is_false():
    number = sympy.Dummy()
    conditions = (number > 0, sympy.Eq(number, 1) | (number <= 0))
    assert resolved(conditions, {number: torch.nan}) == (False, False)


def floats(*shape, **more):
    return Value(torch.float32, shape, **more)


X, Y, Z, STATE = floats(2, 3), floats(2, 3), floats(2, 3), floats(2, 3, names=("total",))
FLAG, N = Value(torch.bool, ()), sympy.Dummy(integer=True)


def function_of(*nodes, results=()):
    return Function("step", Body(nodes, results, (X, FLAG)), Ranges())


def sin(x, result):
    return Node(aten.sin.default, (x,), (result,), "model.py:7: y = x.sin()")


def cond(first, second, result=Z, condition=FLAG):
    return Node(Op.COND, (condition,), (result,), blocks=(first, second))


def loop(*nodes, gives, start=X, carried=Y, result=Z):
    return Node(Op.LOOP, (FLAG, start), (result,), blocks=(Body(nodes, gives, (carried,)),))


SINE, SAME, SIZE = Body((sin(X, Y),), (Y,)), Body((), (X,)), Node(Op.SIZE, (X, 0), (N,))
BROKEN = {
    "%2 is used where it is not defined": [sin(floats(2, 3), Y)],
    "is used where it is not defined": [sin(Y, Z), sin(X, Y)],
    "%2 is used where": [cond(SINE, SAME), sin(Y, floats(2, 3))],
    "%2 is used": [cond(SINE, Body((), (Y,)))],
    "%2 is defined twice": [sin(X, Y), sin(X, Y)],
    "is defined twice": [sin(X, Y), cond(SINE, SAME)],
    "n0 is defined twice": [SIZE, SIZE],
    "n0 is used where": [cond(Body((SIZE,), (X,)), SAME), Node(Op.LET, (N + 1,), (sympy.Dummy(),))],
    "n0 is used": [sin(X, dynamic := floats(N, 3)), sin(dynamic, Y)],
    "another dtype or shape": [sin(evolve(constant(torch.ones(5)), shape=(2, 3)), Y)],
    "changes the number of elements": [Node(Op.VIEW, (X, (5,)), (floats(5),))],
    "the shape must be [6]": [Node(Op.VIEW, (X, (6,)), (Y,))],
    "must have dtype torch.float32": [Node(Op.VIEW, (X, (6,)), (Value(torch.int32, (6,)),))],
    "reads outside": [Node(Op.TAKE, (X, (2,), (3,), 3), (floats(2),))],
    "inner sizes": [Node(Op.MATMUL, (X, X, False, None), (Y,))],
    "does not broadcast": [Node(Op.MATMUL, (X, X, True, X), (floats(2, 2),))],
    "the shape must be [2, 3]": [Node(Op.ATTENTION, (X, X, X, None, 1.0), (floats(2, 2),))],
    "no such dimension": [Node(Op.SIZE, (X, 2), (N,))],
    "must have one element": [Node(Op.ITEM, (X,), (N,))],
    "must be a symbol": [Node(Op.LET, (1,), (Y,))],
    "is no condition": [Node(Op.ASSERT, (1.5,), check=Check("", ""))],
    "is not one bool": [cond(SAME, SAME, condition=X)],
    "1 values must be passed on": [cond(SAME, Body((), (X, X)))],
    "the shape must be [3, 2]": [cond(SAME, SAME, floats(3, 2))],
    "%1 must have dtype": [loop(gives=(FLAG, FLAG))],
    "%3 is not one bool": [loop(gives=(Y, Y))],
    "inside a block": [cond(Body((Node(Op.STORE, (STATE, X)),), (X,)), SAME)],
    "neither state nor an argument": [sin(X, Y), Node(Op.STORE, (Y, X))],
    "@total is stored to twice": [Node(Op.STORE, (STATE, X))] * 2,
    "not those of its operator": [Node(Op.VIEW, (X,), (Y,))],
    "an argument is not IR": [Node(aten.cat.default, ([X, X],), (floats(4, 3),))],
    "the shape must be [2, 3].": [evolve(sin(X, floats(6)), overwrites=(0,))],
}


@pytest.mark.parametrize("message", BROKEN)
def test_the_verifier_names_what_is_broken(message):
    with pytest.raises(InvalidGraph, match="after the stage 'folding'") as raised:
        verify_graph("folding", function_of(*BROKEN[message]))
    assert message in raised.value.cause


def test_a_block_may_define_what_another_block_or_a_later_node_defines():
    """The loop doubles the rows that it carries, and reads their number inside and after it."""
    carried, result, again = floats(N, 3), floats(N, 3), Value(torch.bool, ())
    doubled, counted = floats(2 * N, 3), Body((SIZE,), (X,))
    turn = (
        Node(Op.SIZE, (carried, 0), (N,)),
        Node(aten.cat.default, ((carried, carried),), (doubled,)),
        Node(aten.full.default, ((), N < 8), (again,)),
    )
    function = function_of(
        cond(counted, counted),
        loop(*turn, gives=(again, doubled), start=Z, carried=carried, result=result),
        Node(Op.SIZE, (result, 0), (N,)),
        results=(N,),
    )
    verify_graph("capture", function)
    for flag, rows in ((True, 16), (False, 2)):
        assert interpret(function, [torch.ones(2, 3), torch.tensor(flag)], {}) == [rows]


def test_every_export_in_the_tests_is_verified(monkeypatch):
    def backwards(function):
        return evolve(function, body=evolve(function.body, nodes=function.body.nodes[::-1]))

    monkeypatch.setattr("multientry.lowering.pipeline.schedule", backwards)
    with pytest.raises(InvalidGraph, match="'schedule'") as raised:
        Twins(module(), step=(lambda s, x: x.sin().cos(), (torch.ones(2),)))
    assert "x.sin().cos()" in raised.value.line


def test_a_graph_prints_with_its_source_lines_and_blocks():
    scaled = Node(aten.mul.Tensor, (Z, constant(torch.tensor(2.0))), (floats(2, 3),), "a\x1b[2J")
    function = function_of(cond(SINE, SAME), scaled, Node(Op.STORE, (STATE, Z)), results=(Z,))
    assert function_text(function).splitlines() == [
        "method step(%0: float32[2, 3], %1: bool[]):",
        "  state @total: float32[2, 3]",
        "  %3: float32[2, 3] = cond(%1)",
        "  then:",
        "    # model.py:7: y = x.sin()",
        "    %4: float32[2, 3] = aten.sin(%0)",
        "    yield %4",
        "  else:",
        "    yield %0",
        "  # a\\x1b[2J",
        "  %5: float32[2, 3] = aten.mul.Tensor(%3, float32(2.0))",
        "  store(@total, %3)",
        "  return %3",
    ]


def test_one_variable_dumps_the_graph_after_each_stage(tmp_path, monkeypatch):
    monkeypatch.setenv("MULTIENTRY_DUMP", str(tmp_path / "the graphs"))
    model = module(cache=torch.randn(64, 4), count=torch.tensor(1))
    graphs = graphs_of(model, attends, torch.ones(3, 4), shapes=({0: Dim("n", max=8)},))
    dumps = [path.read_text() for path in sorted(tmp_path.glob("the graphs/step.*.txt"))]
    assert dumps[: len(graphs)] == list(map(function_text, graphs.values()))
    assert "s.count += x.shape[0]" in dumps[0]
    assert "delegate(<XnnpackBackend" in dumps[-1]

    (tmp_path / "file").touch()
    monkeypatch.setenv("MULTIENTRY_DUMP", str(tmp_path / "file"))
    with pytest.raises(multientry.Error, match="Set MULTIENTRY_DUMP to another folder"):
        graphs_of(model, attends, torch.ones(3, 4))
