"""How to call the dispatcher: the one method through which a runtime needs no shared arenas.

It holds a copy of each method's instructions, over arenas of its own. Everything travels as bytes,
so it takes dtypes that a binding lacks, and the methods that do not run cost nothing.

The first input is the request, a uint8 tensor. It starts with a selector. Then, for each input of
the method, come its dynamic sizes and its bytes. Numbers in it are int64, lowest byte first. With
caller state, all the blocks follow as further inputs.

The outputs are the reply. For each result that is not a string it has the dynamic sizes and a uint8
tensor, or the number. The bytes of each mutated argument come next. The outputs left over are 0.
"""

from multientry.state.manifest import FAILED_CHECK, Manifest
from multientry.state.signature import Leaf, TensorSpec

# The dtypes of which every binding can make a tensor. Any other block is passed as its bytes.
COMMON_DTYPES = ("uint8", "int8", "int32", "int64", "float16", "float32", "float64")
# A tensor's size has 32 bits.
MOST_BYTES = 2**31 - 1


def selectors(manifest: Manifest) -> list[str]:
    """The methods by selector, in an order that follows from the interface alone.

    With shared state, each later selector gives the memory of a block, in the blocks' order.
    """
    return [FAILED_CHECK, *sorted(method.name for method in manifest.methods)]


def dynamic_dims(leaf: Leaf) -> list[int]:
    shape = leaf.shape if isinstance(leaf, TensorSpec) else ()
    return [dim for dim, size in enumerate(shape) if size.minimum != size.maximum]
