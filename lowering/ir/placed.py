"""The IR after buffer assignment, where each value is a tensor with memory of its own or shared."""

from collections.abc import Collection

from attrs import frozen

from multientry.lowering.ir.graph import Body, Value
from multientry.lowering.ir.sizes import Ranges
from multientry.state.reports import Copy


@frozen
class Alias:
    """A tensor at `offset` bytes into another's memory.

    A view gets its address when its node runs. A window has a fixed one, and shows only a part.
    """

    owner: Value
    offset: int
    is_view: bool
    is_part: bool


@frozen(eq=False)
class Placed:
    """A method over real tensors. `lent` are the inputs whose memory is the caller's."""

    name: str
    body: Body
    ranges: Ranges
    aliases: dict[Value, Alias]
    lent: Collection[Value]
    stored: list[Value]
    copies: tuple[Copy, ...]

    def owner(self, tensor: Value) -> Value:
        return self.aliases[tensor].owner if tensor in self.aliases else tensor


@frozen(eq=False)
class Plan:
    """The offset of each scratch tensor, and the size of the scratch arena."""

    offsets: dict[Value, int]
    nbytes: int
