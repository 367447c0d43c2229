"""Python that branches and loops on values known only at run time."""

import builtins
import itertools
import math
import threading

import pytest
import torch
from torch import nn
from torch.export import Dim
from twins import BACKENDS, Twins, module

import multientry

X = (torch.ones(4),)
ROWS = ((torch.ones(3, 4),), ({0: Dim("n", min=1, max=40)},))


def inputs():
    signs = itertools.product((-1.0, 1.0), repeat=3)
    return [torch.tensor([*each, 0.5]) * (1 + torch.rand(4)) for each in signs]


def early_return(s, x):
    if x[0] > 0:
        return s.total.add_(x)
    s.total.mul_(0.5)
    return x if x[1] > 0 else -x


def flag_set_in_one_branch_and_read_in_another(s, x):
    gain, name = 1, "a"
    if x[0] > 0:
        gain, name = 3, "b"
    if x[1] > 0:
        return x
    return x * gain + {"a": 10, "b": 20}[name]


def variable_set_on_one_side(s, x):
    if x[0] > 0:
        y = x * 2
    s.total += 1
    return y if x[0] > 0 else x


def alias_on_one_side(s, x):
    y = s.total if x[0] > 0 else x.clone()
    y += 1
    return s.total + y


def write_after_an_alias(s, x):
    y = s.total if x[0] > 0 else x
    s.total.add_(1)
    return y * 2


def caught_error(s, x):
    def inner():
        if x[0] > 0:
            s.total.add_(1)
            raise KeyError
        return x

    try:
        return inner()
    except KeyError:
        return -x


def bare_except(s, x):
    try:
        return x * 2 if x[0] > 0 else x * 3
    except:  # noqa: E722
        return x


def consumes_an_iterator(s, x):
    gains = iter([2, 3, 5, 7])
    if x[0] > 0:
        x = x * next(gains)
    return x * next(gains)


def list_that_depends_on_values(s, x):
    kept = [x * 0]
    for index in range(3):
        if x[index] > 0:
            kept.append(x * index)
    return torch.stack(kept)


def picks_from_a_list(s, x):
    index = int((x[:3] > 0).sum().clamp(0, 3))
    torch._check(index >= 0), torch._check(index < 4)
    return [x, x * 2, x.sin(), s.total.add_(x)][index]


def numbers_of_tensors(s, x):
    count, peak = int(x.abs().sum()), float(x.max())
    return (
        x * count + math.sqrt(abs(peak)) + max(count, 5),
        isinstance(count, int),
        divmod(count, 2),
    )


def continues_and_breaks(s, x):
    for index in range(3):
        if x[index] > 1.5:
            continue
        if x[index] < -1.5:
            break
        s.total[index] += x[index]
    return index


def not_a_number(s, x):
    value = x[0].sqrt().item()
    return 1 if value > 0 else 2 if value <= 0 else 3


def halves_until_small(s, x):
    turns, y = 0, x * 40
    while y.abs().max() > 1:
        y = y / 2
        s.total += 1
        turns += 1
    return y, turns


def breaks_out_of_while_true(s, x):
    while True:
        s.total += x.abs()
        if s.total[0] > 20:
            s.total %= 3
            break
    return s.total


def range_of_a_value(s, x):
    for turn in range(1, int(x[0] * 90), 7):
        s.total += turn
    return s.total


def nested_loops(s, x):
    count = 0
    for row in range(3):
        left = x[row].abs() * 3
        while left > 0 and count < 12:
            left, count = left - 1, count + 1
            if left > 2:
                s.total[row] += left
    return count


def reads_an_offset(s, x):
    return (x * 2)[1:].storage_offset()


def selects_rows(s, x):
    chosen = x[x > 0.6]
    return chosen.mean() if len(chosen) else x.min()


def formats_and_prints(s, x):
    if x[0] > 0:
        print(f"{x.sum():.2f} of {x} and {x[0].item():.1f}, {len(x)!r:>3}")
    return x + 1


