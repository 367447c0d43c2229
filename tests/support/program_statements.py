"""Random statements, as lines of source. Each has run in eager by the time it is kept."""

import torch
from program_expressions import (
    MISFITS,
    condition,
    expression,
    fitted,
    index,
    position,
    subscript,
    view,
)


def block(scope, count, nesting, may_assign=False):
    makers = [_local] * 5 + [_write] * 5 + [_write_subscript] * 5 + [_write_rows] * 3
    makers += [_swap_contents, _shift, _advance, _check]
    makers += [_assign] * 3 + [_rotate] if may_assign else []
    makers += [_cond, _cond, _loop] if nesting else []
    lines = []
    for _ in range(count):
        make = scope.pick(*makers)
        for _ in range(6):
            name = f"v{scope.rng.randrange(1000)}"
            if name in scope.worlds[0]:
                continue
            try:
                text = make(scope, name, nesting)
                for world in scope.worlds:
                    exec(text, world)
            except MISFITS:
                continue
            if torch.is_tensor(scope.worlds[0].get(name)):
                scope.tensors.append(name)
            lines += text.splitlines()
            break
    return lines


def indented(lines):
    return [f"    {line}" for line in lines]


def _local(scope, name, nesting):
    if scope.chance(0.25):
        return f"{name} = {view(scope)}.clone()"
    return f"{name} = {view(scope, True) if scope.chance(0.3) else expression(scope, 3)}"


def _target(scope):
    """A tensor to write. State that holds a position changes only by `_advance`."""
    text = view(scope, writable=True)
    if text.startswith("s.w"):
        raise ValueError("weights stay constant")
    return text


def _update(scope, target, **how):
    return fitted(scope, scope.sizes(target), scope.pick(0, 1, 2), **how)


def _number(scope):
    return scope.pick(0, 0, 1, 2, -3, *scope.ints)


def _write(scope, name, nesting):
    x = _target(scope)
    y, number = _update(scope, x), _number(scope)
    forms = [f"{x}.{method}({y})" for method in ("copy_", "copy_", "add_", "add_", "sub_", "mul_")]
    forms += [f"{x}.zero_()", f"{x}.fill_({number})", f"{x}.add_({number})", f"{x}.neg_()"]
    forms += [f"{x}.add_({y}).relu_()", f"F.relu({x}, inplace=True)", f"{x}.clamp_(-2, 2)"]
    forms += [f"{x}.add_({y}, alpha=2)", f"{name} = {x}.add_({y}).relu()"]
    forms += [f"torch.add({_update(scope, x, whole=True)}, {y}, out={x})"]
    if x.startswith("s.") and x[2:].isalnum():
        forms += [f"{x} += {y}"] * 3
    if scope.exact:
        forms += [f"{x}.masked_fill_({y} > 0, {number})", f"{x}[{x} < 0] = {number}"]
    else:
        forms += [f"{x}.tanh_()", f"{x}.mul_(0.9).add_({y}, alpha=0.1)"]
    return scope.pick(*forms)


def _write_subscript(scope, name, nesting):
    x = subscript(scope, _target(scope), advanced=scope.chance(0.35))
    y = _number(scope) if scope.chance(0.2) else _update(scope, x)
    return f"{x} {scope.pick('=', '=', '=', '+=', '+=', '*=', '-=')} {y}"


def _rows(scope, x):
    """An operator that writes rows of `x`, without its trailing underscore, and its arguments."""
    shape, dtype = scope.value(x).shape, scope.value(x).dtype
    dim = scope.rng.randrange(len(shape))
    rows, at = index(scope, shape[dim]), position(scope, shape[dim], tensors_too=False)
    picked = f"{x}.index_select({dim}, {rows})"
    y = _update(scope, picked, dtype=dtype, whole=True)
    spread = f"{rows}.view({[-1 if d == dim else 1 for d in range(len(shape))]})"
    kind = scope.rng.randrange(10)
    if kind == 0:
        y = _update(scope, f"{x}.select({dim}, {at})", dtype=dtype, whole=True)
        return "select_scatter", f"{y}, {dim}, {at}"
    if kind == 1:
        y = _update(scope, f"{x}.narrow({dim}, {at}, 2)", dtype=dtype, whole=True)
        return "slice_scatter", f"{y}, {dim}, {at}, {at} + 2"
    if kind == 2:
        y = _update(scope, f"{x}[{rows}]", dtype=dtype)
        return "index_put", f"({rows},), {y}, accumulate={scope.chance(0.5)}"
    if kind == 3:
        return scope.pick("scatter", "scatter_add"), f"{dim}, {spread}.expand_as({picked}), {y}"
    if kind == 4:
        return "index_fill", f"{dim}, {rows}, {_number(scope)}"
    return scope.pick("index_copy", "index_copy", "index_add"), f"{dim}, {rows}, {y}"


