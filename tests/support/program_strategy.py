"""A Hypothesis strategy for whole stateful programs, each a Python module with calls to make."""

import contextlib
import linecache
import zlib

import torch
from hypothesis import strategies
from program_expressions import MISFITS, Scope, expression, listed
from program_oracle import Watch
from program_statements import block, indented

PRELUDE = """\
import torch
import torch.nn.functional as F
from torch import cond, tensor, while_loop
from torch.export import Dim


def data(seed, shape, dtype=torch.float32):
    numbers = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed))
    return numbers.to(dtype)

"""
_DTYPES = ("int64", "int32", "float64", "float16", "bfloat16", "bool", "int16")
# Rows and columns. XNNPACK gets a lone operator only if it has 256 elements or more.
_SIZES = ((3, 4), (4, 4), (4, 6), (6, 3), (5, 5), (16, 18), (18, 18), (8, 36))


def load(source, eager):
    """The names that a program defines. In eager, control flow is Python's own."""
    path = f"program{zlib.crc32(source.encode())}.py"
    linecache.cache[path] = (len(source), None, source.splitlines(True), path)
    names = {"__name__": "program"}
    exec(compile(source, path, "exec"), names)
    if eager:
        names.update(cond=_cond, while_loop=_while_loop)
    return names


def _cond(flag, if_true, if_false):
    return if_true() if flag else if_false()


def _while_loop(goes_on, step, carried):
    while goes_on(*carried):
        carried = step(*carried)
    return carried


def _data(rng, shape, dtype):
    suffix = "" if dtype == "float32" else f", torch.{dtype}"
    return f"data({rng.randrange(100)}, {listed(shape)}{suffix})"


def _buffers(rng, shapes, dtypes):
    kinds = [(shapes[0], dtypes[0])] * rng.randint(1, 3)
    kinds += [(rng.choice(shapes), rng.choice(dtypes)) for _ in range(rng.randint(0, 2))]
    buffers = {f"s.{name}": _data(rng, *kind) for name, kind in zip("abcde", kinds, strict=False)}
    if rng.random() < 0.2:
        buffers["s.a"] += rng.choice((".zero_()", ".mT.contiguous().mT"))
    if rng.random() < 0.3:
        views = ("", "[1]", "[1:]", ".t()", ".reshape(-1)", "[:, ::2]", ".diagonal()", "[:, -1]")
        for name in rng.choice(("t", "tu")):
            buffers[f"s.{name}"] = f"s.a{rng.choice(views)}"
    if rng.random() < 0.4:
        buffers["s.w"] = _data(rng, rng.choice(shapes[:4]), dtypes[0])
    if rng.random() < 0.5:
        buffers["s.pos"] = "tensor(0)"
    return buffers


class _Parameters:
    """A method's parameters. `x` may have `n` rows, and `ids` as many positions."""

    def __init__(self, rng, shapes, dtypes):
        self.rng, self.rows = rng, shapes[0][0]
        odds = {"x": 0.85, "y": 0.3, "i": 0.5, "j": 0.2, "p": 0.35, "ids": 0.3}
        self.names = [name for name, chance in odds.items() if rng.random() < chance]
        self.kinds = {name: (rng.choice(shapes), rng.choice(dtypes)) for name in "xy"}
        self.is_dynamic = "x" in self.names and rng.random() < 0.4
        if self.is_dynamic:
            self.kinds["x"] = (shapes[0], self.kinds["x"][1])
        self.bounds = (rng.choice((0, 0, 1)), self.rows + rng.choice((0, 0, 2)))

    def arguments(self, n, positions, ids):
        texts = {"i": positions[0], "j": positions[1], "p": f"tensor({positions[2]})"}
        texts["ids"] = f"tensor({ids[: n if self.is_dynamic else 2]}, dtype=torch.int64)"
        for name, (shape, dtype) in self.kinds.items():
            is_dynamic = self.is_dynamic and name == "x"
            texts[name] = _data(self.rng, (n, *shape[1:]) if is_dynamic else shape, dtype)
        return listed([texts[name] for name in self.names])

    def random_arguments(self):
        rng, rows = self.rng, self.rows
        low, high = (0, 2) if rng.random() < 0.6 else (-rows - 1, rows + 1)
        n = rng.choice((*self.bounds, 1, 2, 2, 3))
        ids = [rng.randint(low, high) for _ in range(max(n, 2))]
        return self.arguments(n, [rng.randint(low, high) for _ in range(3)], ids)

    def dynamic_shapes(self):
        size = "{{0: Dim('n', min={}, max={})}}".format(*self.bounds)
        sizes = [size if name in ("x", "ids") else "None" for name in self.names]
        return listed(sizes) if self.is_dynamic else "None"