@pytest.mark.parametrize(
    "step",
    [
        early_return,
        flag_set_in_one_branch_and_read_in_another,
        variable_set_on_one_side,
        alias_on_one_side,
        write_after_an_alias,
        caught_error,
        bare_except,
        consumes_an_iterator,
        list_that_depends_on_values,
        picks_from_a_list,
        numbers_of_tensors,
        continues_and_breaks,
        not_a_number,
        halves_until_small,
        breaks_out_of_while_true,
        range_of_a_value,
        nested_loops,
        reads_an_offset,
        selects_rows,
        formats_and_prints,
    ],
)
def test_code_that_depends_on_values(step):
    pair = Twins(module(total=torch.zeros(4)), step=(step, X))
    for x in inputs():
        pair.call("step", x)


class Gated(nn.Linear):
    def forward(self, x):
        if x[0] < x[1]:
            return x.flip(0)
        return super().forward(x).tanh()


def through_gated_layers(s, x):
    return s.layers(x)


def gates_in_one_function(s, x):
    for layer in s.layers:
        if x.sum() > 0:
            hidden = nn.Linear.forward(layer, x)
            x = hidden.tanh()
        x = x.roll(1) - 0.1
    return x


@pytest.mark.parametrize("step", [through_gated_layers, gates_in_one_function])
def test_twelve_layers_that_each_branch_make_twelve_branches(step):
    model = module(layers=nn.Sequential(*(Gated(4, 4) for _ in range(12))))
    pair = Twins(model, "portable", step=(step, X))
    assert [name for name, _ in pair.kernels("step")].count("tanh") == 12
    for x in inputs():
        pair.call("step", x)


def emits_until_blank(s, frames):
    tokens = torch.zeros(0, dtype=torch.long)
    for frame in frames:
        while True:
            token = s.joint(frame + s.hidden).argmax()
            if token == 0 or s.hidden.sum() > 3:
                break
            tokens = torch.cat([tokens, token[None]])
            s.hidden = s.hidden + s.table[token]
        s.hidden = s.hidden * 0.25
    return tokens


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_transducer_emits_until_blank(backend):
    model = module(joint=nn.Linear(4, 5), hidden=torch.zeros(4), table=torch.rand(5, 4) / 2)
    pair = Twins(model, backend, max_length=32, step=(emits_until_blank, (torch.ones(3, 4),)))
    assert len({len(pair.call("step", torch.randn(3, 4))) for _ in range(8)}) > 2


def emits_into_a_list(s, frames):
    tokens = []
    for frame in frames:
        emitted = 0
        while emitted < 3:
            token = int(s.joint(frame + s.hidden).argmax())
            if token == 0:
                break
            tokens.append(token)
            s.hidden, emitted = s.table[token] - s.hidden, emitted + 1
    return torch.tensor(tokens, dtype=torch.long)


@pytest.mark.parametrize("max_length", [None, 16])
def test_a_transducer_appends_to_a_list(max_length):
    model = module(joint=nn.Linear(4, 3), hidden=torch.zeros(4), table=torch.randn(3, 4))
    pair = Twins(model, max_length=max_length, step=(emits_into_a_list, (torch.ones(5, 4),)))
    assert len({len(pair.call("step", torch.randn(5, 4))) for _ in range(8)}) > 2


def mean_by_len(s, x):
    return x.sum(0) / len(x) * math.pow(len(x), 2)


def loops_over_a_size(s, x):
    for time in range(x.shape[0]):
        s.total = s.total * 0.5 + x[time]
    return s.total


def branches_on_a_remainder(s, x):
    return x.sum(0) if len(x) % 3 else x[0]


def formats_for_some_sizes(s, x):
    if x.shape[0] > 4:
        print(f"{x.mean():.3f}")
    return x + 1


