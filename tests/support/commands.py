"""Running the `multientry` command in this process."""

import io
import re
from contextlib import redirect_stderr, redirect_stdout

from attrs import frozen

from multientry.cli import main


@frozen
class Done:
    code: int
    out: str
    err: str

    def row(self, first):
        """The cells of the first table row that starts with this one."""
        rows = (re.split(r"\s{2,}", line.strip()) for line in self.out.splitlines())
        return next(row for row in rows if row[0] == first)


def command(*arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        code = main([str(argument) for argument in arguments])
    return Done(code, out.getvalue(), err.getvalue())


def refusal(*arguments):
    """The one line with which a command refuses bad input."""
    done = command(*arguments)
    assert (done.code, done.out, done.err.count("\n")) == (2, "", 1), done
    assert "--debug" not in done.err, "The fault was not foreseen."
    return done.err
