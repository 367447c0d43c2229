"""The methods of a program, traced and generated, over its layout of state."""

from attrs import evolve

from multientry.lowering.capture.assembly import generated
from multientry.lowering.capture.assembly.captured import CapturedProgram
from multientry.lowering.capture.assembly.join import Entry
from multientry.lowering.capture.model.declarations import (
    ConstantDeclaration,
    Declarations,
    ResetDeclaration,
)
from multientry.lowering.ir.layout import Layout
from multientry.lowering.ir.writer import rewrite


def entries(declarations: Declarations, captured: CapturedProgram, layout: Layout) -> list[Entry]:
    """Every method, with state as an input that nothing can take for a constant."""
    state = dict(zip(captured.state, layout.values, strict=False))
    traced = {
        name: evolve(entry, function=rewrite(entry.function, lambda *_: None, state))
        for name, entry in captured.entries.items()
    }
    found = []
    for declaration in declarations.entry_points:
        if isinstance(declaration, ResetDeclaration):
            found.append(
                generated.reset(declaration, layout, captured, traced.get(declaration.name))
            )
        elif isinstance(declaration, ConstantDeclaration):
            found.append(generated.constant_method(declaration))
        else:
            found.append(traced[declaration.name])
    return [*found, generated.reset_state(layout), generated.ready(layout)]
