"""A write costs what it changes, in every spelling."""

import pytest
import torch
from torch.export import Dim
from twins import BACKENDS, Twins, module

HEADS, WIDTH = 4, 16
ROW = HEADS * WIDTH * 4


def index_copy(s, p, x):
    s.cache.index_copy_(2, p, x)


def subscript(s, p, x):
    s.cache[:, :, p] = x


def scalar_subscript(s, p, x):
    s.cache[:, :, p[0]] = x[:, :, 0]


def run_time_slice(s, p, x):
    start = p.item()
    s.cache[:, :, start : start + 1] = x


def slice_between_tensors(s, p, x):
    s.cache[:, :, p : p + x.shape[2]] = x


def fixed_slice(s, p, x):
    s.cache[:, :, 5:6] = x


def narrow(s, p, x):
    s.cache.narrow(2, p.item(), 1).copy_(x)


def select(s, p, x):
    s.cache.select(2, p.item()).copy_(x[:, :, 0])


def several_indices(s, p, x):
    s.cache[0, torch.arange(HEADS), p] = x[0, :, 0]


def negative_index(s, p, x):
    s.cache[:, :, -1 - p] = x


def broadcast_value(s, p, x):
    s.cache[:, :, p] = x[0, 0, 0]


def number(s, p, x):
    s.cache[:, :, p] = 2.5


def add_to_region(s, p, x):
    s.cache[:, :, p] += x


def add_to_slice(s, p, x):
    s.cache[:, :, 3:4] += x


def index_add(s, p, x):
    s.cache.index_add_(2, p, x)


def reassigned(s, p, x):
    s.cache = s.cache.index_copy(2, p, x)


def copied_back(s, p, x):
    s.cache.copy_(torch.select_scatter(s.cache, x[:, :, 0], 2, p.item()))


def scatter(s, p, x):
    s.cache.scatter_(2, p.expand(x.shape), x)


def transposed(s, p, x):
    s.cache.transpose(1, 2)[:, p] = x.transpose(1, 2)


def twice(s, p, x):
    s.cache[:, :, p] = x
    s.cache[:, :, 0:1] = -x


def old_row_returned(s, p, x):
    old = s.cache.clone()
    s.cache[:, :, p] = x
    return old[:, :, p] + s.cache[:, :, p]


def under_a_condition(s, p, x):
    written = torch.cond(x.sum() > 0, lambda c: c.index_copy(2, p, x), torch.clone, (s.cache,))
    s.cache.copy_(written)


def under_two_conditions(s, p, x):
    for sign in (1, -1):
        s.cache = torch.cond(
            x.sum() * sign > 0, lambda c, x=x * sign: c.index_copy(2, p, x), torch.clone, (s.cache,)
        )


def after_moving_the_cursor(s, p, x):
    s.cursor.copy_(p)
    s.cache[:, :, s.cursor] = x


AT_ANY_POSITION = [
    index_copy,
    subscript,
    scalar_subscript,
    run_time_slice,
    slice_between_tensors,
    narrow,
    select,
    several_indices,
    negative_index,
    broadcast_value,
    number,
    add_to_region,
    index_add,
    reassigned,
    copied_back,
    scatter,
    transposed,
    twice,
    old_row_returned,
    under_two_conditions,
    after_moving_the_cursor,
]
CLAMPED = [run_time_slice, slice_between_tensors]
SPELLINGS = [*AT_ANY_POSITION, fixed_slice, add_to_slice, under_a_condition]


def row():
    return torch.randn(1, HEADS, 1, WIDTH)


def twins(write, length, **options):
    model = module(cache=torch.randn(1, HEADS, length, WIDTH), cursor=torch.tensor([0]))
    return Twins(model, write=(write, (torch.tensor([1]), row())), **options)


@pytest.mark.parametrize(("backend", "state"), [("xnnpack", "shared"), ("portable", "caller")])
@pytest.mark.parametrize("write", SPELLINGS)
def test_a_row_costs_a_row(write, backend, state):
    pair = twins(write, 2048, backend=backend, state=state)
    for position in (0, 7, 2047, 7):
        pair.call("write", torch.tensor([position]), row())
    cost = pair.cost("write")
    assert ROW <= cost.written <= 2 * ROW + 8
    assert cost.copied <= 2 * ROW + 8
    assert cost.scratch <= 16 * ROW


@pytest.mark.parametrize("write", [write for write in AT_ANY_POSITION if write not in CLAMPED])
def test_one_past_the_end_of_a_head_is_refused_before_any_write(write):
    pair = twins(write, 8)
    pair.refuse("write", torch.tensor([8]), row())
    pair.refuse("write", torch.tensor([-9]), row())
    pair.call("write", torch.tensor([7]), row())


