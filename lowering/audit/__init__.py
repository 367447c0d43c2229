"""Checking the emitted bytes, with code that shares nothing with the planner."""

from collections.abc import Iterator
from itertools import chain, islice

from cattrs import BaseValidationError

from multientry.lowering.audit.contract import Contract
from multientry.lowering.audit.findings import Finding
from multientry.lowering.audit.flow import check_flow
from multientry.lowering.audit.foreign import check_agreement
from multientry.lowering.audit.places import check_bounds, check_places
from multientry.lowering.audit.reader import Bytes, File, Malformed, Plan, read
from multientry.lowering.audit.steps import steps_of
from multientry.state.errors import Error
from multientry.state.manifest import CONVERTER, DISPATCH, FAILED_CHECK, MANIFEST, Manifest, Method
from multientry.state.signature import LiteralSpec, Signature, dtype_named

__all__ = ["Finding", "audit", "audit_file"]

# One misplaced tensor can upset many others, and the first few say enough.
MOST_FINDINGS = 100


def audit(head: Bytes) -> tuple[Finding, ...]:
    """What is unsound in a file's use of memory. `head` need not include the segments."""
    try:
        file = read(head)
        return audit_file(file, _manifest(file))
    except Malformed as error:
        return (Finding("format", "", error.fault),)


def audit_file(file: File, manifest: Manifest | None) -> tuple[Finding, ...]:
    """Without a manifest, it checks bounds, alignment and that the methods' state lines up."""
    bounds = (finding for plan in file.plans for finding in check_bounds(file, plan))
    rest = check_agreement(file.plans) if manifest is None else _check_methods(file, manifest)
    return tuple(islice(chain(bounds, rest), MOST_FINDINGS))


def _check_methods(file: File, manifest: Manifest) -> Iterator[Finding]:
    contract = Contract(manifest)
    yield from contract.check_layout()
    methods = {method.name: method for method in manifest.methods}
    for name in sorted(methods.keys() - {plan.name for plan in file.plans}):
        yield Finding("format", "", f"the manifest lists {name}, which is missing")
    # The dispatcher repeats the other methods' instructions, at the same addresses.
    for plan in (plan for plan in file.plans if plan.name != DISPATCH):
        method, steps = methods.get(plan.name) or _unlisted(plan), steps_of(plan)
        yield from check_places(plan, steps)
        yield from contract.check_inputs(plan, method, steps)
        yield from contract.check_state(plan, method, steps)
        # Its result is what the last call left in scratch.
        if plan.name != FAILED_CHECK:
            yield from check_flow(plan, steps, bool(method.checks))


def _unlisted(plan: Plan) -> Method:
    """A method that describes the file: it takes nothing, touches no state, returns one value."""
    return Method(plan.name, "generated", Signature((), LiteralSpec("")))


def _manifest(file: File) -> Manifest | None:
    plan = next((plan for plan in file.plans if plan.name == MANIFEST), None)
    if plan is None:
        return None
    try:
        manifest = CONVERTER.loads(str(plan.values[plan.outputs[0]]), Manifest)
        for block in manifest.blocks:
            dtype_named(block.dtype)
    except (BaseValidationError, Error, IndexError, ValueError) as error:
        raise Malformed("its manifest is damaged") from error
    return manifest
