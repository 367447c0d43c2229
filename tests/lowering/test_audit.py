"""Good files pass the audit. Each is then broken in one way, which the audit must name."""

import functools
import random
import tempfile
from pathlib import Path

import pytest
import torch
from editing import Draft, move, offset
from executorch.exir import schema
from executorch.exir._serialize._flatbuffer_program import (
    _flatbuffer_to_program,
    _program_to_flatbuffer,
)

import multientry
from multientry.lowering.audit import audit

X = torch.linspace(-1, 1, 8)
both_layouts = pytest.mark.parametrize("state", ["shared", "caller"])


def tick(s):
    s.total.add_(1)


def peek(s):
    return s.total.sin() + s.rows.sum(0)


# Each cumsum, and each late use of x, keeps two results from sharing one tensor.
def step(s, x):
    early = x.sin()
    s.total.add_(x.cos().cumsum(0) * early * x)
    return s.total.tanh() + early


def viewed(s, x):
    early = x.sin().view(2, 4)
    return (x.cos().cumsum(0) * x).view(2, 4) @ early.t()


def branch(s, x, flag):
    early = x.sin()
    chosen = torch.cond(flag, lambda: x.cos().cumsum(0) + x, lambda: x.tanh().cumsum(0) - x)
    return early + chosen


def loop(s, x):
    early = x.sin()

    # Only the next round reads `early` after the cosine is written.
    def body(i, y):
        return i + 1, (y * early).cumsum(0).flip(0).cos().cumsum(0) / 9

    return torch.while_loop(lambda i, y: i < 3, body, (torch.zeros((), dtype=torch.int64), x))[1]


def put(s, row, x):
    s.rows.index_copy_(0, row, x.sin()[None])


def change(s, x):
    x.add_(s.total)


def layer(s, x):
    return torch.nn.functional.linear(x.cumsum(0), s.weight).cumsum(0) * x


def scaled(s, x):
    return x * s.weight[0].flip(0) + s.weight.cumsum(0)[7]


CALLS = {
    tick: (),
    peek: (),
    step: (X,),
    viewed: (X,),
    branch: (X, torch.tensor(True)),
    loop: (X,),
    put: (torch.tensor([1]), X),
    change: (X.clone(),),
    layer: (X,),
    scaled: (X,),
}


def model():
    module = torch.nn.Module()
    module.register_buffer("total", torch.ones(8))
    module.register_buffer("rows", torch.zeros(4, 8))
    module.register_buffer("weight", torch.arange(64.0).view(8, 8) / 64)
    return module


@functools.cache
def good(state="shared", backend="portable"):
    builder = multientry.Builder(model())
    for function, example in CALLS.items():
        builder.method(function, example=example)
    builder.reset()
    builder.constant("rate", 16_000)
    with tempfile.TemporaryDirectory() as folder:
        builder.export(backend, state).save(Path(folder, "good.pte"))
        return Path(folder, "good.pte").read_bytes()


def assert_found(draft, rule, words):
    findings = audit(draft.bytes())
    assert [f for f in findings if f.rule == rule and words in str(f)], findings
    assert {finding.method for finding in findings} <= {draft.plan.name, ""}


@both_layouts
@pytest.mark.parametrize("backend", ["portable", "xnnpack"])
def test_a_good_file_passes_with_or_without_its_segments(state, backend):
    data = good(state, backend)
    flatbuffer_end = int.from_bytes(data[16:24], "little")
    assert flatbuffer_end < len(data)
    assert audit(data) == audit(data[:flatbuffer_end]) == ()
    assert audit(Draft(data, "step").bytes()) == ()


@both_layouts
def test_a_tensor_past_the_end_of_scratch_is_found(state):
    draft = Draft(good(state), "step")
    move(draft.result("sin"), 1, draft.plan.non_const_buffer_sizes[1] - 16)
    assert_found(draft, "bounds", "runs past the")


def test_state_past_the_end_of_its_arena_is_found():
    draft = Draft(good(), "tick")
    draft.plan.non_const_buffer_sizes[2] = offset(draft.named("total")) + 16
    assert_found(draft, "bounds", "total")
    assert_found(draft, "state offsets", "and state takes")


