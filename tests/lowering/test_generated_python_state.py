"""Generated programs that keep state in Python and branch on values, against eager.

For a long run: `PROGRAMS=3000 PROGRAMS_SEED=7 pytest tests/lowering/test_generated_python_state.py`
"""

import linecache
import os
import random
from collections import deque

import pytest
import torch
from torch.export import Dim
from twins import BACKENDS, Twins, assert_same, module, values_in

import multientry

COUNT, SEED = int(os.environ.get("PROGRAMS", 6)), int(os.environ.get("PROGRAMS_SEED", 1))
MAX_LENGTH = 200

# Tensors hold whole numbers, so that no rounding can tip a branch.
CONDITIONS = [
    "x[0, 0] > 0",
    "y.sum() > 1",
    "bool(y[1] < 0) and s.count > 1",
    "s.count % 3 == 0",
    "k > 1",
    "s.flag",
    "s.flag is False or y[0] > 0",
    "s.maybe is None",
    "len(x) > 2",
    "len(s.recent) == 2",
    "s.rows.shape[0] > 3",
    "s.rate > 2.5",
]
STATEMENTS = [
    "y = (y + x[-1]).fmod(7)",
    "y = y.flip(0) - k",
    "y = s.total",
    "y += 1",
    "k = k + 1",
    "k = int(y[0]) % 3",
    "k = min(k, len(x))",
    "s.total.add_(y).fmod_(11)",
    "s.total[k % 2] = s.count",
    "s.total = (s.total - y).fmod(5)",
    "s.count += 1",
    "s.count = k",
    "s.count -= len(x)",
    "y = y + s.count % 4",
    "s.rate = s.rate / 2 + k",
    "s.flag = not s.flag",
    "s.flag = bool(y[0] > 0)",
    "s.maybe = y * 2 if s.maybe is None else (s.maybe + y).fmod(9)",
    "s.maybe = None",
    "y = y if s.maybe is None else y + s.maybe",
    "s.recent.append(y + 1)",
    "s.recent.clear()",
    "y = y + sum(s.recent) if s.recent else y",
    "s.rows = torch.cat([s.rows, x])",
    "s.rows = torch.cat([s.rows, y[None]])[-4:]",
    "s.rows = s.rows[:k]",
    "s.rows = s.rows[1:]",
    "y = (y + s.rows.sum(0)).fmod(13)",
    "s.table['a'] = s.table.get('a', 0) + k",
    "k = s.table.pop('a', 1) % 4",
]
RESULT = "return y * 1, k, s.count, s.rows.sum(0), s.total * 1"


def block(rng, depth, jumps):
    lines = []
    for _ in range(rng.randint(1, 2 if depth else 4)):
        kind = rng.random() + depth * 0.25
        if kind < 0.3:
            lines += [f"if {rng.choice(CONDITIONS)}:", *block(rng, depth + 1, jumps)]
            lines += [f"    {rng.choice(jumps)}"] * (rng.random() < 0.25)
            lines += ["else:", *block(rng, depth + 1, jumps)] * (rng.random() < 0.4)
        elif kind < 0.4 and not depth:
            head = rng.choice(["for _ in range(2):", "for _ in range(k % 3):", "while left > 0:"])
            body = block(rng, 1, ["break", "continue"])
            lines += ["left = x[0, 1].abs()", head, "    left = left - 1", *body]
        else:
            lines.append(rng.choice(STATEMENTS))
    return [f"    {line}" for line in lines]


def methods(rng, path):
    source = ""
    for name in ("first", "second")[: rng.randint(1, 2)]:
        body = ["    y, k = x[0] * 1, 1", *block(rng, 0, [RESULT]), f"    {RESULT}"]
        source += "\n".join([f"def {name}(s, x):", *body, ""])
    path.write_text(source)
    linecache.checkcache()
    scope = {"torch": torch}
    exec(compile(source, str(path), "exec"), scope)
    return source, {name: scope[name] for name in ("first", "second") if name in scope}


@pytest.mark.parametrize("seed", range(SEED * COUNT, (SEED + 1) * COUNT))
def test_a_generated_program_matches_eager(seed, tmp_path):
    rng = random.Random(seed)
    source, functions = methods(rng, tmp_path / "program.py")
    print(source)
    tensors = {"total": torch.zeros(2), "rows": torch.zeros(rng.randint(0, 1), 2)}
    plain = {"count": 0, "rate": 1.0, "flag": False, "maybe": None, "table": {}}
    model = module(recent=deque(maxlen=2), **tensors, **plain)
    shapes = ({0: Dim("n", min=1, max=4)},)
    declared = {name: (f, (torch.ones(2, 2),), shapes) for name, f in functions.items()}
    options = (rng.choice(BACKENDS), rng.choice(["shared", "caller"]), MAX_LENGTH)
    try:
        pair = Twins(model, *options, **declared)
    except multientry.Error as error:
        is_loop_of_forms = "paths through" in error.cause and "while" in source
        assert is_loop_of_forms or "its own memory" in error.remedy
        pytest.skip(f"It is rightly refused: {error}")
    for _ in range(12):
        name, x = rng.choice(list(functions)), torch.randint(-3, 4, (rng.randint(1, 4), 2)).float()
        assert_same(pair.session.call(name, x.clone()), pair.functions[name](x.clone()))
        now = values_in(pair.eager)
        assert_same(dict(pair.session.state), {name: now[name] for name in pair.session.state})
