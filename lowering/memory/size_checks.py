"""Refusing a method whose tensors or scratch the runtime could not hold."""

from collections.abc import Iterator

from multientry.lowering.ir.graph import Function, Op, values, walk
from multientry.lowering.ir.placed import Placed, Plan
from multientry.state import limits
from multientry.state.errors import Refusal


def check_tensors(function: Function) -> None:
    """Each dynamic size counts at its upper bound, which is what the file records."""
    for node in walk(function.body):
        for tensor in values((node.args, node.results)):
            shape = function.ranges.largest(tensor.shape)
            if refusal := limits.tensor_refusal(shape, is_view=node.op is Op.VIEW):
                raise refusal.located(function.name, node.line)


def check_scratch(placed: Placed, plan: Plan) -> None:
    """The error points to the line that computes the largest tensor."""
    if plan.nbytes <= limits.SCRATCH_BYTES:
        return
    nbytes, line = max(_scratch_tensors(placed, plan), key=lambda pair: pair[0], default=(0, ""))
    raise Refusal(
        f"needs {plan.nbytes:,} bytes of scratch, and the limit is {limits.SCRATCH_BYTES:,}. Its "
        f"largest tensor takes {nbytes:,}.",
        limits.SMALLER,
        method=placed.name,
        line=line,
    )


def _scratch_tensors(placed: Placed, plan: Plan) -> Iterator[tuple[int, str]]:
    for node in walk(placed.body):
        for tensor in values((node.args, node.results)):
            if tensor in plan.offsets:
                yield placed.ranges.nbytes(tensor), node.line
