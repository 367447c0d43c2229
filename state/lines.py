"""The table of lines: the user's line for each instruction. Only the profile reads it."""

import base64
import json
import zlib
from collections.abc import Mapping

from attrs import frozen

# A line is "file.py:12: text". The table keeps this much of it.
LONGEST_LINE = 120
_MOST_BYTES = 2**28


@frozen
class DelegatedStep:
    """An operator inside a delegate, with its largest tensor and its multiplications, at most."""

    kind: str
    line: str
    elements: int
    products: int


@frozen
class MethodLines:
    """`steps` holds the operators of each call of a delegate, by the number of its instruction.

    `fallbacks` are the spans of instructions that run only for values out of the usual range.
    """

    lines: tuple[str, ...]
    steps: Mapping[int, tuple[DelegatedStep, ...]]
    fallbacks: tuple[tuple[int, int], ...]


def pack_lines(methods: Mapping[str, MethodLines]) -> str:
    """Each line is stored once, and the whole is compressed, since a model's layers repeat."""
    numbers: dict[str, int] = {}

    def number(line: str) -> int:
        return numbers.setdefault(line[:LONGEST_LINE], len(numbers))

    tables = {
        name: [
            list(map(number, method.lines)),
            list(method.steps),
            [
                [[step.kind, number(step.line), step.elements, step.products] for step in steps]
                for steps in method.steps.values()
            ],
            method.fallbacks,
        ]
        for name, method in methods.items()
    }
    text = json.dumps([list(numbers), tables], separators=(",", ":"))
    return base64.b85encode(zlib.compress(text.encode(), 9)).decode()


def unpack_lines(packed: str, method: str) -> MethodLines:
    text = zlib.decompressobj().decompress(base64.b85decode(packed), _MOST_BYTES)
    lines, tables = json.loads(text)
    numbers, instructions, delegates, fallbacks = tables[method]
    steps = (
        tuple(DelegatedStep(kind, lines[line], *sizes) for kind, line, *sizes in delegate)
        for delegate in delegates
    )
    return MethodLines(
        tuple(lines[number] for number in numbers),
        dict(zip(instructions, steps, strict=True)),
        tuple((start, end) for start, end in fallbacks),
    )
