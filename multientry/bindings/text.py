"""Putting a user's text into C++ so that it stays text."""

import math
import re
import textwrap
import unicodedata

# Control and format characters end a comment or reorder what an editor shows, and the rest are
# line breaks or have no glyph.
_UNSAFE_CATEGORIES = {"Cc", "Cf", "Cn", "Co", "Cs", "Zl", "Zp"}
_WIDTH = 95


def string_literal(text: str) -> str:
    """A literal of the text's UTF-8 bytes, in ASCII and with no trigraph."""
    # An octal escape ends after three digits, where a hexadecimal one would swallow what follows.
    escaped = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.encode("utf-8", "surrogatepass")
    )
    return '"' + "".join(escaped) + '"'


def number_literal(value: bool | int | float) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        # A literal has no sign, and the magnitude of the lowest int64 is not an int64.
        return f"{value + 1} - 1" if value == -(2**63) else str(value)
    if math.isfinite(value):
        return repr(value)
    special = "quiet_NaN" if math.isnan(value) else "infinity"
    return f"{'-' if value < 0 else ''}std::numeric_limits<double>::{special}()"


def comment(text: str) -> list[str]:
    """Line comments that show the text. Nothing in it can end them or extend them."""
    lines = []
    for paragraph in text.expandtabs(4).split("\n"):
        shown = "".join(_visible(character) for character in paragraph)
        indent = shown[: len(shown) - len(shown.lstrip())][: _WIDTH // 2]
        for line in textwrap.wrap(shown, _WIDTH, subsequent_indent=indent) or [""]:
            # A backslash at the end, or its trigraph, would join the next line to the comment.
            lines.append(re.sub(r"(\\|\?\?/)$", r"\1 //", f"// {line}".rstrip()))
    return lines


def _visible(character: str) -> str:
    unsafe = unicodedata.category(character) in _UNSAFE_CATEGORIES
    return f"<U+{ord(character):04X}>" if unsafe else character
