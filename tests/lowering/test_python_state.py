"""State that a model keeps in Python: None, numbers, containers, and tensors that grow."""

import collections
import copy
import dataclasses
import enum
import itertools
import math
from collections import deque
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from twins import BACKENDS, Twins, assert_same, module

import multientry

X = (torch.ones(4),)
CHUNKS = ((torch.ones(2, 3),), ({1: Dim("n", min=1, max=5)},))


class Phase(enum.Enum):
    QUIET, RISING, LOUD = range(3)


@dataclasses.dataclass
class Track:
    position: torch.Tensor
    age: int = 0


def number_then_tensor(s, x):
    s.a = 0.9 * s.a + x
    return s.a


def int_then_float(s, x):
    s.a = s.a + x.sum().item()
    return s.a


def changes_dtype(s, x):
    s.total = s.total.double() + x
    return s.total


def ring_of_tensors(s, x):
    s.ring[s.a] = x.clone()
    s.a = (s.a + 1) % 3
    return s.ring[s.a]


def counter_is_a_key(s, x):
    s.a, s.b = (s.a + 1) % 3, s.b + 1
    return x * {0: 2.0, 1: 3.0, 2: 5.0}[s.a] + s.b


def counter_indexes_a_buffer(s, x):
    s.total[s.a % 4] += x[0]
    s.a += 3
    return s.total * isinstance(s.a, int)


def state_machine(s, x):
    if s.phase is Phase.QUIET:
        s.phase = Phase.RISING if x[0] > 0 else Phase.QUIET
    else:
        s.phase = Phase.LOUD if x[1] > 0 else Phase.QUIET
    return x * s.phase.value


def flag_flips(s, x):
    s.flag = not s.flag
    return x if s.flag is True else -x


def track_comes_and_goes(s, x):
    if s.none is None:
        s.none = Track(x.clone())
    else:
        s.none.position, s.none.age = s.none.position + x, s.none.age + 1
    result = s.none.position * s.none.age
    if s.none.age > 2 and x[0] > 0:
        s.none = None
    return result


def dict_fills(s, x):
    for key in ("first", "second"):
        if key not in s.table:
            s.table[key] = x * 2
            break
        s.table[key] = s.table[key] + x
    return sum(s.table.values())


def list_bounds_itself(s, x):
    s.items.append(x.sum().item())
    if len(s.items) > 3:
        s.items.pop(0)
    return x * sum(s.items)


def attribute_is_deleted(s, x):
    if hasattr(s, "held"):
        x = x + s.held
        del s.held
    else:
        s.held = x * 2
    return x


def two_names_for_one_tensor(s, x):
    if s.none is None:
        s.none = s.a = x * 1
    s.none.add_(1)
    return s.a * 1


def starts_from_a_weight(s, x):
    s.none = (s.weight if s.none is None else s.none) + x
    result = s.none
    if x[0] > 0:
        s.none = s.weight
    return result


def keeps_the_old_value_of_a_buffer(s, x):
    before = x if s.none is None else s.none
    s.none, s.total = s.total, s.total + x
    return before + s.total


def remembers_the_best(s, x):
    if x.sum().item() > s.best:
        s.best, s.none = x.sum().item(), x.clone()
    return s.none * s.best


def follows_a_schedule(s, x):
    s.a += 1
    return x * math.exp(-s.a / 10) + math.log(s.a) + (1 - 0.9**s.a) + min(1.0, s.a / 5)


def counter_is_text(s, x):
    s.a = (s.a + 1) % 3
    return x * {"k0": 2, "k1": 3}.get("k%s" % s.a, 5)  # noqa: UP031


def returns_none_until_ready(s, x):
    s.a += 1
    if s.a % 3:
        return None
    return x * 2, {"count": s.a, "peak": x[x > 0] if x[0] > 0 else None}


def tracker(s, x):
    if s.a % 3 == 0 or x.mean() > 0:
        y, s.none = s.lstm(x[None], s.none)
        s.recent.append(y)
    s.a += 1
    return torch.stack(list(s.recent)).mean(0)


def model():
    containers = {"ring": [torch.zeros(4) for _ in range(3)], "table": {}, "items": []}
    layers = {"lstm": nn.LSTM(4, 2), "weight": torch.randn(4)}
    plain = {"a": 0, "b": 0, "best": -math.inf, "none": None, "flag": False, "phase": Phase.QUIET}
    return module(total=torch.zeros(4), recent=deque(maxlen=2), **containers, **layers, **plain)


