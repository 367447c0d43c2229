"""Checking a generated program, and cutting one that fails down to the lines that matter."""

import collections
import re

from program_oracle import Fault, eager_steps, exported, replay, sharing_changes
from program_strategy import PRELUDE, load

import multientry


def check(source, path):
    """Counts calls, or a refusal for a reason that holds. Raises `Fault` for anything else."""
    eager, traced = load(source, eager=True), load(source, eager=False)
    steps = eager_steps(eager["Model"](), eager["CALLS"])
    counts = collections.Counter()
    for setting in eager["SETTINGS"]:
        try:
            session = exported(traced["Model"](), traced["EXAMPLES"], path, *setting)
        except multientry.Error as error:
            return collections.Counter([f"refused: {_reason(eager, error)}"])
        except Exception as error:
            raise Fault(f"export raises {type(error).__name__}", error) from error
        counts += replay(session, steps, eager["ROUNDING"])
    return counts


def _reason(eager, error):
    model, examples = eager["Model"](), eager["EXAMPLES"]
    if "can share memory" in str(error):
        try:
            if any(sharing_changes(model, name, x["example"]) for name, x in examples.items()):
                return "a write in place to buffers whose sharing an assignment changes"
        except (IndexError, RuntimeError):
            return "a write in place to buffers whose sharing an assignment changes"
    if "Its loop changes what it carries" in str(error):
        return "a loop that carries a tensor of changing size, which torch.while_loop forbids"
    if "allows too many other cases" in str(error):
        return "more branches on a dynamic size than the limit"
    cause = re.sub(r"\d+", "N", str(error).partition("\n")[0])
    raise Fault(f"a needless refusal ({cause[:70]})", error) from error


def reduced(source, kind, path):
    """The program without each line, or block of lines, that the fault does not need."""

    def still_fails(lines):
        try:
            check(PRELUDE + "\n".join(lines) + "\n", path)
        except Fault as fault:
            return fault.kind == kind
        except Exception:
            return False
        return False

    lines, before = source.removeprefix(PRELUDE).splitlines(), None
    while lines != before:
        before = lines
        for name in re.findall(r"def (m\d)", "\n".join(lines)):
            shorter = [line for line in lines if f'"{name}"' not in line]
            lines = shorter if shorter != lines and still_fails(shorter) else lines
        for start in reversed(range(len(lines))):
            shorter = lines[:start] + lines[_end_of_block(lines, start) :]
            if lines[start].startswith(" ") and "super()" not in lines[start]:
                lines = shorter if still_fails(shorter) else lines
    return PRELUDE + re.sub(r"\n{3,}", "\n\n", "\n".join(lines)) + "\n"


def _end_of_block(lines, start):
    deeper = " " * (len(lines[start]) - len(lines[start].lstrip()) + 1)
    return next(
        (end for end in range(start + 1, len(lines)) if not lines[end].startswith(deeper)),
        len(lines),
    )
