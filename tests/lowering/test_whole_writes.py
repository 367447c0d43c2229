"""Updates of a whole buffer go straight into it, and only where that is safe."""

import json
from importlib.resources import files

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader
from executorch.exir._serialize._flatbuffer import _flatc_decompile
from executorch.exir._serialize._program import deserialize_pte_binary
from twins import BACKENDS, Twins, module

import multientry

SIZE = 512
pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def run(step, backend, state="shared", **more):
    model = module(a=torch.randn(SIZE), b=torch.randn(SIZE), c=torch.randn(SIZE), **more)
    pair = Twins(model, backend, state, step=(step, (torch.ones(SIZE),)))
    for _ in range(3):
        pair.call("step", torch.randn(SIZE))
    return pair


def tanh_of_itself(s, x):
    s.a = torch.tanh(s.a * 0.5 + x)


def in_steps(s, x):
    s.a.mul_(0.9).add_(x).clamp_(-1, 1)


def through_a_layer(s, x):
    s.a.copy_(torch.tanh(s.layer(s.a[None])[0] + x))


def read_before(s, x):
    old = s.a.clone()
    s.a.add_(x)
    return old.sum()


@pytest.mark.parametrize("state", ["shared", "caller"])
@pytest.mark.parametrize("step", [tanh_of_itself, in_steps, through_a_layer, read_before])
def test_an_update_is_computed_straight_into_state(step, backend, state):
    cost = run(step, backend, state, layer=torch.nn.Linear(SIZE, SIZE)).cost("step")
    assert (cost.copied, cost.copies) == (0, ())


def multiplied(s, x):
    s.a = (s.a[None] @ s.matrix)[0]


def reversed_and_added(s, x):
    s.a = s.a.view(2, -1).t().reshape(-1) + s.a


def rolled(s, x):
    s.a = s.a.roll(3)


def less_its_first(s, x):
    s.a = s.a - s.a[:1]


def shifted_by_cat(s, x):
    s.a = torch.cat([x[:8] * 2, s.a[:-8]]).tanh()


def shifted_in_place(s, x):
    s.a[8:] = s.a[:-8].clone()


def swapped(s, x):
    s.a, s.b = s.b, s.a


def swapped_and_scaled(s, x):
    s.a, s.b = s.b * 2, s.a * 0.5


def rotated(s, x):
    first = s.a.clone()
    s.a.copy_(s.b)
    s.b.copy_(s.c)
    s.c.copy_(first)


def old_value_returned(s, x):
    old, s.a = s.a, s.a + x
    return old


def one_value_in_two(s, x):
    total = s.a + x
    s.a.copy_(total)
    s.b.copy_(total)
    s.b[0] = 7


@pytest.mark.parametrize("state", ["shared", "caller"])
@pytest.mark.parametrize(
    "step",
    [
        multiplied,
        reversed_and_added,
        rolled,
        less_its_first,
        shifted_by_cat,
        shifted_in_place,
        swapped,
        swapped_and_scaled,
        rotated,
        old_value_returned,
        one_value_in_two,
    ],
)
def test_each_old_value_lasts_until_its_last_read(step, backend, state):
    run(step, backend, state, matrix=torch.randn(SIZE, SIZE) / 23)


def test_a_delay_line_moves_each_buffer_once(backend):
    def step(s, x):
        s.c, s.b, s.a = s.b, s.a, x.clone()

    assert run(step, backend).cost("step").copied == 3 * SIZE * 4


def add_relu(s, x):
    return F.relu(x + s.a)


def add_relu_(s, x):
    return (x + s.a).relu_()


def add__relu(s, x):
    return x.clone().add_(s.a).relu()


def add__relu_(s, x):
    return x.add_(s.a).relu_()


def into_state(s, x):
    s.a.add_(x).relu_()


ADD_RELU = [add_relu, add_relu_, add__relu, add__relu_, into_state]


@pytest.mark.parametrize("step", ADD_RELU)
def test_add_and_relu_are_one_kernel_or_share_one_tensor(step, backend):
    pair = run(step, backend)
    if backend == "xnnpack":
        assert xnnpack_nodes(pair) == [("XNNAdd", 0.0)]
        assert not {"add", "relu"} & dict(pair.kernels("step")).keys()
    else:
        calls = dict(pair.kernels("step"))
        assert calls["add"].args[-1] == calls["relu"].args[0] == calls["relu"].args[-1]


def sum_kept_in_state(s, x):
    return s.a.add_(x).relu()


def sum_kept_in_argument(s, x):
    return x.add_(s.a).relu()


def addend_read_later(s, x):
    y = x * 2
    return (y + s.a).relu_() * y


@pytest.mark.parametrize("step", [sum_kept_in_state, sum_kept_in_argument, addend_read_later])
def test_a_sum_or_an_addend_that_is_read_later_is_not_overwritten(step, backend):
    run(step, backend)


def test_reset_needs_no_scratch_and_uniform_state_no_room(backend, tmp_path):
    builder = multientry.Builder()
    initial = {"zeros": torch.zeros(2**22), "floor": torch.full((2**18,), -torch.inf)}
    initial["phase"] = torch.full((2**16,), 1j)
    for name, tensor in initial.items():
        builder.buffer(name, tensor)

    @builder.method
    def spoil(s):
        s.zeros.add_(1), s.floor.fill_(2), s.phase.zero_()

    builder.reset()
    program = builder.export(backend)
    program.save(tmp_path / "model.pte")
    assert (tmp_path / "model.pte").stat().st_size < 20 * 2**10
    assert max(cost.scratch for cost in program.costs.values()) < 1024
    session = multientry.load(tmp_path / "model.pte")
    session.spoil()
    session.reset()
    for name, tensor in initial.items():
        assert torch.equal(session.state[name], tensor)


def xnnpack_nodes(pair):
    """The kind and the lower limit of each node, as ExecuTorch's own schema reads the blob."""
    # The dispatcher has the same one.
    blob, _ = deserialize_pte_binary(pair.path.read_bytes()).program.backend_delegate_data
    header = XNNHeader.from_bytes(blob.data[: XNNHeader.EXPECTED_LENGTH])
    binary = pair.path.with_name("graph.bin")
    binary.write_bytes(blob.data[header.flatbuffer_offset :][: header.flatbuffer_size])
    schema = files("executorch.backends.xnnpack.serialization") / "schema.fbs"
    _flatc_decompile(str(binary.parent), str(schema), str(binary), ["--raw-binary"])
    nodes = json.loads(binary.with_suffix(".json").read_text().replace(" inf", " 1e999"))["xnodes"]
    return [(n["xnode_union_type"], n.get("output_min_max", {}).get("output_min")) for n in nodes]