@pytest.mark.parametrize(
    "step",
    [
        number_then_tensor,
        int_then_float,
        changes_dtype,
        ring_of_tensors,
        counter_is_a_key,
        counter_indexes_a_buffer,
        state_machine,
        flag_flips,
        track_comes_and_goes,
        dict_fills,
        list_bounds_itself,
        attribute_is_deleted,
        two_names_for_one_tensor,
        starts_from_a_weight,
        keeps_the_old_value_of_a_buffer,
        remembers_the_best,
        follows_a_schedule,
        counter_is_text,
        returns_none_until_ready,
        tracker,
    ],
)
def test_state_in_python(step):
    pair = Twins(model(), step=(step, X))
    for _ in range(14):
        pair.call("step", torch.randn(4))
    multientry.verify(pair.builder, pair.path, sequences=1, length=12)


def sliding_window(s, x):
    s.kept = torch.cat([s.kept, x], 1)[:, -6:]
    return s.kept.sum(1)


def trims_when_long(s, x):
    s.kept = torch.cat([s.kept, x], 1)
    if s.kept.shape[1] > 7:
        s.kept = s.kept[:, -7:]
    return s.kept.mean(1)


def takes_a_frame_when_it_has_one(s, x):
    s.kept = torch.cat([s.kept, x], 1)
    if s.kept.shape[1] < 5:
        return x[:, :0]
    frame, s.kept = s.kept[:, :5], s.kept[:, 5:]
    return frame


def takes_all_whole_frames(s, x):
    s.kept = torch.cat([s.kept, x], 1)
    while s.kept.shape[1] >= 2:
        s.total += s.kept[:, :2].sum()
        s.kept = s.kept[:, 2:]
    return s.total


def keeps_the_last_chunk(s, x):
    before, s.kept = s.kept.sum(), x * 2
    return before


@pytest.mark.parametrize(
    "step",
    [
        sliding_window,
        trims_when_long,
        takes_a_frame_when_it_has_one,
        takes_all_whole_frames,
        keeps_the_last_chunk,
    ],
)
def test_a_length_that_the_code_bounds_needs_no_max_length(step):
    pair = Twins(module(kept=torch.zeros(2, 0), total=torch.zeros(1)), step=(step, *CHUNKS))
    for length in (1, 1, 5, 2, 5, 5, 3, 4, 4, 1, 5):
        pair.call("step", torch.randn(2, length))


def attends(s, x):
    s.keys = x if s.keys is None else torch.cat([s.keys, x], 2)
    return F.scaled_dot_product_attention(x, s.keys, s.keys)


def appends(s, x):
    s.items.append(x * 2)
    return torch.stack(s.items).sum(0)


