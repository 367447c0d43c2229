"""A method that the runtime could not hold is refused, with its name, its line and the limit."""

import subprocess
import sys

import pytest
import torch
from torch.export import Dim
from twins import BACKENDS, Twins, module

import multientry

ELEMENTS = "the limit is 2,147,483,647 elements"


def outer(s, x):
    return (x[:, None] * x).amax()


def product(s, x):
    return (x[:, None] @ x[None]).sum(0)


def repeated(s, x):
    return x.repeat(2**16).flip(0)[:2]


def expanded(s, x):
    return x.expand(2**16, -1).flip(1)[0]


def delegated(s, x):
    return (x[:, None] * x).tanh() @ x


def scanned(s, x):
    return x.repeat(2**16).cumsum(0)[-1]


def wide(s, x):
    return x[: 2**15 - 1, None].double() * x.double(), x[: 2**14, None] + x


def deep(s, x):
    return x.view(-1, *[1] * 17).cumsum(0).flatten()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(
    ("method", "limit"),
    [
        *((method, ELEMENTS) for method in (outer, product, repeated, expanded)),
        *((method, ELEMENTS) for method in (delegated, scanned)),
        (wide, "bytes of scratch, and the limit is 17,179,869,184"),
        (deep, "18 dimensions, and the limit is 16"),
    ],
)
def test_a_method_past_a_limit_is_refused(method, limit, is_dynamic, backend):
    builder, shapes = multientry.Builder(), ({0: Dim("n", min=2**15, max=2**16)},)
    builder.method(
        method, example=(torch.ones(2**16),), dynamic_shapes=shapes if is_dynamic else None
    )
    with pytest.raises(multientry.Error, match=limit) as refusal:
        builder.export(backend)
    assert refusal.value.method == method.__name__
    assert refusal.value.line.startswith(
        f"test_size_limits.py:{method.__code__.co_firstlineno + 1}:"
    )


def test_a_lower_max_is_a_remedy():
    pair = Twins(module(), outer=(outer, (torch.ones(3),), ({0: Dim("n", min=1, max=2**8)},)))
    pair.call("outer", torch.randn(2**8))


def test_export_allocates_only_the_filled_part_of_state_that_grows(tmp_path):
    script = tmp_path / "grow.py"
    script.write_text(
        """
import resource, torch, multientry

class Log(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = torch.arange(3.0)

    def add(self, x):
        self.seen = torch.cat([self.seen, x])
        return self.seen[-4:]

builder = multientry.Builder(model := Log(), max_length=2**30)
builder.method(model.add, example=(torch.ones(1),))
builder.export(verify=False).save("log.pte")
# getrusage would count the memory of the process that started this one.
print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])
resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))
try:
    multientry.load("log.pte")
except multientry.Error as error:
    print(error)
""".replace('"log.pte"', repr(str(tmp_path / "log.pte")))
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    kilobytes, error = done.stdout.splitlines()
    assert int(kilobytes) < 2**20
    assert (tmp_path / "log.pte").stat().st_size < 2**16
    assert "needs more memory than is free" in error