def _method(rng, name, parameters, constructor, exact):
    """The lines of a method, and its example."""
    names = parameters.names
    examples = [
        parameters.arguments(2, (1, 2, 0), [1, 0, 2]),
        parameters.arguments(3, (0, 1, 1), [0, 2, 1]),
    ]
    lines = ["n = x.shape[0]"] * parameters.is_dynamic
    worlds = [load(PRELUDE + constructor, eager=True) for _ in examples]
    for number, (world, example) in enumerate(zip(worlds, examples, strict=True)):
        world.update(zip(names, eval(example, world), strict=True), s=world["Model"]())
        getattr(world["s"], "pos", torch.tensor(0)).fill_(number)
        exec("\n".join(lines), world)
    state = [f"s.{key}" for key, x in vars(worlds[0]["s"]).items() if torch.is_tensor(x)]

    def among(*wanted):
        return [x for x in (*state, *names, *["n"] * parameters.is_dynamic) if x in wanted]

    tensors = among(*set(state) - {"s.pos"}, "x", "y")
    scope = Scope(rng, exact, worlds, tensors, among(*"ijn"), among("p", "s.pos"), among("ids"))
    results = []
    with Watch():
        lines += block(scope, rng.randint(1, 6), rng.choice((0, 1, 2)), may_assign=True)
        results += [x for x in scope.tensors if x[0] == "v" and rng.random() < 0.6]
        for _ in range(rng.choice((0, 1, 1, 2))):
            with contextlib.suppress(*MISFITS):
                results.append(expression(scope, rng.choice((0, 0, 1, 2))))
    if scope.int_tensors and rng.random() < 0.15:
        results.append(f"{rng.choice(scope.int_tensors)}.item() + 1")
    lines += ["return (", *(f"    {result}," for result in results), ")"]
    return [f"def {name}({', '.join(['s', *names])}):", *indented(lines)], examples[0]


def write_program(rng):
    exact = rng.random() < 0.75
    rows, columns = rng.choice(_SIZES)
    shapes = [(rows, columns)] * 2 + [(columns, rows), (columns, columns), (columns,)]
    shapes += [(2, rows, columns), (rows, 2, columns), (1, columns), ()]
    dtypes = ["float32"] * 2
    if exact and rng.random() < 0.4:
        dtypes = rng.sample(["float32", *rng.sample(_DTYPES, 2)], 3)
    assignments = [f"{name} = {x}" for name, x in _buffers(rng, shapes, dtypes).items()]
    body = ["def __init__(s):", *indented(["super().__init__()", *assignments])]
    constructor = "\n".join(["", "class Model(torch.nn.Module):", *indented(body), ""])
    methods = {f"m{k}": _Parameters(rng, shapes, dtypes) for k in range(rng.choice((1, 2, 2, 3)))}
    lines, examples = [], []
    for name, parameters in methods.items():
        method, example = _method(rng, name, parameters, constructor, exact)
        lines += ["", *indented(method)]
        shapes = parameters.dynamic_shapes()
        examples.append(f'"{name}": dict(example={example}, dynamic_shapes={shapes}),')
    order = rng.choices(list(methods), k=6 * len(methods))
    calls = [f'("{name}", {methods[name].random_arguments()}),' for name in order]
    lines += ["", "", "EXAMPLES = {", *indented(examples), "}", "CALLS = [", *indented(calls), "]"]
    # Each program meets both backends and both layouts, in one of the two ways to pair them.
    settings = list(zip(("xnnpack", "portable"), rng.sample(("shared", "caller"), 2), strict=True))
    lines += [f"SETTINGS = {settings}", f"ROUNDING = {0.0 if exact else 1e-5}", ""]
    return PRELUDE + constructor + "\n".join(lines)


# Each choice depends on what eager made of the ones before, so Hypothesis draws only a seed, and a
# failing program is cut down by its lines.
programs = strategies.randoms(use_true_random=True).map(write_program)
