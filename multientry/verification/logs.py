"""Comparing two runs of a call line by line, where they share no values and no operators."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from multientry.verification.comparison import Tolerance, differences

# Each tensor that a call computed, in order, with the user's line.
Log = list[tuple[str, Tensor]]


def first_unmatched(right: Log, wrong: Log, tolerance: Tolerance) -> str:
    """The first line whose last tensor in `right` is not among that line's tensors in `wrong`.

    A line with no tensor of that size in `wrong` is passed over: a graph may fuse it or drop it.
    """
    by_line: dict[Any, list[Tensor]] = defaultdict(list)
    for line, tensor in wrong:
        by_line[line, tensor.numel(), tensor.dtype].append(tensor)
    for index, (line, tensor) in enumerate(right):
        goes_on = index + 1 < len(right) and right[index + 1][0] == line
        candidates = by_line[line, tensor.numel(), tensor.dtype]
        if goes_on or not (line and candidates) or _is_among(tensor, candidates, tolerance):
            continue
        # A graph computes a repeat only once, at the earlier line.
        earlier = (other for place, other in right[:index] if place != line)
        if not _is_among(tensor, earlier, Tolerance(0, 0)):
            return line
    return ""


def where_paths_part(line: str, eager: Log, graph: Log, tolerance: Tolerance) -> str:
    """The first of the lines just before `line` that compute something on one side alone.

    There are such lines if Python took another path in the trace than in eager.
    """
    for own, other in ((graph, eager), (eager, graph)):
        lines, tensors, found = {place for place, _ in other}, [x for _, x in other], ""
        before = list(itertools.takewhile(lambda entry: entry[0] != line, own))
        for place, tensor in reversed(before):
            if place in lines or _is_among(tensor, tensors, tolerance):
                break
            found = place
        if found:
            return found
    return line


def _is_among(tensor: Tensor, others: Iterable[Tensor], tolerance: Tolerance) -> bool:
    flat = tensor.reshape(-1)
    alike = (x for x in others if (x.numel(), x.dtype) == (flat.numel(), flat.dtype))
    return any(not any(differences("", x.reshape(-1), flat, tolerance)) for x in alike)
