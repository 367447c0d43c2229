"""A module in eager beside its exported program, compared after every call."""

import copy
import enum
import tempfile
import types
from collections import deque
from pathlib import Path

import pytest
import torch
from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary
from torch import nn
from torch.utils import _pytree as pytree

import multientry

BACKENDS = ["portable", "xnnpack"]
_MODULES_OWN = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"} - {"training"}


def module(**members):
    """Tensors become buffers, and anything else an attribute."""
    result = nn.Module()
    for name, member in members.items():
        if type(member) is torch.Tensor:
            result.register_buffer(name, member)
        else:
            setattr(result, name, member)
    return result.eval()


def fresh(tree):
    return pytree.tree_map_only(torch.Tensor, torch.clone, tree)


class Twins:
    """Each method is a function of (s, *args), or (function, example, dynamic shapes).

    `notes` name the attributes that eager changes and that are not state, as no call reads them.
    """

    def __init__(
        self, model, backend="xnnpack", state="shared", max_length=None, notes=(), **methods
    ):
        self.eager, self.functions, self.notes = copy.deepcopy(model), {}, tuple(notes)
        self._initial = fresh(values_in(self.eager))
        builder = self.builder = multientry.Builder(model, max_length=max_length)
        for name, declared in methods.items():
            function, example, shapes = (*_as_tuple(declared), (), None)[:3]
            builder.method(function, example=example, dynamic_shapes=shapes or None, name=name)
            self.functions[name] = types.MethodType(function, self.eager)
        self.program = builder.export(backend, state, verify=False)
        self._folder = tempfile.TemporaryDirectory()
        self.path = Path(self._folder.name, "model.pte")
        self.program.save(self.path)
        self.session = multientry.load(self.path)

    def call(self, name, *args, **kwargs):
        ours, theirs = fresh((args, kwargs)), fresh((args, kwargs))
        with torch.no_grad():
            expected = self.functions[name](*theirs[0], **theirs[1])
        actual = self.session.call(name, *ours[0], **ours[1])
        assert_same((actual, ours), (expected, theirs))
        self.assert_same_state()
        return actual

    def refuse(self, name, *args, match="refused the call"):
        """Both reject the call, and the session's state stays as it was."""
        spare = types.MethodType(self.functions[name].__func__, copy.deepcopy(self.eager))
        with pytest.raises(
            (
                IndexError,
                RuntimeError,
                AssertionError,
                ArithmeticError,
                ValueError,
                TypeError,
                AttributeError,
            )
        ):
            spare(*fresh(args))
        with pytest.raises(multientry.Error, match=match):
            self.session.call(name, *fresh(args))
        self.assert_same_state()

    def assert_same_state(self):
        assert_same_state(self.session, self.eager, self._initial, self.notes)

    def cost(self, name):
        return self.program.costs[name]

    def plan(self, name):
        program = deserialize_pte_binary(self.path.read_bytes()).program
        return next(plan for plan in program.execution_plan if plan.name == name)

    def kernels(self, name):
        """The kernel calls of a method that touch tensors' contents, by the operator's name."""
        plan = self.plan(name)
        calls = (instruction.instr_args for instruction in plan.chains[0].instructions)
        named = (
            (plan.operators[c.op_index].name, c) for c in calls if isinstance(c, schema.KernelCall)
        )
        return [(name.removeprefix("aten::"), c) for name, c in named if name.startswith("aten::")]


def values_in(item, name="", parents=()):
    """The tensors and plain values that an object holds, by dotted name."""
    if torch.is_tensor(item):
        return {name: item.detach()}
    if item is None or isinstance(item, int | float | str | enum.Enum):
        return {name: item.name if isinstance(item, enum.Enum) else item}
    if isinstance(item, set):
        return {name: item}
    if isinstance(item, nn.Module):
        own = {key: value for key, value in vars(item).items() if key not in _MODULES_OWN}
        items = item._parameters | item._buffers | item._modules | own
    elif isinstance(item, dict | list | tuple | deque):
        items = item if isinstance(item, dict) else dict(enumerate(item))
    else:
        items = {} if callable(item) else getattr(item, "__dict__", {})
    if id(item) in parents:
        return {}
    inner = (
        values_in(v, f"{name}.{k}".lstrip("."), (*parents, id(item))) for k, v in items.items()
    )
    return {key: value for each in inner for key, value in each.items()}


def assert_same_state(session, eager, initial, notes=(), **tolerance):
    """The session has eager's values, and has every value that eager has changed."""
    now = values_in(eager)
    for name, value in session.state.items():
        if name not in now:  # A long list shows as one tensor.
            items = [now.pop(key) for key in list(now) if key.rpartition(".")[0] == name]
            items = [torch.as_tensor(item, dtype=value.dtype) for item in items]
            now[name] = torch.stack(items) if items else value[:0]
        if isinstance(now[name], set):
            assert set(value.tolist()) == now[name]
        elif tolerance and torch.is_tensor(value):
            torch.testing.assert_close(value, now[name], equal_nan=True, **tolerance)
        else:
            assert_same(value, now[name])
    for name, value in now.items():
        if name not in session.state and not name.startswith(tuple(notes)):
            assert name in initial, f"eager made {name}, and the file left it out"
            assert _is_unchanged(value, initial[name]), (
                f"eager changed {name}, and the file left it out"
            )


def _is_unchanged(now, before):
    if not (torch.is_tensor(now) and torch.is_tensor(before)):
        return type(now) is type(before) and repr(now) == repr(before)
    return now.shape == before.shape and bool(((now == before) | (now != now)).all())


def assert_same(actual, expected):
    ours, theirs = pytree.tree_flatten(actual), pytree.tree_flatten(expected)
    assert len(ours[0]) == len(theirs[0])
    for one, other in zip(ours[0], theirs[0], strict=True):
        if torch.is_tensor(other) and other.dtype == torch.float32:
            torch.testing.assert_close(one, other, rtol=1e-4, atol=1e-5, equal_nan=True)
        elif torch.is_tensor(other) or isinstance(other, float):
            torch.testing.assert_close(one, other, equal_nan=True)
        else:
            assert (type(one), one) == (type(other), other)


def _as_tuple(declared):
    return declared if isinstance(declared, tuple) else (declared,)
