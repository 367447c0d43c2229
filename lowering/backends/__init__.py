"""Handing parts of a pure graph to delegates. State is a plain input here, so none can own it."""

from multientry.lowering.backends.groups import delegate_groups
from multientry.lowering.backends.xnnpack import Xnnpack, outgrows_cpu_cache
from multientry.lowering.backends.xnnpack.fusions import fuse
from multientry.lowering.backends.xnnpack.rewrites import rewrite_slow_kernels
from multientry.lowering.ir.graph import Function
from multientry.lowering.ir.options import Options


def partition(function: Function, options: Options) -> Function:
    if options.backend == "portable":
        return function
    if options.backend == "xnnpack":
        backend = Xnnpack(function.ranges, outgrows_cpu_cache(function))
        return delegate_groups(rewrite_slow_kernels(fuse(function), backend.takes), backend)
    # ExecuTorch's lowering takes seconds to import.
    from multientry.lowering.backends.partitioners import Partitioners

    return delegate_groups(function, Partitioners(function, options.partitioners))
