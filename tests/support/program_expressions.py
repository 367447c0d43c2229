"""Random expressions over tensors, as source text.

Each is tried in eager as it is written, in two worlds whose positions and dynamic sizes differ.
That gives its shape and dtype, and shows which of its sizes are known only at run time.
"""

import random

import attrs
import torch
from program_oracle import Undefined

MISFITS = (IndexError, RuntimeError, TypeError, ValueError, Undefined)


@attrs.frozen
class Scope:
    """What one block of a method can use. With `exact`, every number is a whole one."""

    rng: random.Random
    exact: bool
    worlds: list
    tensors: list
    ints: list
    int_tensors: list
    indices: list

    def inner(self):
        names = {name: list(getattr(self, name)) for name in ("tensors", "ints", "int_tensors")}
        return attrs.evolve(self, worlds=[dict(world) for world in self.worlds], **names)

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *options):
        return self.rng.choice(options)

    def values(self, text):
        return [eval(text, world) for world in self.worlds]

    def value(self, text):
        return eval(text, self.worlds[0])

    def sizes(self, text):
        """An int for each fixed size, and an expression for each other."""
        lengths = tuple(world.get("n") for world in self.worlds)
        shapes = zip(*(x.shape for x in self.values(text)), strict=True)
        return [
            each[0] if len(set(each)) == 1 else "n" if each == lengths else f"{text}.shape[{dim}]"
            for dim, each in enumerate(shapes)
        ]

    def attempt(self, make, *args):
        """What `make` writes, on the first try that eager accepts."""
        for _ in range(12):
            try:
                text = make(self, *args)
                self.values(text)
                return text
            except MISFITS:
                continue
        raise ValueError("nothing fits")


def listed(items):
    return f"({', '.join(map(str, items))}{',' * (len(items) == 1)})"


def run_time_int(scope, tensors_too=False):
    options = [*scope.ints, *(f"{name}.item()" for name in scope.int_tensors)]
    text = scope.pick(*options, *(scope.int_tensors if tensors_too else ()))
    return scope.pick(*[text] * 6, f"({text} + 1)", f"({text} - 1)", f"({text} % 3)", f"(-{text})")


def position(scope, size, tensors_too=True):
    if (scope.ints or scope.int_tensors) and scope.chance(0.45):
        return run_time_int(scope, tensors_too)
    return str(scope.rng.randrange(-size, size))


def index(scope, size):
    """A tensor of positions, of one dimension."""
    fixed = scope.rng.sample(range(size), min(size, scope.pick(1, 2, 3)))
    options = [f"torch.tensor({fixed})", *scope.indices * 2]
    for name in scope.int_tensors:
        count = scope.pick(2, "n" if "n" in scope.ints else 3)
        options += [f"{name}.view(1)", f"({name} + torch.arange({count}))"]
    return scope.pick(*options)


def span(scope, size):
    start, end = position(scope, size + 1), position(scope, size + 1)
    length = scope.pick(1, 2, 3, *["n"] * 3 * ("n" in scope.ints))
    bounds = scope.pick(f"{start}:", f":{end}", f"{start}:{end}", ":", "1:", ":-1", f":{length}")
    bounds = f"{start}:{start} + {length}" if scope.chance(0.25) else bounds
    return bounds + scope.pick("", "", "", "", ":2", ":3")


def subscript(scope, text, advanced=False):
    shape = scope.value(text).shape
    count = scope.rng.randint(1, len(shape))
    from_the_end = scope.chance(0.2)
    items = []
    for size in shape[-count:] if from_the_end else shape[:count]:
        make = scope.pick(position, position, span, span, None, *[index] * 3 * advanced)
        items.append(make(scope, size) if make else ":")
    if scope.chance(0.05):
        items.insert(scope.rng.randint(0, count), "None")
    return f"{text}[{', '.join(['...'] * from_the_end + items)}]"


