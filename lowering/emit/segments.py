"""The bytes that follow the methods: each constant once, for all methods and delegates."""

from attrs import Factory, define, frozen
from executorch.exir import schema

from multientry.lowering.ir.constants import digest, raw_bytes
from multientry.lowering.ir.graph import Value
from multientry.state.layout import OVERREAD, aligned
from multientry.state.reports import FOR_KERNELS, Constant
from multientry.state.signature import dtype_name

SEGMENT_ALIGNMENT = 64


@define(eq=False)
class _Stored:
    """Bytes with their uses. `key` is the name that delegates look them up by."""

    value: Value
    key: str | None = None
    names: dict[str, None] = Factory(dict)
    places: dict[str, None] = Factory(dict)
    methods: dict[str, None] = Factory(dict)


@frozen(eq=False)
class Packed:
    parts: list[bytes]
    segments: list[schema.DataSegment]
    constant_offsets: list[int]
    named: list[schema.NamedData]
    report: tuple[Constant, ...]
    blobs: list[bytes]


class Segments:
    """Segment 0 holds what kernels read. A delegate's weight has a segment that may lie in it."""

    def __init__(self) -> None:
        self.blobs: dict[bytes, int] = {}
        self._stored: dict[str, _Stored] = {}
        self._numbers: dict[_Stored, int] = {}

    def constant(self, value: Value, method: str) -> int:
        """The number by which a tensor refers to its bytes. 0 would mean that it has none."""
        stored = self._use(digest(value), value, method, FOR_KERNELS)
        return self._numbers.setdefault(stored, len(self._numbers) + 1)

    def weight(self, key: str, value: Value, method: str, backend: str) -> None:
        stored = self._stored.get(digest(value))
        # XNNPACK's cache tells weights apart by address, so two keys must not share bytes.
        is_taken = stored is not None and stored.key not in (None, key)
        self._use(f"key {key}" if is_taken else digest(value), value, method, backend).key = key

    def blob(self, data: bytes) -> int:
        """The segment of a delegate's own data."""
        return self.blobs.setdefault(data, len(self.blobs) + 1)

    def pack(self) -> Packed:
        parts: list[bytes] = []
        end = 0

        def append(data: bytes) -> schema.DataSegment:
            nonlocal end
            start = aligned(end, SEGMENT_ALIGNMENT)
            parts.extend((bytes(start - end), data))
            end = start + len(data)
            return schema.DataSegment(start, len(data))

        places = {stored: append(_bytes(stored.value)) for stored in self._numbers}
        append(bytes(OVERREAD))
        segments = [schema.DataSegment(0, end), *map(append, self.blobs)]
        places |= {s: append(_bytes(s.value)) for s in self._stored.values() if s not in places}
        append(bytes(OVERREAD))
        named = []
        for stored, segment in places.items():
            if stored.key is not None:
                named.append(schema.NamedData(stored.key, len(segments)))
                segments.append(segment)
        offsets = [0, *(places[stored].offset for stored in self._numbers)]
        report = tuple(_report(stored, segment) for stored, segment in places.items())
        return Packed(parts, segments, offsets, named, report, list(self.blobs))

    def _use(self, identity: str, value: Value, method: str, place: str) -> _Stored:
        stored = self._stored.setdefault(identity, _Stored(value))
        stored.names.update(dict.fromkeys(name for name in value.names if name))
        stored.places[place] = stored.methods[method] = None
        return stored


def _bytes(value: Value) -> bytes:
    assert value.data is not None
    return raw_bytes(value.data).numpy().tobytes()


def _report(stored: _Stored, segment: schema.DataSegment) -> Constant:
    return Constant(
        tuple(stored.names),
        dtype_name(stored.value.dtype),
        stored.value.shape,
        segment.size,
        segment.offset,
        tuple(stored.places),
        tuple(stored.methods),
    )
