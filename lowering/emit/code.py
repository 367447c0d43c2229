"""One method's tables of values and operators, and its instructions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from executorch.exir import schema


class Code:
    """Instructions name values by their index in `values`."""

    def __init__(self) -> None:
        self.values: list[schema.EValue] = []
        self.instructions: list[schema.Instruction] = []
        self.delegates: list[schema.BackendDelegate] = []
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

    def instruct(self, instruction: Any) -> None:
        self.instructions.append(schema.Instruction(instruction))

    def call(self, operator: str, *args: int) -> None:
        """The last argument receives the kernel's return value."""
        index = self._operators.setdefault(operator, len(self._operators))
        self.instruct(schema.KernelCall(index, list(args)))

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
