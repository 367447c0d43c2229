"""Checking that methods hold state, and take arguments, as the file's manifest says."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise

from multientry.lowering.audit.findings import Finding, describe
from multientry.lowering.audit.reader import Plan, Tensor
from multientry.lowering.audit.steps import Step
from multientry.state.layout import ALIGNMENT, STATE_ARENA, Block
from multientry.state.manifest import RESET_STATE, Manifest, Method
from multientry.state.signature import NUMBER_DTYPES, NumberSpec, dtype_name


class Contract:
    """A manifest, indexed once for all its methods."""

    def __init__(self, manifest: Manifest) -> None:
        self._blocks = manifest.blocks
        self._shared = manifest.state == "shared"
        self._block_of = {buffer.name: buffer.block for buffer in manifest.buffers}
        self._named = {block.name: block for block in manifest.blocks}
        # The blocks that take room in the state arena, as (start, end, number).
        self._spans = sorted(
            (block.offset, block.offset + block.nbytes, number)
            for number, block in enumerate(manifest.blocks)
            if self._shared and block.nbytes
        )
        self._end = max((end for _, end, _ in self._spans), default=0)

    def check_layout(self) -> Iterator[Finding]:
        for start, _, number in self._spans:
            if start % ALIGNMENT:
                fault = f"{self._blocks[number].name} is not aligned to {ALIGNMENT} bytes"
                yield Finding("alignment", "", fault)
        for (_, end, first), (start, _, second) in pairwise(self._spans):
            if start < end:
                fault = f"{self._blocks[first].name} and {self._blocks[second].name} overlap"
                yield Finding("overlap", "", fault)

    def check_inputs(self, plan: Plan, method: Method, steps: list[Step]) -> Iterator[Finding]:
        """The inputs are the user's arguments and, with caller state, the blocks. No more."""
        # Each is (name, dtype, largest shape, whether writes must land in the caller's memory).
        wanted = [
            (name, dtype_name(NUMBER_DTYPES[spec.type]), (), False)
            if isinstance(spec, NumberSpec)
            else (name, spec.dtype, tuple(size.maximum for size in spec.shape), spec.mutated)
            for name, spec in method.signature.inputs()
        ]
        wanted += ((block.name, block.dtype, block.shape, True) for block in self._passed(method))
        for role, found, count in (
            ("inputs", len(plan.inputs), len(wanted)),
            ("distinct inputs", len(set(plan.inputs)), len(wanted)),
            ("outputs", len(plan.outputs), len(method.signature.outputs())),
        ):
            if found != count:
                fault = f"the number of {role} is {found}, and the signature has {count}"
                yield Finding("inputs", plan.name, fault)
                return
        written = _written(steps)
        for index, (name, dtype, shape, lent) in zip(plan.inputs, wanted, strict=True):
            tensor = plan.values[index]
            if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.shape) != (dtype, shape):
                fault = f"the input for {name} is not a {dtype} tensor of shape {list(shape)}"
            elif not tensor.nbytes:
                continue
            elif tensor.stored or tensor.arena == STATE_ARENA:
                fault = f"the input for {name} is {'a constant' if tensor.stored else 'state'}"
            elif lent and tensor.arena:
                fault = f"the input for {name} is copied in, so the caller would miss its changes"
            elif not lent and not tensor.arena and index in written:
                fault = f"the input for {name} is the caller's to keep, and is written"
            else:
                continue
            yield Finding("inputs", plan.name, fault)

    def check_state(self, plan: Plan, method: Method, steps: list[Step]) -> Iterator[Finding]:
        """State is where the manifest puts it, and only the blocks that it lists are touched."""
        holders = self._holders(plan, method)
        if self._shared and (size := plan.arenas.get(STATE_ARENA, 0)) and size < self._end:
            fault = f"arena {STATE_ARENA} has {size} bytes, and state takes {self._end}"
            yield Finding("state offsets", plan.name, fault)
        writable = {self._block_of.get(name) for name in method.writes}
        if method.writes or method.role == "reset" or method.name == RESET_STATE:
            writable.add(len(self._blocks) - 1)
        touchable, written = set(method.blocks), _written(steps)
        used = {index for step in steps for index in step.uses}
        for index, tensor in plan.tensors().items():
            block = self._named.get(tensor.name) if self._shared else None
            if block and tensor.nbytes and not _is_at(tensor, block):
                fault = (
                    f"{describe(plan, index)} should be a {block.dtype} tensor of shape "
                    f"{list(block.shape)} at byte {block.offset} of arena {STATE_ARENA}"
                )
                yield Finding("state offsets", plan.name, fault)
            if index not in holders or (block and not _is_at(tensor, block)):
                continue
            number, name = holders[index], describe(plan, index)
            if number is None:
                fault = f"{name} does not lie within one buffer"
            elif index in written and number not in writable:
                fault = f"{name} is written over {self._blocks[number].name}, which must not change"
            elif index in used and number not in touchable:
                fault = f"{name} lies in {self._blocks[number].name}, which is not the method's"
            else:
                continue
            yield Finding("scratch over state", plan.name, fault)

    def _passed(self, method: Method) -> list[Block]:
        return [] if self._shared else [self._blocks[number] for number in method.blocks]

    def _holders(self, plan: Plan, method: Method) -> dict[int, int | None]:
        """For each tensor of state, the number of the block that holds all of it, if one does."""
        holders: dict[int, int | None] = {}
        if not self._shared:
            holders.update(zip(reversed(plan.inputs), reversed(method.blocks), strict=False))
        for index, tensor in plan.tensors().items():
            if tensor.arena == STATE_ARENA and tensor.nbytes:
                after = bisect_right(self._spans, tensor.offset, key=lambda span: span[0])
                within = after and tensor.end <= self._spans[after - 1][1]
                holders[index] = self._spans[after - 1][2] if within else None
        return holders


def _is_at(tensor: Tensor, block: Block) -> bool:
    found = (tensor.arena, tensor.offset, tensor.dtype, tensor.shape)
    return found == (STATE_ARENA, block.offset, block.dtype, block.shape)


def _written(steps: list[Step]) -> set[int]:
    return {index for step in steps[1:] for index in step.writes}
