"""Every name and argument here is a promise. A release may add to them, and never take away."""

import inspect

import pytest

import multientry
from multientry.program import Program
from multientry.sessions.session import Session
from multientry.state.reports import Constant, Copy, Cost
from multientry.state.snapshot import Snapshot
from multientry.verification import Mismatch, Report

# None stands for a name that is not called.
PROMISED = {
    multientry: {
        "Builder": "(model=None, *, max_length=None, seed=None)",
        "Error": None,
        "load": "(path)",
        "profile": "(session, method, /, *args, **kwargs)",
        "recipes": None,
        "set_num_threads": "(count)",
        "verify": (
            "(builder, path, *, script=(), seed=0, sequences=6, length=32, rtol=None, atol=None)"
        ),
    },
    multientry.recipes: {
        "causal_lm": (
            "(model, max_length, *, chunk=128, all_logits=False, batch=1, ring=False, "
            "cache='float32', lora='merge', llm_runner=True, seed=None)"
        ),
        "load_adapter": "(session, folder)",
        "vision_language": "(model, max_length, *, example=None, chunk=512, cache='float32')",
        "encoder_decoder": (
            "(model, max_length, *, max_input_length=512, example=None, chunk=8, "
            "feature_extractor=None)"
        ),
        "transcribe": "(program, audio, *, language=None, translate=False, prompt=None)",
        "generate": (
            "(session, prompt, max_new_tokens=None, *, stop=None, choose=None, sample=None, "
            "temperature=None, top_k=None, top_p=None, repetition_penalty=None, seed=None, "
            "lookup=0, num_beams=1)"
        ),
        "streaming": "(model, *, chunk=1024, example=None, time_dim=None)",
    },
    multientry.Builder: {
        "buffer": "(self, name, initial)",
        "constant": "(self, name, value)",
        "export": (
            "(self, backend='xnnpack', state='shared', *, quantize=None, calibration=None, "
            "verify=True)"
        ),
        "method": "(self, fn=None, *, example=(), dynamic_shapes=None, name=None)",
        "reset": "(self, name='reset', only=None)",
        "share": "(self, *patterns)",
    },
    Program: {"constants": None, "costs": None, "save": "(self, path)"},
    Session: {
        "call": "(self, name, /, *args, **kwargs)",
        "fork": "(self)",
        "restore": "(self, snapshot, *, allow_other_weights=False)",
        "snapshot": "(self)",
        "state": None,
    },
    Snapshot: {"buffers": None, "save": "(self, path)", "weights": None},
    Report: dict.fromkeys(["atol", "compared", "loss", "refused", "rejected", "rtol"]),
    Cost: dict.fromkeys(
        ["copied", "copies", "delegated_operators", "kernel_operators", "scratch", "written"]
    )
    | dict.fromkeys(["kernels_of_the_app", "slow"]),
    Copy: dict.fromkeys(["buffer", "line", "nbytes", "reason"]),
    Constant: dict.fromkeys(
        [
            "dtype",
            "methods",
            "names",
            "left_because",
            "quantization",
            "nbytes",
            "offset",
            "places",
            "shape",
        ]
    ),
}


def arguments(member):
    if not (inspect.isfunction(member) or member is multientry.Builder):
        return None
    parameters = inspect.signature(member).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


@pytest.mark.parametrize("owner", PROMISED, ids=lambda owner: owner.__name__)
def test_the_public_names_and_their_arguments_are_these(owner):
    names = [name for name in dir(owner) if not name.startswith("_")]
    assert {name: arguments(getattr(owner, name)) for name in names} == PROMISED[owner]


def test_a_mismatch_is_an_error_of_ours():
    assert issubclass(Mismatch, multientry.Error)