def _view(scope, text, writable):
    shape = scope.value(text).shape
    if not shape:
        return scope.pick(f"{text}[None]", f"{text}.view(1, 1)", f"{text}[...]")
    dim, other = (scope.rng.randrange(len(shape)) for _ in range(2))
    size, at = shape[dim], position(scope, shape[dim], tensors_too=False)
    length = scope.pick(1, 2, size // 2, *(name for name in scope.ints if name in "nj"))
    if scope.chance(0.4):
        return subscript(scope, text)
    methods = [
        f"select({dim}, {at})",
        f"narrow({dim}, {at}, {length})",
        f"narrow({dim}, {at}, {length})",
        f"transpose({dim}, {other})",
        "mT",
        f"permute{listed(scope.rng.sample(range(len(shape)), len(shape)))}",
        scope.pick("view(-1)", "view(2, -1)", "view(-1, 2)", f"view(-1, {size})"),
        f"diagonal({scope.pick(0, 0, 1, -1)}, -2, -1)",
        f"unfold({dim}, 2, {scope.pick(2, 3)})",
        f"unsqueeze({dim})",
        scope.pick(f"chunk(2, {dim})[1]", f"split(2, {dim})[0]", f"unbind({dim})[-1]"),
    ]
    if not writable:
        methods += [f"unfold({dim}, 3, 1)", f"expand{listed([2] + [-1] * len(shape))}"]
    return f"{text}.{scope.pick(*methods)}"


def view(scope, writable=False):
    """A tensor in scope, or a view of one."""
    text = scope.pick(*scope.tensors, *scope.tensors[-3:])
    for _ in range(scope.pick(0, 0, 0, 1, 1, 2)):
        text = scope.attempt(_view, text, writable)
    return text


def _fitted(scope, sizes, depth):
    text = expression(scope, depth)
    own = scope.sizes(text)
    if own == sizes[len(sizes) - len(own) :]:
        return text
    if all(isinstance(size, int) for size in own + sizes) and scope.chance(0.3):
        count = torch.Size(sizes).numel()
        start = scope.rng.randint(0, torch.Size(own).numel() - count)
        return f"{text}.reshape(-1)[{start}:{start + count}].view({listed(sizes)})"
    dropped = max(len(own) - len(sizes), 0)
    items = [position(scope, size) for size in scope.value(text).shape[:dropped]]
    for have, want in zip(own[dropped:], sizes[len(sizes) - len(own) + dropped :], strict=True):
        if have == want:
            items.append(":")
        elif isinstance(have, int) and isinstance(want, int) and have >= want:
            step = scope.pick(1, 2) if have >= 2 * want else 1
            start = scope.rng.randint(0, have - want * step)
            items.append(f"{start}:{start + want * step}" + f":{step}" * (step > 1))
        elif isinstance(have, int) and isinstance(want, str):
            items.append(f":{want}")
        elif scope.chance(0.15):
            items.append(":1")
        else:
            raise ValueError("too small")
    return f"{text}[{', '.join(items)}]"


def fitted(scope, sizes, depth=1, dtype=None, whole=False):
    """An expression that broadcasts to these sizes, or with `whole` has them."""
    text = scope.attempt(_fitted, sizes, depth)
    if whole and scope.sizes(text) != sizes:
        text = f"{text}.expand({listed(sizes)})"
    if dtype is not None and scope.value(text).dtype != dtype:
        if not scope.exact and not dtype.is_floating_point:
            raise ValueError("rounding could change a whole number")
        text = f"{text}.to({dtype})"
    return text


def condition(scope):
    """A bool tensor of one element, or a Python bool."""
    options = [f"({name} > {scope.pick(0, 1)})" for name in scope.ints + scope.int_tensors]
    options += [f"({name} % 2 == 0)" for name in scope.ints + scope.int_tensors]
    if scope.exact:
        options += [f"({view(scope)}.sum() > {scope.pick(-2, 0, 3)})"] * (1 + len(options) // 2)
    return scope.pick(*options)


def _unary(scope, x, depth):
    shape = scope.value(x).shape
    dim = scope.rng.randrange(-len(shape), len(shape)) if shape else 0
    methods = ["relu()", "neg()", "abs()", "clone()", "clamp(-3, 3)", "contiguous()", "flatten()"]
    methods += ["sum()", f"sum({dim})", f"sum({dim}, keepdim=True)", f"amax({dim})", "float()"]
    methods += [f"cumsum({dim})", f"flip({dim})", f"roll({scope.pick(1, -1, 2)}, {dim})", "tril()"]
    if scope.exact:
        methods += ["long()", "half()", "double()", "gt(0)", "remainder(5)", f"argmax({dim})"]
    else:
        methods += ["tanh()", "sigmoid()", "softmax(-1)", f"softmax({dim})", "div(3)"] * 2
    return f"{x}.{scope.pick(*methods)}"


def _binary(scope, x, depth):
    y = fitted(scope, scope.sizes(x), depth)
    x, y = scope.pick((x, y), (x, y), (y, x))
    forms = [f"({x} + {y})", f"({x} - {y})", f"({x} * {y})", f"({x} + {y}).relu()"] * 2
    forms += [f"({x} + {y}).relu_()", f"torch.maximum({x}, {y})"]
    return scope.pick(*forms, *[f"torch.where({x} > 0, {x}, {y})"] * scope.exact)


def _with_number(scope, x, depth):
    number = scope.pick(1, 2, -1, 3, 2.0, *scope.ints)
    return scope.pick(f"({x} + {number})", f"({x} * {number})", f"({number} - {x})")


def _product(scope, x, depth):
    inner, dtype = scope.sizes(x)[-1], scope.value(x).dtype
    outer = scope.pick(inner, *scope.sizes(scope.pick(*scope.tensors)))
    if scope.chance(0.5):
        text = f"({x} @ {fitted(scope, [inner, outer], 0, dtype, whole=True)})"
    else:
        weight = fitted(scope, [outer, inner], 0, dtype, whole=True)
        bias = fitted(scope, [outer], 0, dtype, whole=True) if scope.chance(0.5) else None
        text = f"F.linear({x}, {weight}, {bias})"
    return text + scope.pick("", ".clamp(-4, 4)", ".relu()")


def _joined(scope, x, depth):
    sizes = scope.sizes(x)
    dim = scope.rng.randrange(len(sizes))
    if scope.chance(0.2):
        return f"torch.stack([{x}, {fitted(scope, sizes, depth, whole=True)}], {dim})"
    if scope.chance(0.2):
        return f"F.pad({x}, {scope.pick((1, 0), (0, 2), (1, -1))})"
    if scope.chance(0.5):
        x, sizes[dim] = f"{x}[{':, ' * dim}1:]", 1
    parts = [x, fitted(scope, sizes, depth, whole=True)]
    return f"torch.cat([{', '.join(scope.rng.sample(parts, 2))}], {dim})"


def _gathered(scope, x, depth):
    dim = scope.rng.randrange(scope.value(x).dim())
    rows = index(scope, scope.value(x).shape[dim])
    return subscript(scope, x, True) if scope.chance(0.6) else f"{x}.index_select({dim}, {rows})"


def _computed(scope, depth):
    make = scope.pick(*[_unary, _binary] * 3, _with_number, _product, _product, _joined, _gathered)
    return make(scope, expression(scope, depth - 1), depth - 1)


def expression(scope, depth):
    return scope.attempt(_computed, depth) if depth > 0 and scope.chance(0.7) else view(scope)