def cache(backend="xnnpack", state="shared", max_length=1000):
    return Twins(
        module(keys=None), backend, state, max_length, step=(attends, (torch.ones(1, 2, 1, 8),))
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cache_that_grows_by_cat_is_appended_to_in_place(backend):
    pair = cache(backend)
    for _ in range(4):
        pair.call("step", torch.randn(1, 2, 1, 8))
    assert pair.cost("step").written < 200


@pytest.mark.parametrize(("step", "name"), [(attends, "keys"), (appends, "items")])
def test_growth_needs_a_bound_past_which_a_call_changes_nothing(step, name):
    def export(**bound):
        return Twins(module(keys=None, items=[]), step=(step, (torch.ones(1, 2, 1, 8),)), **bound)

    with pytest.raises(multientry.Error, match=rf"{name} grows(.|\n)*max_length={{'{name}': 64}}"):
        export()
    pair = export(max_length={name: 3})
    for _ in range(3):
        pair.call("step", torch.randn(1, 2, 1, 8))
    with pytest.raises(multientry.Error, match=f"{name} would grow past max_length=3"):
        pair.session.step(torch.ones(1, 2, 1, 8))
    pair.assert_same_state()


@pytest.mark.parametrize(
    ("bound", "message"),
    [
        (0, "from 1 to"),
        (2.5, "from 1 to"),
        ({"keys": 4, "other": 4}, "matches no state"),
        (2**31 - 1, "smaller"),
    ],
)
def test_a_bad_max_length(bound, message):
    with pytest.raises(multientry.Error, match=message):
        cache(max_length=bound)


@pytest.mark.parametrize("state", ["shared", "caller"])
def test_a_snapshot_and_a_fork_keep_the_form(state, tmp_path):
    pair, x = cache(state=state), torch.randn(1, 2, 1, 8)
    empty = pair.session.snapshot()
    pair.call("step", x), pair.call("step", -x)
    pair.session.snapshot().save(tmp_path / "two.safetensors")
    fork, other = pair.session.fork(), cache(state=state).session
    other.restore(tmp_path / "two.safetensors")
    expected = pair.call("step", 2 * x)
    assert torch.equal(other.step(2 * x), expected) and torch.equal(fork.step(2 * x), expected)
    other.restore(empty)
    assert dict(other.state) == {"keys": None}


def averages(s, x):
    s.recent.append(x * 2)
    return torch.stack(list(s.recent)).mean(0) - s.recent[0] + len(s.recent)


def keeps_errors(s, x):
    s.items.append(x.sum().item())
    if len(s.items) > 300:
        s.items.pop(0)
    return sum(s.items) / len(s.items), torch.tensor(s.items)


def rebinds(s, x):
    s.items = (s.items + [x[None] + 1])[-12:]  # noqa: RUF005
    return torch.cat(s.items, 1)


def weighs_each_item(s, x):
    s.items.append(x * 2)
    s.items = s.items[-10:]
    return sum(index * item for index, item in enumerate(s.items))


def inserts_at_the_front(s, x):
    s.items.insert(0, x * 2)
    del s.items[10:]
    return s.items[-1]


@pytest.mark.parametrize(
    "step", [averages, keeps_errors, rebinds, weighs_each_item, inserts_at_the_front]
)
def test_a_long_list(step):
    pair = Twins(module(recent=deque(maxlen=300), items=[]), step=(step, X))
    for number in range(310):
        x = torch.randn(4)
        assert_same(pair.session.step(x), pair.functions["step"](x))
        if number % 100 == 5:
            pair.assert_same_state()
    multientry.verify(pair.builder, pair.path, sequences=1, length=12)


def test_a_session_sets_python_state():
    def step(s, x):
        s.a, s.flag = s.a + 1, not s.flag
        s.none = x if s.none is None else s.none + x
        return s.none * s.a if s.flag else -s.none

    pair = Twins(model(), step=(step, X))
    for _ in range(3):
        pair.call("step", torch.randn(4))
    for name, value in {"a": 40, "flag": False, "none": torch.randn(4)}.items():
        pair.session.state[name] = value
        setattr(pair.eager, name, value)
    pair.call("step", torch.randn(4))
    for name, value in {"a": 1.5, "flag": "yes", "none": torch.ones(5)}.items():
        with pytest.raises(multientry.Error, match=name):
            pair.session.state[name] = value
    pair.assert_same_state()


def test_a_reset_of_some_variables(tmp_path):
    builder = multientry.Builder(model())
    builder.method(tracker, example=X, name="step")
    builder.method(lambda s, x: s.total.add_(x), example=X, name="add")
    builder.reset("forget", only=["recent", "a", "total"])
    builder.reset()
    builder.export().save(tmp_path / "a.pte")
    session = multientry.load(tmp_path / "a.pte")
    session.step(*X), session.add(*X), session.forget()
    assert (set(session.state), session.state["a"]) == ({"total", "a", "none.0", "none.1"}, 0)
    session.reset()
    assert session.state["none"] is None
    multientry.verify(builder, tmp_path / "a.pte", sequences=2)


def test_a_method_that_must_follow_init_is_refused_before_it():
    def init(s, x):
        s.none = x * 1

    def step(s, x):
        return s.none.add_(x)

    pair = Twins(model(), step=(step, X), init=(init, X))
    pair.refuse("step", *X, match="NoneType")
    pair.call("init", *X), pair.call("step", *X), pair.call("step", *X)


def test_memos_and_notes_are_not_state():
    def step(s, x):
        if s.none is None:
            s.none = s.weight.exp().cumsum(0)
        s.note, s.shape = torch.distributions.Normal(x, 1.0, validate_args=False), x.shape
        return s.note.mean * s.none / s.shape[0]

    pair = Twins(model(), notes=["none", "note", "shape"], step=(step, X))
    pair.call("step", *X), pair.call("step", torch.randn(4))
    assert len(pair.session.state) == 0


def test_what_a_file_cannot_keep_is_refused_by_name():
    def keeps_an_array(s, x):
        first = 0 if s.none is None else s.none[0]
        s.none = np.ones(2)
        return x * first

    def counts_with_a_generator(s, x):
        return x * next(s.counter)

    with pytest.raises(multientry.Error, match="reads none, a ndarray"):
        Twins(model(), step=(keeps_an_array, X))
    builder = multientry.Builder(module(counter=(n for n in itertools.count())))
    builder.method(counts_with_a_generator, example=X)
    with pytest.raises(multientry.Error, match="advances counter, a generator"):
        builder.export()


def test_forms_past_the_limit_are_refused_by_name():
    def step(s):
        s.text += "!"
        return len(s.text)

    with pytest.raises(multientry.Error, match="more than 256 forms, through text"):
        Twins(module(text=""), step=step)


def test_ten_flags_make_no_more_forms_than_one():
    def step(s, x):
        for index in range(10):
            if s.flags[index]:
                x = x.roll(1) - 0.2
            s.flags[index] = bool(x[index % 4] > 0)
        return x

    pair = Twins(module(flags=[False] * 10), step=(step, X))
    for _ in range(6):
        pair.call("step", torch.randn(4))


def test_a_counter_that_would_pass_64_bits_is_refused_and_not_wrapped():
    def step(s):
        s.a = s.a * 2**40 + 1
        return s.a

    pair = Twins(model(), step=step)
    pair.call("step"), pair.call("step")
    with pytest.raises(multientry.Error, match="64 bits"):
        pair.session.step()


def test_the_twins_notice_state_that_the_file_left_out():
    def step(s, x):
        s.note = x * 2

    with pytest.raises(AssertionError, match="eager made note"):
        Twins(module(), step=(step, X)).call("step", *X)


def test_a_counter_may_be_negative_in_one_form_and_never_in_another():
    def restart(s):
        s.count = 1

    def step(s, x):
        s.count -= 3
        s.last = x if s.last is None else s.last + x
        return s.count, s.last * 1

    pair = Twins(module(count=0, last=None), restart=restart, step=(step, X))
    for _ in range(2):
        pair.call("step", *X), pair.call("restart")


@pytest.mark.parametrize("kind", [dict, collections.Counter, partial(collections.defaultdict, int)])
def test_a_run_time_int_is_a_key(kind):
    def step(s, x):
        key = int(x[:3].argmax())
        s.counts[key] = s.counts.get(key, 0) + 1
        s.a += 1
        return s.counts[key], {2: 0.5, 5: 0.25}.get(s.a, 1.0), s.a in {1, 3}

    pair = Twins(module(counts=kind({0: 0}), a=0), step=(step, X))
    for place in (2, 0, 2, 1, 1, 0):
        pair.call("step", torch.eye(4)[place])


def test_a_missing_key_is_refused_as_in_eager():
    def step(s):
        s.a += 1
        return {1: 10, 2: 20}[s.a]

    pair = Twins(module(a=0), step=step)
    pair.call("step"), pair.call("step")
    with pytest.raises(multientry.Error, match="not there"):
        pair.session.step()


def test_functions_of_math_take_run_time_numbers():
    def step(s, x):
        s.a += 1
        value = float(x[0])
        if not math.isfinite(value):
            return [float(math.isnan(value))] * 7
        whole = [float(f(s.a)) for f in (math.floor, math.ceil, math.trunc)]
        return [
            *whole,
            math.log10(value),
            math.log(value, s.a + 1),
            math.atan2(value, -1),
            math.hypot(value, 3),
        ]

    pair = Twins(module(a=0), step=(step, X))
    for value in (2.5, math.nan, -math.inf, 0.25):
        pair.call("step", torch.full((4,), value))
    with pytest.raises(multientry.Error, match="domain"):
        pair.session.step(-torch.ones(4))


def test_a_deep_copy_shares_memory_where_the_original_does():
    def step(s, x):
        y = x * 2
        first, second = copy.deepcopy([y, y.detach()])
        first += 1
        return y, second * 1

    Twins(module(), step=(step, X)).call("step", torch.randn(4))


def test_attributes_that_are_kept_on_a_tensor_are_state(tmp_path):
    def make():
        made = module(weight=torch.nn.Parameter(torch.arange(4.0), False))
        made.weight.steps, made.weight.recent = 0, collections.deque(maxlen=2)
        return made

    def step(s, x):
        s.weight.steps += 1
        s.weight.total = getattr(s.weight, "total", 0) + x
        s.weight.recent.append(x * s.weight)
        return s.weight.total * s.weight.steps + s.weight.recent[0]

    builder = multientry.Builder(given := make())
    builder.method(step, example=X)
    builder.export().save(path := tmp_path / "model.pte")
    session, eager = multientry.load(path), make()
    for x in torch.randn(4, 4):
        torch.testing.assert_close(session.step(x), step(eager, x))
    assert multientry.verify(builder, path, sequences=1, length=4)
    assert vars(given.weight) == vars(make().weight)


def test_a_run_time_int_finds_keys_of_any_kind():
    level = enum.IntEnum("Level", ["LOW", "MIDDLE", "HIGH"], start=0)
    table = dict.fromkeys([*np.array([2, 5]), 3.0, 0.5, math.inf, "4"], 7)

    def step(s, x):
        s.a += 1
        key = int(x[:3].argmax())
        found = table.get(s.a, 0), s.a in table.keys(), {(1, 0): 5}.get((key, 0), 0)  # noqa: SIM118
        return *found, len({key, 1}), level(key) is level.HIGH

    pair = Twins(module(a=0), step=(step, X))
    for place in (2, 0, 1, 1, 2, 0):
        pair.call("step", torch.eye(4)[place])


def test_a_number_that_a_library_hashes_has_a_path_for_each_value():
    def step(s, x):
        return len(set(map(abs, [int(x.argmax()), 1])))

    pair = Twins(module(), step=(step, X))
    for x in torch.eye(4):
        pair.call("step", x)