@pytest.mark.parametrize("write", [index_copy, index_add, reassigned, scatter])
def test_a_negative_index_is_refused_where_eager_refuses_it(write):
    twins(write, 8).refuse("write", torch.tensor([-1]), row())


@pytest.mark.parametrize("write", [subscript, narrow, select, run_time_slice, several_indices])
def test_a_negative_index_counts_from_the_end_where_it_does_in_eager(write):
    twins(write, 8).call("write", torch.tensor([-3]), row())


def test_a_slice_that_runs_past_the_end_is_refused():
    def write(s, start, x):
        s.cache[:, start : start + x.shape[1]] = x

    shapes = (None, {1: Dim("n", min=1, max=8)})
    pair = Twins(module(cache=torch.zeros(2, 8)), write=(write, (0, torch.ones(2, 3)), shapes))
    pair.call("write", 0, torch.randn(2, 8))
    pair.call("write", 6, torch.randn(2, 2))
    pair.call("write", -3, torch.randn(2, 1))
    pair.refuse("write", 6, torch.randn(2, 3))


def test_a_refusal_in_the_second_write_undoes_nothing_of_the_first():
    def write(s, i, j):
        s.count += 1
        s.first[i] = 1.0
        s.second[j] = 2.0

    model = module(count=torch.tensor(0), first=torch.zeros(4096), second=torch.zeros(3))
    pair = Twins(model, write=(write, (torch.tensor([0]), torch.tensor([0]))))
    pair.refuse("write", torch.tensor([1]), torch.tensor([3]))
    pair.call("write", torch.tensor([1]), torch.tensor([2]))
    assert pair.cost("write").scratch < 1024


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("state", ["shared", "caller"])
def test_reading_a_row_or_a_window_copies_no_more(backend, state):
    def read(s, p):
        start = p.item()
        window = s.cache[:, :, start : start + 2]
        by_branch = torch.cond(
            p > 2, lambda c: c[:, :, 1] * 2, lambda c: c[:, :, 0] * 3, (s.cache,)
        )
        return s.cache[:, :, p].tanh(), window.sum(), s.cache[0, 1, 4:6].exp(), by_branch

    model = module(cache=torch.randn(1, HEADS, 2048, WIDTH))
    methods = {"read": (read, (torch.tensor([1]),)), "clear": lambda s: s.cache.zero_().dim()}
    pair = Twins(model, backend, state, **methods)
    for position in (0, 5, 2046):
        pair.call("read", torch.tensor([position]))
    assert pair.cost("read").scratch <= 16 * ROW


@pytest.mark.parametrize("state", ["shared", "caller"])
def test_a_delegate_reads_state_where_it_lies(state):
    def read(s, x):
        return (x @ s.table).relu()

    model = module(table=torch.randn(256, 256))
    pair = Twins(
        model, state=state, read=(read, (torch.ones(1, 256),)), bump=lambda s: s.table.add_(1).dim()
    )
    pair.call("bump")
    pair.call("read", torch.randn(1, 256) / 100)
    assert pair.cost("read").delegated_operators == 2
    assert pair.cost("read").scratch < 4096


