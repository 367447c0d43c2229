"""Linking the finished methods into the dispatcher, whose convention `state/dispatch.py` gives.

Each method keeps its tensors' addresses, so the dispatcher does just what shared arenas would.
Bytes become a typed tensor, and back, through a second tensor at the same address.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from multientry.lowering.emit.code import Code
from multientry.lowering.emit.guards import guard
from multientry.lowering.emit.tensors import at, describe
from multientry.state.dispatch import COMMON_DTYPES, MOST_BYTES, dynamic_dims, selectors
from multientry.state.layout import (
    ALIGNMENT,
    OVERREAD,
    SCRATCH_ARENA,
    STATE_ARENA,
    Block,
    aligned,
)
from multientry.state.manifest import DISPATCH, FAILED_CHECK, Manifest, Method
from multientry.state.signature import (
    Leaf,
    LiteralSpec,
    Signature,
    TensorSpec,
    dtype_named,
)

_WORD = 8


def dispatcher(
    plans: Mapping[str, schema.ExecutionPlan], manifest: Manifest
) -> schema.ExecutionPlan:
    methods = {method.name: method for method in manifest.methods}
    methods[FAILED_CHECK] = Method(
        FAILED_CHECK, "generated", Signature((), TensorSpec("int32", ()))
    )
    linker = _Linker(manifest)
    cases = [partial(linker.method, plans[name], methods[name]) for name in selectors(manifest)]
    if manifest.state == "shared":
        cases += (partial(linker.block, block) for block in manifest.blocks)
    linker.select(cases)
    sizes = (plan.non_const_buffer_sizes[STATE_ARENA:] for plan in plans.values())
    return linker.finish(state_arena=max(sizes))


class _Linker:
    def __init__(self, manifest: Manifest) -> None:
        self._code = code = Code()
        self._blocks = manifest.blocks
        # The size of the request, and the address of the word, are known only at the end.
        self._request = code.add(describe(torch.uint8, (0,), is_static=False))
        self._word = code.add(describe(torch.int64, ()))
        self._word_bytes = code.add(describe(torch.uint8, (_WORD,)))
        self._longest_request, self._scratch = _WORD, 0
        lent = manifest.blocks if manifest.state == "caller" else ()
        self._lent = [code.add(_as_passed(block)) for block in lent]
        self._outputs: list[int] = []
        self._exits: list[schema.JumpFalseCall] = []

    def select(self, cases: Sequence[Callable[[], list[int]]]) -> None:
        """Runs the case that the selector names, and moves what it gives to the outputs."""
        code = self._code
        clear, start = code.jump(), len(code.instructions)
        selector = self._read_word(code.integer(0))
        self._require_within(selector, 0, len(cases) - 1)

        def halve(first: int, end: int) -> None:
            if end - first == 1:
                return self._reply(cases[first]())
            middle = (first + end) // 2
            upper = code.jump(code.scalar("lt", selector, code.integer(middle)))
            halve(first, middle)
            code.land(upper)
            halve(middle, end)

        halve(0, len(cases))
        # A call starts here. A tensor left from the last call would cost the binding an object.
        code.land(clear)
        for output in self._outputs:
            code.move(code.integer(0), output)
        code.jump().destination_instruction = start
        for jump in self._exits:
            code.land(jump)

    def finish(self, state_arena: list[int]) -> schema.ExecutionPlan:
        code, end = self._code, aligned(max(self._scratch, ALIGNMENT))
        code.tensor(self._request).sizes = [min(self._longest_request, MOST_BYTES)]
        for index in (self._word, self._word_bytes):
            code.tensor(index).allocation_info = at(SCRATCH_ARENA, end)
        inputs = [self._request, *self._lent]
        return code.finish(DISPATCH, inputs, self._outputs, [end + ALIGNMENT, *state_arena])

    def block(self, block: Block) -> list[int]:
        memory = describe(torch.uint8, (min(block.nbytes, MOST_BYTES),))
        memory.allocation_info = at(STATE_ARENA, block.offset)
        return [self._code.add(memory)]

    def method(self, plan: schema.ExecutionPlan, method: Method) -> list[int]:
        code, specs = self._code, [spec for _, spec in method.signature.inputs()]
        blocks = dict(zip(plan.inputs[len(specs) :], method.blocks, strict=False))
        as_bytes = {i: n for i, n in blocks.items() if self._blocks[n].dtype not in COMMON_DTYPES}
        passed = {i: self._lent[n] for i, n in blocks.items() if i not in as_bytes}
        moved = code.link_values(plan, passed)
        self._give_memory([moved[i] for i in plan.inputs if i not in passed], plan)
        copied = [(self._lent[n], self._bytes_of(moved[i])) for i, n in as_bytes.items()]

        arguments = [moved[index] for index in plan.inputs[: len(specs)]]
        memories = self._read_arguments(arguments, specs)
        for outside, inside in copied:
            code.call("aten::alias_copy.out", outside, inside, inside)
        code.link_instructions(plan, moved)
        for outside, inside in copied:
            code.call("aten::alias_copy.out", inside, outside, outside)

        reply = []
        for index, (_, spec) in zip(plan.outputs, method.signature.outputs(), strict=True):
            reply += self._result(moved[index], spec)
        pairs = zip(memories, specs, strict=True)
        return reply + [x for x, spec in pairs if isinstance(spec, TensorSpec) and spec.mutated]

    def _give_memory(self, inputs: list[int], plan: schema.ExecutionPlan) -> None:
        """An input that the method's own caller would lend goes after the method's scratch."""
        end = plan.non_const_buffer_sizes[SCRATCH_ARENA]
        for tensor in map(self._code.tensor, inputs):
            if tensor.allocation_info is None:
                tensor.allocation_info = at(SCRATCH_ARENA, aligned(end))
                end = aligned(end) + _largest_bytes(tensor) + OVERREAD
        self._scratch = max(self._scratch, end)

    def _read_arguments(self, tensors: list[int], specs: Sequence[Leaf]) -> list[int]:
        """Copies each out of the request, and returns their memories."""
        code, memories = self._code, []
        position = _Position(code, _WORD)
        longest = _WORD
        for tensor, spec in zip(tensors, specs, strict=True):
            described, dynamic = code.tensor(tensor), dynamic_dims(spec)
            sizes = list(map(code.integer, described.sizes))
            for dim in dynamic:
                sizes[dim] = self._read_word(position.take(_WORD))
                self._require_within(sizes[dim], 0, described.sizes[dim])
            if dynamic:
                code.resize(tensor, sizes)
                length = self._count_bytes(tensor)
                start = position.take_computed(length)
            else:
                length = code.integer(_largest_bytes(described))
                start = position.take(_largest_bytes(described))
            memories.append(self._bytes_of(tensor))
            self._copy_from_request(start, length, memories[-1])
            longest += _WORD * len(dynamic) + _largest_bytes(described)
        self._longest_request = max(self._longest_request, longest)
        given = code.compute("aten::sym_numel", self._request)
        guard(code, [code.scalar("eq", given, position.take(0))], ())
        return memories

    def _result(self, value: int, spec: Leaf) -> list[int]:
        code = self._code
        if not isinstance(spec, TensorSpec):
            return [] if isinstance(spec, LiteralSpec) else [value]
        size_of = partial(code.compute, "aten::sym_size.int", value)
        sizes, memory = (
            [size_of(code.integer(d)) for d in dynamic_dims(spec)],
            self._bytes_of(value),
        )
        if code.tensor(memory).shape_dynamism != schema.TensorShapeDynamism.STATIC:
            code.resize(memory, [self._count_bytes(value)])
        return [*sizes, memory]

    def _reply(self, values: list[int]) -> None:
        code = self._code
        while len(self._outputs) < len(values):
            self._outputs.append(code.add(schema.Int(0)))
        for value, output in zip(values, self._outputs, strict=False):
            code.move(value, output)
        self._exits.append(code.jump())

    def _read_word(self, start: int) -> int:
        self._copy_from_request(start, self._code.integer(_WORD), self._word_bytes)
        return self._code.compute("aten::_local_scalar_dense", self._word)

    def _copy_from_request(self, start: int, length: int, memory: int) -> None:
        """The kernel fails if the request is too short."""
        part = (self._code.integer(0), start, length)
        self._code.call("aten::narrow_copy.out", self._request, *part, memory, memory)

    def _require_within(self, number: int, low: int, high: int) -> None:
        code, bounds = self._code, (("ge", low), ("le", high))
        guard(code, (code.scalar(name, number, code.integer(x)) for name, x in bounds), ())

    def _count_bytes(self, tensor: int) -> int:
        code = self._code
        itemsize = get_scalar_type(code.tensor(tensor).scalar_type).itemsize
        return code.scalar("mul", code.compute("aten::sym_numel", tensor), code.integer(itemsize))

    def _bytes_of(self, tensor: int) -> int:
        """A uint8 tensor at another's address."""
        typed = self._code.tensor(tensor)
        nbytes = _largest_bytes(typed)
        memory = dataclasses.replace(
            typed,
            scalar_type=schema.ScalarType.BYTE,
            sizes=[min(nbytes, MOST_BYTES)],
            dim_order=[0],
        )
        if nbytes > MOST_BYTES:
            memory.shape_dynamism = schema.TensorShapeDynamism.DYNAMIC_BOUND
        elif nbytes == 0:
            memory.data_buffer_idx, memory.allocation_info = 0, at(SCRATCH_ARENA, 0)
        return self._code.add(memory)


class _Position:
    """How far the request has been read: a fixed count of bytes, after a computed one."""

    def __init__(self, code: Code, fixed: int) -> None:
        self._code, self._fixed = code, fixed
        self._computed: int | None = None

    def take(self, count: int) -> int:
        """Returns the index of the value that holds the position, and moves on."""
        start = self._code.integer(self._fixed)
        if self._computed is not None:
            start = self._code.scalar("add", self._computed, start)
        self._fixed += count
        return start

    def take_computed(self, count: int) -> int:
        start = self.take(0)
        self._computed, self._fixed = self._code.scalar("add", start, count), 0
        return start


def _as_passed(block: Block) -> schema.Tensor:
    if block.dtype in COMMON_DTYPES:
        return describe(dtype_named(block.dtype), block.shape)
    return describe(torch.uint8, (min(block.nbytes, MOST_BYTES),))


def _largest_bytes(tensor: schema.Tensor) -> int:
    return math.prod(tensor.sizes) * get_scalar_type(tensor.scalar_type).itemsize
