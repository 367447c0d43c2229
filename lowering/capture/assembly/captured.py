"""What capture hands on to the later stages."""

from attrs import frozen

from multientry.lowering.capture.assembly.join import Entry
from multientry.lowering.capture.model.trees import check_tensor
from multientry.lowering.capture.tensors.sources import Sources
from multientry.lowering.ir.graph import Value
from multientry.lowering.ir.sizes import dense_strides
from multientry.state.forms import PythonState
from multientry.state.layout import Buffer


@frozen(eq=False)
class CapturedProgram:
    """The graphs still see the sources in `written` as constants, which hold the initial values.

    `slots` hold the Python state, and each maps to the start of its initial value. `weights` are
    the model's other tensors, and those outside it that a method reads.
    """

    entries: dict[str, Entry]
    sources: Sources
    written: list[Value]
    slots: dict[Value, Value]
    weights: list[Value]
    python: PythonState

    @property
    def state(self) -> dict[Value, Value]:
        """Each block of state, with the start of its initial value. The rest is zeros."""
        return {source: source for source in self.written} | self.slots

    def buffers(self) -> tuple[Buffer, ...]:
        buffers = []
        for number, source in enumerate(self.written):
            for name in source.names:
                tensor, at = self.sources.tensors[name], self.sources.named(name)
                check_tensor(tensor, f"The buffer {name}")
                buffers.append(Buffer(name, number, tuple(tensor.shape), at.strides, at.start))
        for number, slot in enumerate(self.slots, len(self.written)):
            buffers.append(Buffer(slot.names[0], number, slot.shape, dense_strides(slot.shape), 0))
        return tuple(buffers)

    def named_weights(self) -> dict[str, Value]:
        """The source behind each named tensor that is not state."""
        return {name: source for source in self.weights for name in source.names if name}
