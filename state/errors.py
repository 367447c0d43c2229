"""The one exception type, and the shape of its messages."""


class Error(Exception):
    """The base of every error that multientry raises on purpose."""


def explain(cause: str, line: str, remedy: str) -> Error:
    """An error that gives the cause, the user's line if one is known, and what to do."""
    place = f"\n  at {line}" if line else ""
    return Error(f"{cause}{place}\n{remedy}")
