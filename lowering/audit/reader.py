"""Reading the methods out of the bytes of a `.pte` file.

The audit judges what was written, so it decodes the flatbuffer itself. That is also many times
faster than ExecuTorch's deserialiser, and needs neither the segments nor the exporter.
"""

import math
import mmap
import struct
from typing import Literal

from attrs import frozen

from multientry.state.errors import Error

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
    """One method. `arenas` holds each arena's size under its number."""

    name: str
    values: tuple[Value, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    instructions: tuple[Instruction, ...]
    arenas: dict[int, int]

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
        raise Error("it is not an ExecuTorch program")
    try:
        program = _Table(head, _follow(head, 0))
        plans = tuple(_plan(table) for table in program.tables(1))
        constants = program.table(5)
        offsets = constants.numbers(1, "Q") if constants else ()
        size = 0
        if constants and len(offsets) > 1:
            size = program.tables(4)[constants.number(0, "I")].number(1, "Q")
    except (struct.error, LookupError, ValueError) as error:
        raise Error("its table of methods is damaged") from error
    return File(plans, offsets, size)


def _plan(table: "_Table") -> Plan:
    values = tuple(_value(value) for value in table.tables(2))
    kernels = [operator.text(0) for operator in table.tables(6)]
    delegates = [delegate.text(0) for delegate in table.tables(7)]
    instructions: list[Instruction] = []
    for chain in table.tables(5):
        first = len(instructions)
        instructions += (_instruction(i, kernels, delegates, first) for i in chain.tables(2))
    arenas = {arena: size for arena, size in enumerate(table.numbers(8, "q")) if arena}
    inputs, outputs = table.numbers(3, "i"), table.numbers(4, "i")
    plan = Plan(table.text(0), values, inputs, outputs, tuple(instructions), arenas)

    lists = [inputs, outputs, *(instruction.args for instruction in instructions)]
    lists += (value.items for value in values if isinstance(value, Group))
    if not all(0 <= index < len(values) for indices in lists for index in indices):
        raise Error(f"{plan.name} refers to a value that it does not have")
    if not all(0 <= instruction.target <= len(instructions) for instruction in instructions):
        raise Error(f"{plan.name} jumps to an instruction that it does not have")
    return plan


def _value(wrapper: "_Table") -> Value:
    match wrapper.number(0, "B"), wrapper.table(1):
        case 1, _:
            return None
        case 2, _Table() as table:
            return table.number(0, "q")
        case 3, _Table() as table:
            return bool(table.number(0, "B"))
        case 4, _Table() as table:
            return float(table.number(0, "d"))
        case 5, _Table() as table:
            return _tensor(table)
        case 6, _Table() as table:
            return table.text(0)
        case 7, _Table() as table:
            return Group(table.numbers(0, "q"))
        case 8, _Table() as table:
            return table.numbers(0, "d")
        case 9, _Table() as table:
            return table.numbers(0, "?")
        case 10, _Table() as table:
            return Group(table.numbers(0, "i"))
        case 11, _Table() as table:
            return Group(tuple(index for index in table.numbers(0, "i") if index != -1))
    raise ValueError("unknown kind of value")


def _tensor(table: "_Table") -> Tensor:
    dtype, itemsize = DTYPES[table.number(0, "b")]
    shape = table.numbers(2, "i")
    if len(shape) > 255 or min(shape, default=0) < 0:
        raise ValueError("impossible shape")
    place, extra, data = table.table(6), table.table(9), table.number(5, "I")
    external = bool(extra and extra.number(2, "b"))
    return Tensor(
        dtype,
        itemsize,
        shape,
        nbytes=math.prod(shape) * itemsize,
        dynamic=table.number(8, "b") != 0,
        arena=place.number(0, "I") if place else 0,
        offset=place.number(1, "I") + (place.number(2, "I") << 32) if place else 0,
        stored=external or data > 0,
        constant=0 if place or external else data,
        name=extra.text(1) if extra else "",
    )


def _instruction(
    wrapper: "_Table", kernels: list[str], delegates: list[str], first: int
) -> Instruction:
    match wrapper.number(0, "B"), wrapper.table(1):
        case 1, _Table() as table:
            return Instruction("kernel", table.numbers(1, "i"), kernels[table.number(0, "I")])
        case 2, _Table() as table:
            return Instruction("delegate", table.numbers(1, "i"), delegates[table.number(0, "I")])
        case 3, _Table() as table:
            return Instruction("move", (table.number(0, "i"), table.number(1, "i")))
        case 4, _Table() as table:
            return Instruction("jump", (table.number(0, "i"),), target=first + table.number(1, "i"))
        case 5, _Table() as table:
            return Instruction("free", (table.number(0, "i"),))
    raise ValueError("unknown kind of instruction")


_FORMATS = {code: struct.Struct(f"<{code}").unpack_from for code in "bBHiIqQd"}


def _follow(data: Bytes, position: int) -> int:
    return position + _FORMATS["I"](data, position)[0]


class _Table:
    """A flatbuffer table. Fields go by their position in ExecuTorch's program.fbs."""

    __slots__ = ("data", "fields", "position")

    def __init__(self, data: Bytes, position: int) -> None:
        directory = position - _FORMATS["i"](data, position)[0]
        if directory < 0:
            raise ValueError("table outside the file")
        count = min(_FORMATS["H"](data, directory)[0] // 2 - 2, 16)
        self.data, self.position = data, position
        self.fields = struct.unpack_from(f"<{count}H", data, directory + 4)

    def _find(self, field: int) -> int:
        offset = self.fields[field] if field < len(self.fields) else 0
        return offset and self.position + offset

    def _vector(self, field: int) -> tuple[int, int]:
        if not (position := self._find(field)):
            return 0, 0
        start = _follow(self.data, position)
        return start + 4, _FORMATS["I"](self.data, start)[0]

    def number(self, field: int, code: str) -> int:
        position = self._find(field)
        return position and _FORMATS[code](self.data, position)[0]

    def numbers(self, field: int, code: str) -> tuple[int, ...]:
        start, count = self._vector(field)
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def text(self, field: int) -> str:
        start, count = self._vector(field)
        return struct.unpack_from(f"{count}s", self.data, start)[0].decode(errors="replace")

    def table(self, field: int) -> "_Table | None":
        position = self._find(field)
        return _Table(self.data, _follow(self.data, position)) if position else None

    def tables(self, field: int) -> "list[_Table]":
        start, _ = self._vector(field)
        steps = enumerate(self.numbers(field, "I"))
        return [_Table(self.data, start + 4 * i + step) for i, step in steps]
