"""One method's tables of values and operators, and its instructions."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from executorch.exir import schema

from multientry.state.lines import DelegatedStep


class Code:
    """Instructions name values by their index in `values`."""

    def __init__(self) -> None:
        self.values: list[schema.EValue] = []
        self.instructions: list[schema.Instruction] = []
        self.delegates: list[schema.BackendDelegate] = []
        # For the table of lines: the user's line now, and that of each instruction so far.
        self.line = ""
        self.lines: list[str] = []
        self.steps: dict[int, tuple[DelegatedStep, ...]] = {}
        self.fallbacks: list[tuple[int, int]] = []
        self._operators: dict[str, int] = {}
        self._literals: dict[str, int] = {}

    def add(self, value: Any) -> int:
        self.values.append(schema.EValue(value))
        return len(self.values) - 1

    def literal(self, value: Any) -> int:
        """A value that no instruction writes."""
        key = repr(value)
        if key not in self._literals:
            self._literals[key] = self.add(value)
        return self._literals[key]

    def integer(self, number: int) -> int:
        return self.literal(schema.Int(number))

    def tensor(self, index: int) -> schema.Tensor:
        return self.values[index].val

    def instruct(self, instruction: Any) -> None:
        self.lines.append(self.line)
        self.instructions.append(schema.Instruction(instruction))

    def call(self, operator: str, *args: int) -> None:
        """The last argument receives the kernel's return value."""
        self.instruct(schema.KernelCall(self._operator(operator), list(args)))

    def move(self, source: int, target: int) -> None:
        self.instruct(schema.MoveCall(source, target))

    def compute(self, operator: str, *args: int) -> int:
        """Calls an operator that gives a number, and returns the number's index."""
        result = self.add(schema.Int(0))
        self.call(operator, *args, result)
        return result

    def scalar(self, name: str, *args: int) -> int:
        return self.compute(f"executorch_prim::{name}.Scalar", *args)

    def resize(self, tensor: int, sizes: list[int]) -> None:
        """Sets a tensor's sizes, and leaves its bytes."""
        shape, no_format = self.literal(schema.IntList(sizes)), self.literal(schema.Null())
        self.call("aten::empty.out", shape, no_format, tensor, tensor)

    def jump(self, unless: int | None = None) -> schema.JumpFalseCall:
        """A jump to wherever `land` is called."""
        condition = self.literal(schema.Bool(False)) if unless is None else unless
        jump = schema.JumpFalseCall(condition, 0)
        self.instruct(jump)
        return jump

    def land(self, jump: schema.JumpFalseCall) -> None:
        jump.destination_instruction = len(self.instructions)

    def branch(
        self, condition: int, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> None:
        skip_true = self.jump(condition)
        if_true()
        skip_false = self.jump()
        self.land(skip_true)
        if_false()
        self.land(skip_false)

    @contextmanager
    def loop(self, condition: int) -> Iterator[None]:
        start = len(self.instructions)
        leave = self.jump(condition)
        yield
        self.jump().destination_instruction = start
        self.land(leave)

    def link_values(self, plan: schema.ExecutionPlan, given: Mapping[int, int]) -> list[int]:
        """Adds another method's values, but for those `given`. Returns the new index of each."""
        fresh = itertools.count(len(self.values))
        moved = [given[old] if old in given else next(fresh) for old in range(len(plan.values))]
        for value in (each.val for old, each in enumerate(plan.values) if old not in given):
            if isinstance(value, schema.IntList | schema.TensorList | schema.OptionalTensorList):
                value = type(value)([item if item < 0 else moved[item] for item in value.items])
            elif isinstance(value, schema.Tensor):
                value = dataclasses.replace(value, extra_tensor_info=None)
            self.add(value)
        return moved

    def link_instructions(self, plan: schema.ExecutionPlan, moved: Sequence[int]) -> None:
        """Adds another method's instructions, over the values that `link_values` added."""
        start, first_delegate = len(self.instructions), len(self.delegates)
        self.delegates += plan.delegates
        names = [".".join(filter(None, (each.name, each.overload))) for each in plan.operators]
        for instruction in (each.instr_args for each in plan.chains[0].instructions):
            if isinstance(instruction, schema.JumpFalseCall):
                jump = self.jump(moved[instruction.cond_value_index])
                jump.destination_instruction = start + instruction.destination_instruction
                continue
            args = [moved[arg] for arg in instruction.args]
            if isinstance(instruction, schema.KernelCall):
                self.call(names[instruction.op_index], *args)
            else:
                delegate = first_delegate + instruction.delegate_index
                self.instruct(schema.DelegateCall(delegate, args))

    def finish(
        self, name: str, inputs: list[int], outputs: list[int], arenas: list[int]
    ) -> schema.ExecutionPlan:
        operators = [schema.Operator(*operator.partition(".")[::2]) for operator in self._operators]
        chain = schema.Chain(inputs, outputs, self.instructions, None)
        return schema.ExecutionPlan(
            name,
            schema.ContainerMetadata("", ""),
            self.values,
            inputs,
            outputs,
            [chain],
            operators,
            self.delegates,
            [0, *arenas],
        )

    def _operator(self, name: str) -> int:
        return self._operators.setdefault(name, len(self._operators))