@pytest.mark.parametrize(
    "step", [mean_by_len, loops_over_a_size, branches_on_a_remainder, formats_for_some_sizes]
)
def test_code_that_depends_on_a_dynamic_size(step):
    pair = Twins(module(total=torch.zeros(4)), step=(step, *ROWS))
    for length in (1, 2, 3, 5, 39, 40):
        pair.call("step", torch.randn(length, 4))


def test_a_failure_of_the_tracer_does_not_narrow_a_dim():
    def step(s, x):
        return x * x.numpy().max() if x.shape[0] > 4 else x

    with pytest.raises(multientry.Error, match=r"Tensor.numpy(.|\n)*x.shape\[0\] > 4"):
        Twins(module(), step=(step, *ROWS))


def test_a_path_on_which_eager_raises_is_refused_and_writes_nothing():
    def step(s, x):
        if x[0] > 0:
            s.total += 1
            return x @ torch.ones(3)
        return s.total.add_(x).sum()

    pair = Twins(module(total=torch.zeros(4)), step=(step, X))
    pair.call("step", -torch.ones(4))
    pair.refuse("step", torch.ones(4), match=r"Error(.|\n)*x @ torch.ones")


def test_paths_past_the_limit_and_the_remedy():
    def keeps_text(s, x):
        name = "kept"
        for each in x:
            name += "+" if each > 0 else "-"
        return x * len(name)

    def counts(s, x):
        count = 4
        for each in x:
            if each > 0:
                count += 1
        return x * count

    with pytest.raises(
        multientry.Error, match=r"too many paths(.|\n)*through name(.|\n)*a number or a tensor"
    ):
        Twins(module(), step=(keeps_text, (torch.ones(12),)))
    Twins(module(), step=(counts, (torch.ones(8),))).call("step", torch.randn(8))


def test_code_without_source_may_branch():
    scope = {}
    exec(
        "def step(s, x):\n s.n += 1\n return x * int(x[1]) if x[0] > 0 else x - max(s.n, 3)", scope
    )
    pair = Twins(module(n=0), step=(scope["step"], X))
    for x in inputs():
        pair.call("step", x)


def test_source_that_was_edited_after_its_import_is_not_run(tmp_path):
    path, scope = tmp_path / "edited.py", {}
    path.write_text("def step(s, x):\n    return x * 3\n")
    exec(compile("def step(s, x):\n    return x * 2\n", str(path), "exec"), scope)
    Twins(module(), step=(scope["step"], X)).call("step", torch.randn(4))


def test_another_thread_does_not_notice_an_export():
    class Gain:
        @property
        def value(self):
            return len(torch.ones(3))

    def view():
        return builtins.max, math.pow, torch.compiler.is_compiling(), Gain().value

    def step(s, x):
        return x * max(len(x), Gain().value) if x[0] > 0 else x

    def watch():
        while not is_over.wait(0.001):
            sightings.add(view())

    sightings, is_over = set(), threading.Event()
    (witness := threading.Thread(target=watch)).start()
    Twins(module(), step=(step, X))
    is_over.set(), witness.join()
    assert sightings == {view()}


@pytest.mark.parametrize(
    "layer", [lambda: nn.GRU(3, 2), lambda: nn.LSTM(3, 2, 2, bidirectional=True, batch_first=True)]
)
def test_a_packed_sequence(layer):
    def step(s, x, lengths):
        rnn, first = nn.utils.rnn, s.layer.batch_first
        packed = rnn.pack_padded_sequence(x, lengths, first, enforce_sorted=False)
        y, s.hidden = s.layer(packed, s.hidden)
        return y.data, rnn.pad_packed_sequence(y, first), rnn.pad_packed_sequence(y, total_length=5)

    example = (torch.ones(3, 3, 3), torch.tensor([1, 1, 1]))
    pair = Twins(module(layer=layer(), hidden=None), step=(step, example))
    for lengths in ([3, 1, 2], [1, 2, 1], [1, 3, 3]):
        pair.call("step", torch.randn(3, 3, 3), torch.tensor(lengths))
    pair.refuse("step", torch.ones(3, 3, 3), torch.tensor([1, 0, 2]))
