"""Showing text that came from a file or a user, so that it stays text."""

_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})


def without_controls(text: str) -> str:
    """For a model's own words: drops what a terminal would obey, but for new lines and tabs."""
    return text.translate(_CONTROLS)


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey and a picture cannot hold."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def bytes_text(count: float) -> str:
    """A number of bytes to three or four digits, as in "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.{3 + (count >= 999.5)}g} {unit}"
        count /= 1024
    return f"{count:.3g} GiB"
