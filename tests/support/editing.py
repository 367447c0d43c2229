"""Changing an exported file through ExecuTorch's own schema, which the audit does not use."""

import json

from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary

from multientry.state.checksums import trailer


class Draft:
    """An open copy of a file, and one of its methods."""

    def __init__(self, data, method):
        self.file = deserialize_pte_binary(data)
        self.plans = {plan.name: plan for plan in self.file.program.execution_plan}
        self.plan = self.plans[method]
        self.instructions = self.plan.chains[0].instructions

    def bytes(self):
        return sealed(bytes(serialize_pte_binary(self.file, extract_delegate_segments=True)))

    def value(self, index):
        return self.plan.values[index].val

    def calls(self, name):
        """The calls of a kernel, such as "sin", in order."""
        return [
            call
            for call in (instruction.instr_args for instruction in self.instructions)
            if isinstance(call, schema.KernelCall)
            and self.plan.operators[call.op_index].name.endswith(f"::{name}")
        ]

    def delegate_calls(self):
        calls = (instruction.instr_args for instruction in self.instructions)
        return [call for call in calls if isinstance(call, schema.DelegateCall)]

    def result(self, name):
        """The tensor that the first call of a kernel writes."""
        return self.value(self.calls(name)[0].args[-1])

    def planned(self, arena):
        values = (value.val for value in self.plan.values)
        tensors = (value for value in values if isinstance(value, schema.Tensor))
        return [t for t in tensors if t.allocation_info and t.allocation_info.memory_id == arena]

    def named(self, name):
        tensors = (t for t in self.planned(2) if t.extra_tensor_info)
        return next(t for t in tensors if t.extra_tensor_info.fully_qualified_name == name)

    def skip(self, call):
        """Puts a move of nothing in the call's place, so that jumps keep their targets."""
        self.plan.values += [schema.EValue(schema.Int(0)), schema.EValue(schema.Int(0))]
        last = len(self.plan.values) - 1
        instruction = next(each for each in self.instructions if each.instr_args is call)
        instruction.instr_args = schema.MoveCall(last - 1, last)

    def edit_manifest(self, edit):
        plan = self.plans["multientry_manifest"]
        string = plan.values[plan.outputs[0]].val
        manifest = json.loads(string.string_val)
        edit(manifest)
        string.string_val = json.dumps(manifest)


def sealed(data):
    """The bytes with a checksum that is right, so that the checks behind it are reached."""
    return data + trailer([data])


def offset(tensor):
    return tensor.allocation_info.memory_offset


def move(tensor, arena, to):
    tensor.allocation_info = schema.AllocationDetails(arena, to, 0)
