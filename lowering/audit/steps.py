"""What each instruction reads and writes, worked out from its arguments alone."""

from collections import Counter
from collections.abc import Iterable

from attrs import frozen

from multientry.lowering.audit.reader import Group, Instruction, Plan, Tensor
from multientry.state.layout import SCRATCH_ARENA

VIEW = "executorch_prim::et_view"
# It sets a tensor's sizes and leaves its bytes.
RESIZE = "aten::empty"
_PRIMITIVES = ("executorch_prim::", "aten::sym_", "aten::_local_scalar_dense")
# Their kernels write to nothing but what they return. A custom op may write to any argument.
_STOCK = ("aten::", "dim_order_ops::", "quantized_decomposed::")
# They use their first argument's sizes and not its contents.
_SIZES_ONLY = {"aten::sym_size", "aten::sym_numel", "aten::copy", "aten::full_like"}


@frozen
class Step:
    """The values that one instruction uses. Each view is followed by the root that it shows.

    The file does not say which way a delegate or a custom op uses its `unsure` arguments.
    A step goes on to the next if it `continues`, and may go to `target`.
    """

    label: str
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    unsure: tuple[int, ...] = ()
    resizes: tuple[int, ...] = ()
    view: int | None = None
    target: int | None = None
    continues: bool = True

    @property
    def uses(self) -> tuple[int, ...]:
        return self.reads + self.writes + self.unsure + self.resizes


def steps_of(plan: Plan, kept: Iterable[int] = ()) -> list[Step]:
    """The caller writing the inputs, a step for each instruction, and the caller reading.

    `kept` numbers tensors in scratch that hold a value when the call starts.
    """
    mentions = _mentions(plan)
    computed = {i.args[-1] for i in plan.instructions if _gives_number(i)} | set(plan.inputs)
    roots: dict[int, int] = {}
    filled = {*plan.inputs, *kept}

    def rooted(indices: Iterable[int]) -> tuple[int, ...]:
        found = (each for index in indices for each in (index, roots.get(index, index)))
        return tuple(dict.fromkeys(found))

    def is_blank(index: int) -> bool:
        root = roots.get(index, index)
        value = plan.values[root]
        if root in filled or not isinstance(value, Tensor):
            return False
        return value.arena == SCRATCH_ARENA and value.nbytes > 0

    def opaque(label: str, instruction: Instruction) -> Step:
        args = _flat(plan, instruction.args)
        # The last argument is a result, even if nothing reads it. Before that, a blank tensor that
        # nothing else mentions is an input that was never written.
        last = len(_flat(plan, instruction.args[:-1]))
        reads = [i for i in args[:last] if is_blank(i) and mentions[roots.get(i, i)] == 1]
        results = [at for at, index in enumerate(args) if is_blank(index) and index not in reads]
        if instruction.kind == "delegate":
            results = list(range(min([*results, last]), len(args)))
        written = set(results)
        unsure = (index for at, index in enumerate(args) if at not in written)
        return Step(label, rooted(reads), rooted(args[at] for at in results), rooted(unsure))

    steps = [Step("the caller", writes=rooted(plan.inputs))]
    for number, instruction in enumerate(plan.instructions):
        kind, name, args = instruction.kind, instruction.name, instruction.args
        label = f"instruction {number} ({name or kind})"
        if kind == "jump":
            condition = plan.values[args[0]]
            fixed = isinstance(condition, bool) and args[0] not in computed
            target = None if fixed and condition else instruction.target + 1
            step = Step(label, rooted(args), target=target, continues=not fixed or bool(condition))
        elif kind == "free" or not args:
            step = Step(label)
        elif name == VIEW:
            roots[args[-1]] = roots.get(args[0], args[0])
            step = Step(label, reads=rooted(_flat(plan, args[1:-1])), view=args[-1])
        elif kind == "move" or name.startswith(_PRIMITIVES + _STOCK):
            reads, writes = _stock_effects(plan, instruction)
            if name == RESIZE:
                step = Step(label, rooted(reads), resizes=rooted(writes))
            else:
                step = Step(label, rooted(reads), rooted(writes))
        else:
            step = opaque(label, instruction)
        filled.update(step.uses)
        steps.append(step)
    return [*steps, Step("the caller", reads=rooted(_flat(plan, plan.outputs)))]


def _mentions(plan: Plan) -> Counter[int]:
    """How often each value is used, itself or through a view."""
    mentions: Counter[int] = Counter()
    roots: dict[int, int] = {}
    for instruction in plan.instructions:
        args = [roots.get(index, index) for index in _flat(plan, instruction.args)]
        if instruction.name == VIEW and args:
            roots[instruction.args[-1]] = args[0]
        else:
            mentions.update(args)
    mentions.update(roots.get(index, index) for index in _flat(plan, plan.inputs + plan.outputs))
    return mentions


def _stock_effects(plan: Plan, instruction: Instruction) -> tuple[list[int], list[int]]:
    name, args = instruction.name, instruction.args
    if name.endswith("_"):
        # copy_ replaces all of its target. Any other in-place kernel keeps a part.
        return _flat(plan, args[name == "aten::copy_" : -1]), [args[0]]
    reads, writes = _flat(plan, args[name in _SIZES_ONLY : -1]), _flat(plan, args[-1:])
    # The outs stand just before the return value, which repeats them.
    if not _gives_number(instruction) and writes and reads[-len(writes) :] == writes:
        del reads[-len(writes) :]
    return reads, writes


def _gives_number(instruction: Instruction) -> bool:
    primitive = instruction.name.startswith(_PRIMITIVES) and instruction.name != VIEW
    return instruction.kind == "move" or (primitive and bool(instruction.args))


def _flat(plan: Plan, indices: Iterable[int]) -> list[int]:
    flat: list[int] = []
    for index in indices:
        value = plan.values[index]
        flat += value.items if isinstance(value, Group) else (index,)
    return flat
