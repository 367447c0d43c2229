"""Putting a user's text into a comment, in any of the languages, so that it stays text."""

import re
import textwrap
import unicodedata

# Control and format characters end a comment or reorder what an editor shows, and the rest are
# line breaks or have no glyph.
_UNSAFE_CATEGORIES = {"Cc", "Cf", "Cn", "Co", "Cs", "Zl", "Zp"}
_WIDTH = 95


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
