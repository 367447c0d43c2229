"""Literals of C and C++."""

import math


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
