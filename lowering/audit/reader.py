"""Reading the methods out of the bytes of a `.pte` file.

The audit judges what was written, so it reads the bytes, and not the emitter's records. Fields go
by their position in ExecuTorch's program.fbs. This needs neither the segments nor the exporter.
"""

import math
import mmap
import struct
from typing import Literal

from attrs import frozen

from multientry.lowering.upstream.flatbuffer import Table

Bytes = bytes | bytearray | memoryview | mmap.mmap

# ExecuTorch's number for each dtype, with its name and element size.
DTYPES = {
    0: ("uint8", 1),
    1: ("int8", 1),
    2: ("int16", 2),
    3: ("int32", 4),
    4: ("int64", 8),
    5: ("float16", 2),
    6: ("float32", 4),
    7: ("float64", 8),
    8: ("complex32", 4),
    9: ("complex64", 8),
    10: ("complex128", 16),
    11: ("bool", 1),
    12: ("qint8", 1),
    13: ("quint8", 1),
    14: ("qint32", 4),
    15: ("bfloat16", 2),
    16: ("quint4x2", 1),
    17: ("quint2x4", 1),
    22: ("bits16", 2),
    23: ("float8_e5m2", 1),
    24: ("float8_e4m3fn", 1),
    25: ("float8_e5m2fnuz", 1),
    26: ("float8_e4m3fnuz", 1),
    27: ("uint16", 2),
    28: ("uint32", 4),
    29: ("uint64", 8),
}


class Malformed(Exception):
    """The bytes cannot be decoded. `fault` is a clause about the file, as a finding has."""

    def __init__(self, fault: str) -> None:
        super().__init__(fault)
        self.fault = fault


@frozen
class Tensor:
    """`shape` and `nbytes` are upper bounds. `arena` is 0 if the tensor has no planned memory.

    `stored` says that the file, or one beside it, holds its contents. `constant` then numbers it
    in the constant segment, from 1.
    """

    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    nbytes: int
    dynamic: bool
    arena: int
    offset: int
    stored: bool
    constant: int
    name: str

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


@frozen
class Group:
    """A list of other values, by index."""

    items: tuple[int, ...]


Value = Tensor | Group | bool | int | float | str | tuple[float, ...] | None


@frozen
class Instruction:
    """`name` is a kernel's, without its overload, or a delegate's. A jump goes to `target`."""

    kind: Literal["kernel", "delegate", "move", "jump", "free"]
    args: tuple[int, ...]
    name: str = ""
    target: int = 0


@frozen
class Plan:
    """One method. `arenas` holds each arena's size under its number. `kernels` have overloads."""

    name: str
    values: tuple[Value, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    instructions: tuple[Instruction, ...]
    arenas: dict[int, int]
    kernels: tuple[str, ...] = ()

    def tensors(self) -> dict[int, Tensor]:
        return {i: value for i, value in enumerate(self.values) if isinstance(value, Tensor)}


@frozen
class File:
    """The methods, and where each constant starts in a segment of `constant_bytes` bytes."""

    plans: tuple[Plan, ...]
    constant_offsets: tuple[int, ...]
    constant_bytes: int


def read(head: Bytes) -> File:
    """Decodes a file, of which `head` need not include the segments."""
    if head[4:8] != b"ET12":
        raise Malformed("it is not an ExecuTorch program")
    try:
        program = Table.root(head)
        plans = tuple(_plan(table) for table in program.tables(1))
        constants = program.table(5)
        offsets = constants.numbers(1, "uint64") if constants else ()
        size = 0
        if constants and len(offsets) > 1:
            size = program.tables(4)[constants.number(0, "uint32")].number(1, "uint64")
    except (struct.error, LookupError, TypeError, ValueError) as error:
        raise Malformed("its table of methods is damaged") from error
    return File(plans, offsets, size)


def _plan(table: Table) -> Plan:
    values = tuple(_value(value) for value in table.tables(2))
    kernels = [operator.text(0) for operator in table.tables(6)]
    delegates = [delegate.text(0) for delegate in table.tables(7)]
    instructions: list[Instruction] = []
    for chain in table.tables(5):
        first = len(instructions)
        instructions += (_instruction(i, kernels, delegates, first) for i in chain.tables(2))
    arenas = {arena: size for arena, size in enumerate(table.numbers(8, "int64")) if arena}
    inputs, outputs = table.numbers(3, "int32"), table.numbers(4, "int32")
    overloads = tuple(f"{op.text(0)}.{op.text(1)}".rstrip(".") for op in table.tables(6))
    plan = Plan(table.text(0), values, inputs, outputs, tuple(instructions), arenas, overloads)

    lists = [inputs, outputs, *(instruction.args for instruction in instructions)]
    lists += (value.items for value in values if isinstance(value, Group))
    if not all(0 <= index < len(values) for indices in lists for index in indices):
        raise Malformed(f"{plan.name} refers to a value that it does not have")
    if not all(0 <= instruction.target <= len(instructions) for instruction in instructions):
        raise Malformed(f"{plan.name} jumps to an instruction that it does not have")
    return plan


def _value(wrapper: Table) -> Value:
    match wrapper.number(0, "uint8"), wrapper.table(1):
        case 1, _:
            return None
        case 2, Table() as table:
            return table.number(0, "int64")
        case 3, Table() as table:
            return bool(table.number(0, "uint8"))
        case 4, Table() as table:
            return float(table.number(0, "float64"))
        case 5, Table() as table:
            return _tensor(table)
        case 6, Table() as table:
            return table.text(0)
        case 7, Table() as table:
            return Group(table.numbers(0, "int64"))
        case 8, Table() as table:
            return table.numbers(0, "float64")
        case 9, Table() as table:
            return table.numbers(0, "bool")
        case 10, Table() as table:
            return Group(table.numbers(0, "int32"))
        case 11, Table() as table:
            return Group(tuple(index for index in table.numbers(0, "int32") if index != -1))
    raise ValueError("unknown kind of value")


def _tensor(table: Table) -> Tensor:
    dtype, itemsize = DTYPES[table.number(0, "int8")]
    shape = table.numbers(2, "int32")
    if len(shape) > 255 or min(shape, default=0) < 0:
        raise ValueError("impossible shape")
    place, extra, data = table.table(6), table.table(9), table.number(5, "uint32")
    external = bool(extra and extra.number(2, "int8"))
    return Tensor(
        dtype,
        itemsize,
        shape,
        nbytes=math.prod(shape) * itemsize,
        dynamic=table.number(8, "int8") != 0,
        arena=place.number(0, "uint32") if place else 0,
        offset=place.number(1, "uint32") + (place.number(2, "uint32") << 32) if place else 0,
        stored=external or data > 0,
        constant=0 if place or external else data,
        name=extra.text(1) if extra else "",
    )


def _instruction(
    wrapper: Table, kernels: list[str], delegates: list[str], first: int
) -> Instruction:
    match wrapper.number(0, "uint8"), wrapper.table(1):
        case 1, Table() as table:
            return Instruction(
                "kernel", table.numbers(1, "int32"), kernels[table.number(0, "uint32")]
            )
        case 2, Table() as table:
            return Instruction(
                "delegate", table.numbers(1, "int32"), delegates[table.number(0, "uint32")]
            )
        case 3, Table() as table:
            return Instruction("move", (table.number(0, "int32"), table.number(1, "int32")))
        case 4, Table() as table:
            return Instruction(
                "jump", (table.number(0, "int32"),), target=first + table.number(1, "int32")
            )
        case 5, Table() as table:
            return Instruction("free", (table.number(0, "int32"),))
    raise ValueError("unknown kind of instruction")
