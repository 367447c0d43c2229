"""A branch and a loop that write in place, both in eager and in the exported program.

In eager, torch.cond and torch.while_loop start the compiler, which refuses such writes.
"""

from collections.abc import Callable
from typing import Any

import torch


def when(condition: torch.Tensor, action: Callable[[], Any]) -> None:
    def taken() -> tuple[()]:
        action()
        return ()

    if torch.compiler.is_compiling():
        torch.cond(condition, taken, lambda: ())
    elif condition:
        action()


def repeat(count: int, action: Callable[[torch.Tensor], Any]) -> None:
    """Calls `action` with each index below `count`, as a tensor of shape (1,)."""
    if not (torch.compiler.is_compiling() and isinstance(count, torch.SymInt)):
        for index in range(count):
            action(torch.tensor([index]))
        return
    indices = torch.arange(count)

    def turn(counter: torch.Tensor) -> tuple[torch.Tensor]:
        # The result of argmax needs no check, and a loop with a check cannot write state in place.
        action((indices == counter).long().argmax(0, keepdim=True))
        return (counter + 1,)

    torch.while_loop(lambda counter: counter < count, turn, (torch.tensor(0),))
