"""The error that `verify` and the check of an export raise."""

from collections.abc import Sequence

from attrs import frozen

from multientry.state.errors import Error
from multientry.terminal import printable
from multientry.verification.calls import Call
from multientry.verification.replay import Diverged

_LISTED = 5
_KNOWN = 'See "Where a file may differ from eager" in docs/operators.md.'
LOST_NAN = f"Some kernels are known to give a number where eager gives NaN. {_KNOWN}"
BAD_CAST = (
    "This line casts a float to an integer type that cannot hold it, and the result of that "
    f"depends on the processor. Clamp it first. {_KNOWN}"
)


class Mismatch(Error):
    """The file does not do what eager does.

    `calls` is the shortest sequence found that shows it, and can be passed as a `script`. `where`
    names the first buffer, result or argument that differs after the last of them, and `method`
    is that call's. `line` is the first of the user's lines at which the file departs from eager,
    or empty if none was found. `summary` is the cause in one sentence.
    """

    calls: tuple[Call, ...] = ()
    where: str = ""
    summary: str = ""

    def _sentence(self) -> str:
        return self.cause


@frozen
class Finding:
    """What the search for the cause of a difference found."""

    text: str = ""
    line: str = ""
    remedy: str = ""


def mismatch(file_name: str, failure: Diverged, finding: Finding) -> Mismatch:
    calls, (first, *others) = failure.calls, failure.found
    heading = printable(f"{file_name} differs from eager {_when(calls)}")
    lines = [f"{heading}:", *(f"  {number}. {call}" for number, call in enumerate(calls, 1))]
    lines += f"First in {first.where}: {first.detail}".splitlines()
    if others:
        listed = ", ".join(difference.where for difference in others[:_LISTED])
        lines.append(f"Also in {listed}{' and more' if others[_LISTED:] else ''}.")
    lines += finding.text.splitlines()
    loses_nan = any(difference.loses_nan for difference in failure.found)
    error = Mismatch(
        "\n".join(map(printable, lines)),
        finding.remedy or (LOST_NAN if loses_nan else ""),
        method=calls[-1].method if calls else "",
        line=printable(finding.line),
    )
    error.calls, error.where, error.summary = calls, first.where, f"{heading}."
    return error


def _when(calls: Sequence[Call]) -> str:
    return {0: "before any call", 1: "after 1 call"}.get(len(calls), f"after {len(calls)} calls")
