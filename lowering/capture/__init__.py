"""Traces Python methods into graphs. `program.capture` is the way in.

A folder imports only those above it:

    random/    the generator, and each distribution as a function of it
    model/     what the user declared, the objects that a method reaches, and running eager
    tensors/   symbolic sizes, the solver, and the recorder of views and writes
    rules/     operators to kernels
    python/    rewriting the source, and stand-ins for numbers, text and containers
    branches/  following both ways, merging, and loops
    forms/     Python state taken apart, widened, bounded, and put back
    tracing/   one trace of one method, autograd, errors, and the driver that retraces
    assembly/  the traces of a method as one function over buffers
"""
