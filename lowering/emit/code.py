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

    def instruct(self, instruction: Any) -> None:
        self.instructions.append(schema.Instruction(instruction))

    def call(self, operator: str, *args: int) -> None:
        """The last argument receives the kernel's return value."""
        index = self._operators.setdefault(operator, len(self._operators))
        self.instruct(schema.KernelCall(index, list(args)))

    def branch(
        self, condition: int, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> None:
        skip_true = self._jump(condition)
        if_true()
        skip_false = self._jump(self.literal(schema.Bool(False)))
        skip_true.destination_instruction = len(self.instructions)
        if_false()
        skip_false.destination_instruction = len(self.instructions)

    @contextmanager
    def loop(self, condition: int) -> Iterator[None]:
        start = len(self.instructions)
        leave = self._jump(condition)
        yield
        self._jump(self.literal(schema.Bool(False))).destination_instruction = start
        leave.destination_instruction = len(self.instructions)

    def finish(
        self,
        name: str,
        inputs: list[int],
        outputs: list[int],
        arenas: list[int],
        delegates: list[schema.BackendDelegate],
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
            delegates,
            [0, *arenas],
        )

    def _jump(self, unless: int) -> schema.JumpFalseCall:
        jump = schema.JumpFalseCall(unless, 0)
        self.instruct(jump)
        return jump