def test_a_constant_past_the_end_of_its_segment_is_found():
    program = _flatbuffer_to_program(good())
    program.segments[program.constant_segment.segment_index].size = 8
    findings = audit(_program_to_flatbuffer(program).data)
    assert {finding.rule for finding in findings} == {"bounds"}
    assert "of the constant segment" in str(findings[0])


def test_a_tensor_in_an_arena_that_methods_do_not_share_is_found():
    draft = Draft(good(), "step")
    draft.plan.non_const_buffer_sizes.append(64)
    move(draft.result("sin"), 3, 0)
    assert_found(draft, "bounds", "methods do not share")


def test_a_tensor_without_memory_is_found():
    draft = Draft(good(), "step")
    draft.result("sin").allocation_info = None
    assert_found(draft, "bounds", "has no memory")


@both_layouts
@pytest.mark.parametrize("shift, words", [(2, "4-byte elements"), (4, "16 bytes")])
def test_a_misaligned_tensor_is_found(state, shift, words):
    draft = Draft(good(state), "step")
    move(draft.result("sin"), 1, draft.plan.non_const_buffer_sizes[1] + shift)
    draft.plan.non_const_buffer_sizes[1] += 64
    assert_found(draft, "alignment", words)


def share_memory(draft, *tensors):
    """Moves tensors to one new place, so that they overlap nothing else."""
    for tensor in tensors:
        move(tensor, 1, draft.plan.non_const_buffer_sizes[1] + 15 & -16)
    draft.plan.non_const_buffer_sizes[1] += 64


@both_layouts
@pytest.mark.parametrize(
    "method, culprit",
    [("step", "cos"), ("viewed", "cos"), ("branch", "cos"), ("branch", "tanh"), ("loop", "cos")],
)
def test_a_write_over_a_value_that_is_read_later_is_found(state, method, culprit):
    draft = Draft(good(state), method)
    share_memory(draft, draft.result("sin"), draft.result(culprit))
    assert_found(draft, "overlap", "overwrote it")


def test_a_result_that_overlaps_its_kernels_argument_is_found():
    draft = Draft(good(), "step")
    share_memory(draft, draft.result("cos"), draft.result("sin"))
    call = draft.calls("cos")[0]
    call.args[0] = draft.calls("sin")[0].args[-1]
    assert_found(draft, "overlap", "which overlap")


def test_the_two_branches_of_a_cond_may_use_the_same_memory():
    draft = Draft(good(), "branch")
    share_memory(draft, draft.result("cos"), draft.result("tanh"))
    assert audit(draft.bytes()) == ()


@both_layouts
def test_a_delegates_result_over_a_live_input_of_the_method_is_found(state):
    draft = Draft(good(state, "xnnpack"), "layer")
    result = draft.value(draft.delegate_calls()[0].args[-1])
    share_memory(draft, draft.value(draft.plan.inputs[0]), result)
    assert_found(draft, "overlap", "overwrote it")


@both_layouts
def test_a_write_over_the_number_of_the_failed_check_is_found(state):
    draft = Draft(good(state), "put")
    move(draft.result("sin"), 1, 0)
    assert_found(draft, "overlap", "failed check")


@both_layouts
@pytest.mark.parametrize(
    "method, kernel", [("step", "sin"), ("viewed", "sin"), ("branch", "tanh"), ("loop", "flip")]
)
def test_a_read_of_a_value_that_was_never_written_is_found(state, method, kernel):
    draft = Draft(good(state), method)
    draft.skip(draft.calls(kernel)[0])
    assert_found(draft, "unwritten", "has not written")


def test_a_result_that_only_one_branch_writes_is_found():
    draft = Draft(good(), "branch")
    result = draft.calls("add")[-1].args[1]
    writers = [i.instr_args for i in draft.instructions if hasattr(i.instr_args, "args")]
    draft.skip(next(call for call in writers if call.args[-1] == result))
    assert_found(draft, "unwritten", "some path has not written")


