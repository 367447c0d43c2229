"""Handing parts of a pure graph to delegates. State is a plain input here, so none can own it."""

from multientry.lowering.graph import Function
from multientry.lowering.options import Options
from multientry.lowering.partition.groups import delegate_groups
from multientry.lowering.partition.xnnpack import Xnnpack


def partition(function: Function, options: Options) -> Function:
    if options.backend == "portable":
        return function
    if options.backend == "xnnpack":
        return delegate_groups(function, Xnnpack(function.ranges))
    # ExecuTorch's lowering takes seconds to import.
    from multientry.lowering.partition.partitioners import Partitioners

    return delegate_groups(function, Partitioners(function, options.partitioners))
