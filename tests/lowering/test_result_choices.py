"""A method may return another structure or type on each of its paths."""

import pytest
import torch
from torch.export import Dim
from twins import BACKENDS, Twins, module

import multientry

LEVELS = [torch.tensor([level, 1.0]) for level in (2.0, -3.0, 0.0, 0.5, 4.0)]


def number(s, x):
    s.calls += 1
    if x[0] > 1:
        return int(s.calls)
    if x[0] < 0:
        return x[0].item() / 2
    return bool(s.calls > 3)


def edge(s, x):
    before = s.level.clone()
    s.level.copy_(x[0])
    if x[0] > before + 1:
        return {"rise": x - before}
    if x[0] < before - 1:
        return {"fall": before - x}
    return None


def tensor_or_tuple(s, x):
    return x * 2 if x[0] > 0 else (x.sum(), x.long())


def rank_or_dtype(s, x):
    if x[0] > 1:
        return x.long(), "high"
    return (x[None], "low") if x[0] < 0 else (x, None)


def lengths(s, x):
    found = []
    for limit in (-1, 1, 3):
        if x[0] > limit:
            found.append(x + limit)
    return found


def outline(value):
    if isinstance(value, dict):
        return {key: outline(item) for key, item in value.items()}
    return type(value)(map(outline, value)) if isinstance(value, tuple | list) else type(value)


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_call_has_eagers_structure_and_types(backend):
    methods = (number, edge, tensor_or_tuple, rank_or_dtype, lengths)
    model = module(calls=torch.tensor(0), level=torch.tensor(0.0))
    pair = Twins(model, backend, **{m.__name__: (m, (LEVELS[0],)) for m in methods})
    for method in methods:
        for x in LEVELS:
            actual, expected = pair.session.call(method.__name__, x), method(pair.eager, x)
            assert outline(actual) == outline(expected)
            assert repr(actual) == repr(expected)
    assert "-> {'fall': float32[2]} | {'rise': float32[2]} | None" in repr(pair.session)


def test_the_result_may_depend_on_a_size_or_on_python_state():
    def squeezed(s, x):
        return x.squeeze() if len(x) == 1 else x

    def total(s):
        before, s.total = s.total, s.total + 0.5
        return before

    shapes = ({0: Dim("n", min=1, max=4)},)
    pair = Twins(module(total=0), squeezed=(squeezed, (torch.ones(2),), shapes), total=total)
    for size in (1, 3):
        pair.call("squeezed", torch.ones(size))
    assert [repr(pair.call("total")) for _ in range(3)] == ["0", "0.5", "1.0"]


def test_too_many_kinds_of_result_are_refused(monkeypatch):
    monkeypatch.setattr(multientry.state.limits, "CHOICES", 3)

    def named(s, x):
        for limit in (-1, 1, 3):
            if x[0] < limit:
                return {f"below {limit}": x}
        return {"above": x}

    with pytest.raises(multientry.Error, match="named returns 4 kinds"):
        Twins(module(), named=(named, (LEVELS[0],)))
