"""What is traced: a method, the model that it runs on, and the form that the state starts in."""

import itertools

from attrs import frozen

from multientry.lowering.capture.branches.paths import Regions
from multientry.lowering.capture.forms.forms import Form, Slot
from multientry.lowering.capture.forms.variables import Variables
from multientry.lowering.capture.model.attributes import Attributes
from multientry.lowering.capture.model.caches import Caches
from multientry.lowering.capture.model.declarations import Declarations, MethodDeclaration
from multientry.lowering.capture.model.dimensions import Scaled
from multientry.lowering.capture.tensors.sources import Sources
from multientry.lowering.ir.fingerprints import Fingerprints
from multientry.lowering.ir.graph import Value

_SYMBOLS_PER_TRACE = 1_000_000


class Model:
    """The user's model, with all that the traces so far have shown of it."""

    def __init__(self, declarations: Declarations, attributes: Attributes) -> None:
        self.module, self.attributes = declarations.model, attributes
        self.sources, self.variables = Sources(attributes.tensors), Variables(attributes)
        self.caches, self.regions = Caches(attributes.caches), Regions()
        self.fingerprints, self.first_symbols = (
            Fingerprints(),
            itertools.count(0, _SYMBOLS_PER_TRACE),
        )
        # The sources that a method writes, or that the user declared as state.
        self.written: set[Value] = set()
        self.assumed_constant: set[Value] = set()
        # By name: the greatest value of each size of state, and the containers that never stop.
        self.capacities: dict[str, int] = {}
        self.endless: set[str] = set()
        # By name: whether a long list is kept as one tensor, once that has been tried.
        self.is_stacked: dict[str, bool] = {}
        self._slots: dict[str, Value] = {}
        self.bound = declarations.bound
        self.longest = declarations.bounds.get("*")

    def token(self, slot: Slot) -> Value:
        """Stands for a slot in what is noted about memory that is shared."""
        return self._slots.setdefault(slot.name, Value(slot.dtype, (), names=(slot.name,)))


@frozen(eq=False)
class TraceInputs:
    method: MethodDeclaration
    sizes: list[dict[int, Scaled]]
    model: Model
    form: Form
    reads_weights: bool = False