@pytest.mark.parametrize(
    "clear",
    [
        lambda s, p: s.cache[:, 1].zero_().dim(),
        lambda s, p: s.cache[:, :, 100:].fill_(3).dim(),
        lambda s, p: s.cache[:, :, p:].zero_().dim(),
        lambda s, p: s.cache[:, :, 1:].copy_(s.cache[0, 0, 0] * p).dim(),
        lambda s, p: s.cache[:, :, p // 2 : p].copy_(s.cache[:, :, :1] + 1).dim(),
        lambda s, p: s.cache[..., 1:].copy_(s.cache[:, :, :1, 1:] * p).dim(),
        lambda s, p: s.cache.view(-1)[p : 100_000 + p].fill_(p).dim(),
        lambda s, p: s.cache[:, p % HEADS].fill_(-1).dim(),
    ],
)
def test_filling_a_large_region_needs_little_scratch(clear):
    pair = Twins(module(cache=torch.randn(1, HEADS, 4096, WIDTH)), clear=(clear, (5,)))
    for position in (4096, 4095, 1001, 0):
        pair.call("clear", position)
    assert pair.cost("clear").scratch <= 64 * 2**10


def test_a_write_that_cannot_go_in_place_is_reported_with_its_line():
    def write(s, p, x):
        old = s.cache.clone()
        s.cache[:, :, p] = x
        return (old - s.cache).abs().sum()

    pair = twins(write, 64)
    pair.call("write", torch.tensor([3]), row())
    (copy,) = pair.cost("write").copies
    assert (copy.buffer, copy.nbytes) == ("cache", 64 * ROW)
    assert "old value is still needed" in copy.reason
    assert copy.line.endswith("s.cache[:, :, p] = x")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mask_of_no_dimensions_writes_all_or_nothing(backend):
    def write(s, x):
        s.cache[1][x > 0] = 0
        s.cache[2, 1][s.cache[2, 1] < x] = x

    pair = Twins(module(cache=torch.randn(3, 4)), backend, write=(write, (torch.tensor(1.0),)))
    for x in (-9.0, 9.0, -1.0):
        pair.call("write", torch.tensor(x))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mask_writes_to_a_strided_region_whose_size_may_be_zero(backend):
    def write(s, x, i):
        n = x.shape[0]
        region = s.cache[n : n + 2, i, n : n + 1 : 2]
        region[region < 0] = i

    declared = (write, (torch.ones(2), 1), ({0: Dim("n", max=5)}, None))
    pair = Twins(module(cache=torch.randn(4, 3, 4) - 1), backend, write=declared)
    for length in range(6):
        pair.call("write", torch.ones(length), length % 3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_element_of_state_can_be_a_factor_of_a_product(backend):
    def write(s, x, i):
        s.cache[0, :2] = (x @ s.cache[i, 1].view(1, 1)).view(-1)

    declared = (write, (torch.ones(2, 1), 1))
    pair = Twins(module(cache=torch.randn(3, 4)), backend, write=declared)
    for i in (2, 0, -1):
        pair.call("write", torch.randn(2, 1), i)


@pytest.mark.parametrize(
    "bounds",
    [
        lambda s, p, n: (p, p + n),
        lambda s, p, n: (p - n, p),
        lambda s, p, n: (p + s.shift, n + p + s.shift),
        lambda s, p, n: (s.shift.item(), s.shift.add_(n).item()),
    ],
)
def test_a_slice_between_two_tensors_is_planned_for_their_distance(bounds):
    def read(s, p, x):
        return s.cache[slice(*bounds(s, p, x.shape[0]))] + 1

    declared = (read, (torch.tensor(4), torch.ones(2)), (None, {0: Dim("n", max=4)}))
    pair = Twins(module(cache=torch.randn(4096, 8), shift=torch.tensor(3)), read=declared)
    for position, length in [(9, 4), (1, 3), (-2, 1), (-2, 3), (4094, 4), (5000, 2), (7, 0)]:
        pair.call("read", torch.tensor(position), torch.ones(length))
    assert pair.cost("read").scratch < 1024


def test_a_distance_that_is_state_is_not_taken_for_a_constant():
    def read(s, p):
        return s.cache[p : p + s.width] + 1

    model = module(cache=torch.randn(16), width=torch.tensor(2))
    pair = Twins(model, read=(read, (torch.tensor(4),)), widen=lambda s: s.width.add_(3))
    pair.call("widen")
    assert pair.call("read", torch.tensor(1)).shape == (5,)


FINDERS = [
    lambda scores: scores.topk(2).indices[1:],
    lambda scores: scores.argmax()[None],
    lambda scores: scores.min(0, keepdim=True).indices,
]


def routed(find, experts):
    def step(s, p, x):
        s.cache[:, :, p] = x
        return s.experts[find(s.cache[0, 0, p[0], :4])]

    model = module(cache=torch.randn(1, HEADS, 64, WIDTH), experts=torch.randn(experts, 2))
    return Twins(model, step=(step, (torch.tensor([3]), row())))


@pytest.mark.parametrize("find", FINDERS)
def test_an_index_that_cannot_be_out_of_range_costs_a_write_no_copy(find):
    pair = routed(find, experts=4)
    pair.call("step", torch.tensor([5]), row())
    assert pair.cost("step").copies == ()


@pytest.mark.parametrize("find", FINDERS)
def test_a_position_among_more_scores_than_rows_is_still_checked(find):
    scores = torch.zeros(1, HEADS, 1, WIDTH)
    scores[..., :4] = torch.tensor([[9, 0, 1, 5], [0, 1, 2, 3], [3, 2, 1, 0]])[FINDERS.index(find)]
    routed(find, experts=3).refuse("step", torch.tensor([5]), scores)


def test_a_window_that_is_clamped_by_hand_is_planned_for_its_width():
    def read(s, p):
        torch._check(p >= 0)
        return s.cache[max(p - 4, 0) : p].sum(0)

    pair = Twins(module(cache=torch.randn(4096, 8)), read=(read, (9,)))
    for position in (0, 2, 4, 4096, 4098, 5000):
        pair.call("read", position)
    assert pair.cost("read").scratch < 1024


def test_a_diagonal_of_a_dynamic_size_is_written():
    def write(s, x):
        x.diagonal(-1)[1:].add_(s.gain[: x.diagonal(-1)[1:].shape[0]])

    declared = (write, (torch.ones(2, 4),), ({0: Dim("n", min=1, max=6)},))
    pair = Twins(module(gain=torch.randn(4)), write=declared)
    for length in range(1, 7):
        pair.call("write", torch.randn(length, 4))