def _write_rows(scope, name, nesting):
    x = _target(scope)
    method, args = _rows(scope, x)
    if method.endswith("_scatter") or scope.chance(0.2):
        return scope.pick(f"{x}.copy_({x}.{method}({args}))", f"{name} = {x}.{method}({args})")
    return f"{x}.{method}_({args})"


def _buffers(scope):
    return [name for name in scope.tensors if name.startswith("s.") and name != "s.w"]


def _assignable(scope):
    """Assigning one of two aliases is mostly refused, so that is tried less often."""
    aliased = ("s.a", "s.t", "s.u") if "s.t" in scope.tensors and scope.chance(0.85) else ()
    return [name for name in _buffers(scope) if name not in aliased]


def _assign(scope, name, nesting):
    x = scope.pick(*_assignable(scope))
    if scope.chance(0.3):
        method, args = _rows(scope, x)
        return f"{x} = {x}.{method}({args})"
    y = fitted(scope, scope.sizes(x), 2, scope.value(x).dtype, whole=True)
    if scope.sizes(y) != scope.sizes(x):
        raise ValueError("a buffer keeps its shape")
    return f"{x} = {y}" + scope.pick("", *[".clone()"] * 3)


def _alike(scope, buffers):
    x = scope.value(scope.pick(*buffers))
    kinds = {name: (scope.value(name).shape, scope.value(name).dtype) for name in buffers}
    names = [name for name, kind in kinds.items() if kind == (x.shape, x.dtype)]
    return scope.rng.sample(names, scope.rng.randint(2, len(names)))


def _rotate(scope, name, nesting):
    names = _alike(scope, _assignable(scope))
    return f"{', '.join(names)} = {', '.join(names[1:] + names[:1])}"


def _swap_contents(scope, name, nesting):
    names = _alike(scope, _buffers(scope))
    if scope.chance(0.4):
        size = scope.value(names[0]).shape[0]
        names = [f"{scope.pick(*names)}[{position(scope, size)}]" for _ in names]
    copies = [f"{x}.copy_({y})" for x, y in zip(names, [*names[1:], name], strict=True)]
    return "\n".join([f"{name} = {names[0]}.clone()", *copies])


def _shift(scope, name, nesting):
    x = _target(scope)
    dim = scope.rng.randrange(scope.value(x).dim())
    low, high = scope.rng.sample([f"{x}[{':, ' * dim}{part}]" for part in (":-1", "1:")], 2)
    return scope.pick(
        f"{low} = {high}", f"{low} = {high}.clone()", f"{x}.copy_({x}.roll(1, {dim}))"
    )


def _advance(scope, name, nesting):
    if "s.pos" not in scope.int_tensors:
        raise ValueError("there is no position")
    step = scope.pick(1, 1, -1, *scope.ints)
    wrap = f"s.pos.copy_((s.pos + {step}) % 3)"
    return scope.pick(f"s.pos += {step}", f"s.pos.add_({step})", wrap, wrap, f"s.pos.fill_({step})")


def _check(scope, name, nesting):
    numbers = [*scope.ints, *(f"{tensor}.item()" for tensor in scope.int_tensors)]
    numbers += [f"{view(scope)}.sum().item()"] * 2 * scope.exact
    number = scope.pick(*numbers)
    seen = scope.values(number)
    return f"torch._check({number} {scope.pick(f'<= {max(seen) + 1}', f'>= {min(seen) - 1}')})"


def _cond(scope, name, nesting):
    flag, lines = condition(scope), []
    like = view(scope) if scope.chance(0.6) else None
    for side in ("yes", "no"):
        inner = scope.inner()
        body = block(inner, scope.pick(0, 1, 1, 2, 3), nesting - 1)
        result = "()"
        if like:
            result = _update(inner, like, dtype=scope.value(like).dtype, whole=True) + ".clone()"
        lines += [f"def {side}_{name}():", *indented([*body, f"return {result}"])]
    return "\n".join([*lines, f"{name} = cond({flag}, yes_{name}, no_{name})"])


def _loop(scope, name, nesting):
    start, inner = f"{view(scope)}.clone()", scope.inner()
    count, carried = f"k_{name}", f"c_{name}"
    for turn, world in enumerate(inner.worlds):
        world.update({count: torch.tensor(turn), carried: eval(start, world)})
    inner.tensors.append(carried)
    inner.int_tensors.append(count)
    body = block(inner, scope.pick(0, 1, 2, 3), nesting - 1)
    result = _update(inner, carried, dtype=inner.value(carried).dtype, whole=True)
    turns = scope.pick(2, 3, *scope.ints, *(x for x in scope.int_tensors if x != "s.pos"))
    return "\n".join(
        [
            f"def more_{name}({count}, {carried}):",
            f"    return {count} < {turns}",
            f"def turn_{name}({count}, {carried}):",
            *indented([*body, f"return {count} + 1, {result}.clone()"]),
            f"_, {name} = while_loop(more_{name}, turn_{name}, (torch.tensor(0), {start}))",
        ]
    )