def test_a_delegate_that_reads_a_value_that_was_never_written_is_found():
    draft = Draft(good(backend="xnnpack"), "layer")
    calls = [instruction.instr_args for instruction in draft.instructions]
    for call in calls[: calls.index(draft.delegate_calls()[0])]:
        if call not in draft.calls("et_view"):
            draft.skip(call)
    assert_found(draft, "unwritten", "XnnpackBackend")


def test_a_view_that_was_never_made_is_found():
    draft = Draft(good(), "viewed")
    draft.skip(draft.calls("et_view")[0])
    assert_found(draft, "bounds", "has no memory")


def test_scratch_over_state_that_the_method_only_reads_is_found():
    draft = Draft(good(), "peek")
    move(draft.result("sin"), 2, offset(draft.named("rows")))
    assert_found(draft, "scratch over state", "is written over rows")


def test_scratch_over_state_that_the_method_does_not_use_is_found():
    draft = Draft(good(), "step")
    move(draft.result("sin"), 2, offset(Draft(good(), "peek").named("rows")))
    assert_found(draft, "scratch over state", "rows")


def test_a_delegates_result_over_state_is_found():
    draft = Draft(good(backend="xnnpack"), "layer")
    draft.plan.non_const_buffer_sizes[2:] = draft.plans["tick"].non_const_buffer_sizes[2:]
    move(draft.value(draft.delegate_calls()[0].args[-1]), 2, 0)
    assert_found(draft, "scratch over state", "is written over")


@pytest.mark.parametrize("place", ["across two buffers", "past the last"])
def test_scratch_that_lies_in_no_one_buffer_is_found(place):
    draft = Draft(good(), "step")
    size = draft.plan.non_const_buffer_sizes[2]
    draft.plan.non_const_buffer_sizes[2] += 64
    start = offset(draft.named("total")) + 16 if place == "across two buffers" else size + 16 & -16
    move(draft.result("sin"), 2, start)
    assert_found(draft, "scratch over state", "does not lie within one buffer")


def test_a_write_to_callers_state_that_the_method_only_reads_is_found():
    draft = Draft(good("caller"), "peek")
    call = draft.calls("sin")[0]
    call.args[-2:] = [call.args[0]] * 2
    assert_found(draft, "scratch over state", "is written over total")


def test_shared_state_in_a_file_whose_caller_owns_the_state_is_found():
    draft = Draft(good("caller"), "step")
    draft.plan.non_const_buffer_sizes[2:] = [64]
    move(draft.result("sin"), 2, 0)
    assert_found(draft, "scratch over state", "does not lie within one buffer")


@pytest.mark.parametrize("method", ["tick", "peek", "reset_state"])
def test_state_at_another_offset_in_one_method_is_found(method):
    draft = Draft(good(), method)
    move(draft.named("total"), 2, offset(Draft(good(), "peek").named("rows")))
    assert_found(draft, "state offsets", "total")


def test_buffers_that_overlap_each_other_are_found():
    draft = Draft(good(), "tick")
    draft.edit_manifest(lambda manifest: [block.update(offset=0) for block in manifest["blocks"]])
    assert any(f.rule == "overlap" and "total" in str(f) for f in audit(draft.bytes()))


def test_state_that_loading_a_method_would_overwrite_is_found():
    draft = Draft(good(), "tick")
    draft.named("total").data_buffer_idx = 1
    assert_found(draft, "overlap", "loading the method")


def test_a_write_to_a_constant_is_found():
    draft = Draft(good(), "scaled")
    constant = next(
        i for i, v in enumerate(draft.plan.values) if getattr(v.val, "data_buffer_idx", 0)
    )
    draft.calls("mul")[0].args[-2:] = [constant] * 2
    assert_found(draft, "read-only", "is a constant")


def test_state_among_the_inputs_of_a_method_that_has_none_is_found():
    draft = Draft(good(), "tick")
    assert draft.plan.inputs == []
    values = [value.val for value in draft.plan.values]
    draft.plan.inputs = [next(i for i, v in enumerate(values) if v is draft.named("total"))]
    assert_found(draft, "inputs", "the number of inputs is 1, and the signature has 0")


