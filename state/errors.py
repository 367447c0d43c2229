"""The errors that multientry raises on purpose. Only this file turns one into text."""

import copy
from typing import Self


class Error(Exception):
    """What went wrong and what to do, with the method and the user's line where they are known."""

    def __init__(self, cause: str = "", remedy: str = "", *, method: str = "", line: str = ""):
        super().__init__(cause)
        self.cause, self.remedy, self.method, self.line = cause, remedy, method, line

    def located(self, method: str, line: str) -> Self:
        """This error with the method and the line that it lacks."""
        error = copy.copy(self)
        error.method, error.line = self.method or method, self.line or line
        return error

    def __str__(self) -> str:
        place = f"  at {self.line}" if self.line else ""
        separator = "\n" if self.method or self.line or "\n" in self.cause else " "
        return separator.join(filter(None, (self._sentence(), place, self.remedy)))

    def _sentence(self) -> str:
        return f"In {self.method}: {self.cause}" if self.method else str(self.cause)


class Refusal(Error):
    """An error about what a method does. Its cause follows the method's name: "writes x"."""

    def _sentence(self) -> str:
        return f"{self.method or 'A method'} {self.cause}"


class ErrorWithCode(Error):
    """An error whose remedy is some lines of code, which the command prints as they are."""

    def __init__(self, cause: str = "", remedy: str = "", *, code: str = ""):
        super().__init__(cause, remedy)
        self.code = code
