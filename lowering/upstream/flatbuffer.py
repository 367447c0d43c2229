"""Reading a flatbuffer's fields by their position in its schema.

ExecuTorch generates no readers for XNNPACK's schema. Those for its own lie in a private package of
the exporter, which takes seconds to import.
"""

from typing import Any

from flatbuffers import number_types, table

_TYPES = {each.name: each for each in vars(number_types).values() if hasattr(each, "packer_type")}


class Table(table.Table):
    """A field that is absent reads as zero, empty or None."""

    __slots__ = ()

    @classmethod
    def root(cls, data: Any, start: int = 0) -> "Table":
        return cls(data, cls(data, start).Indirect(start))

    def number(self, field: int, dtype: str) -> Any:
        offset = self._find(field)
        return offset and self.Get(_TYPES[dtype], self.Pos + offset)

    def numbers(self, field: int, dtype: str) -> tuple[Any, ...]:
        offset = self._find(field)
        return tuple(self.GetVectorAsNumpy(_TYPES[dtype], offset).tolist()) if offset else ()

    def text(self, field: int) -> str:
        offset = self._find(field)
        return self.String(self.Pos + offset).decode(errors="replace") if offset else ""

    def table(self, field: int) -> "Table | None":
        offset = self._find(field)
        return Table(self.Bytes, self.Indirect(self.Pos + offset)) if offset else None

    def tables(self, field: int) -> "list[Table]":
        steps = self.numbers(field, "uint32")
        start = self.Vector(self._find(field)) if steps else 0
        return [Table(self.Bytes, start + 4 * index + step) for index, step in enumerate(steps)]

    def _find(self, field: int) -> int:
        # A table's directory starts with two sizes, and has two bytes for each field.
        return self.Offset(4 + 2 * field)