def test_an_argument_that_is_copied_into_state_is_found():
    draft = Draft(good(), "step")
    move(draft.value(draft.plan.inputs[0]), 2, offset(draft.named("total")))
    assert_found(draft, "inputs", "the input for x is state")


@pytest.mark.parametrize(
    "state, method, name", [("shared", "change", "x"), ("caller", "tick", "total")]
)
def test_an_input_whose_changes_would_not_reach_the_caller_is_found(state, method, name):
    draft = Draft(good(state), method)
    share_memory(draft, draft.value(draft.plan.inputs[0]))
    assert_found(draft, "inputs", f"the input for {name} is copied in")


def test_callers_state_in_the_wrong_order_is_found():
    draft = Draft(good("caller"), "peek")
    draft.plan.inputs.reverse()
    assert_found(draft, "inputs", "is not a float32 tensor of shape")


def test_a_missing_method_and_a_wild_index_are_found():
    draft = Draft(good(), "tick")
    draft.file.program.execution_plan.remove(draft.plan)
    assert_found(draft, "format", "the manifest lists tick, which is missing")
    draft = Draft(good(), "step")
    draft.calls("sin")[0].args[0] = 10_000
    assert_found(draft, "format", "step refers to a value that it does not have")
    draft = Draft(good(), "tick")
    draft.instructions.append(schema.Instruction(schema.JumpFalseCall(0, 10_000)))
    assert_found(draft, "format", "tick jumps to an instruction that it does not have")


@pytest.mark.parametrize("length", [0, 7, 40, 1000])
def test_bytes_that_are_cut_off_give_a_finding(length):
    (finding,) = audit(good()[:length])
    assert finding.rule == "format"


def test_damage_anywhere_gives_findings_or_none_and_never_an_exception():
    chance, noticed = random.Random(0), 0
    end = int.from_bytes(good()[16:24], "little")
    for _ in range(150):
        data = bytearray(good())
        data[chance.randrange(end)] = chance.randrange(256)
        noticed += bool(audit(data))
    assert noticed > 30


@pytest.mark.parametrize("function", [step, viewed, branch, loop])
def test_any_move_of_a_tensor_that_the_audit_passes_keeps_eagers_result(function, tmp_path):
    chance, verdicts = random.Random(0), set()
    draft = Draft(good(), function.__name__)
    scripts = [CALLS[function]] + [(X, torch.tensor(False))] * (function is branch)
    draft.plan.non_const_buffer_sizes[1] += 64
    for _ in range(12):
        tensor = chance.choice(draft.planned(1))
        before = offset(tensor)
        move(tensor, 1, chance.randrange(0, draft.plan.non_const_buffer_sizes[1] - 16, 16))
        data = draft.bytes()
        passed = not audit(data)
        verdicts.add(passed)
        if not passed:
            move(tensor, 1, before)
            continue
        (tmp_path / "moved.pte").write_bytes(data)
        for args in scripts:
            found = multientry.load(tmp_path / "moved.pte").call(function.__name__, *args)
            torch.testing.assert_close(found, function(model(), *args))
    assert verdicts == {True, False}


@torch.library.custom_op("audited::split", mutates_args=["total"])
def split(total: torch.Tensor, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    # Export cannot trace this body, so the call stays.
    total.numpy()[...] += x.numpy()
    return x.relu(), -x.relu()


split.register_fake(lambda total, x: (torch.empty_like(x), torch.empty_like(x)))


@pytest.mark.parametrize("used", [(), (0,), (1,)])
def test_a_custom_op_may_have_unused_results_but_no_unwritten_input(used, tmp_path):
    def run(s, x):
        results = split(s.total, x.flip(0))
        return [results[index] for index in used]

    builder = multientry.Builder(model())
    builder.method(run, example=(X,))
    builder.export().save(tmp_path / "custom.pte")
    draft = Draft((tmp_path / "custom.pte").read_bytes(), "run")
    assert audit(draft.bytes()) == ()
    draft.skip(draft.calls("flip")[0])
    assert_found(draft, "unwritten", "audited::split")
