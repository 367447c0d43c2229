"""What `multientry inspect` shows of our files and of others', in tables, JSON and pictures."""

import json
import math
import random
import re
import unicodedata
from xml.etree import ElementTree

import numpy
import pytest
import torch
from commands import command, refusal
from cpp_programs import Remembering
from editing import Draft, move, offset, sealed
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from torch import nn

import multientry
from multientry.inspection.picture import COLOURS
from multientry.inspection.report import examine
from multientry.inspection.timeline import timeline
from multientry.state.checksums import TRAILER_BYTES


class Log(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 16, bias=False)
        self.register_buffer("order", torch.arange(16).flip(0))
        self.register_buffer("rows", torch.zeros(64, 16))
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64))

    def append(self, x, ceiling=math.inf):
        self.rows.index_copy_(0, self.count, self.project(x).sum(0, keepdim=True))
        self.count.add_(1)

    def recall(self):
        return self.project(self.rows).cumsum(0).index_select(1, self.order)


def export(path, **options):
    model = Log()
    builder = multientry.Builder(model)
    n = torch.export.Dim("n", min=1, max=8)
    builder.method(model.append, example=(torch.ones(2, 16),), dynamic_shapes={"x": {0: n}})
    builder.method(model.recall)
    builder.constant("rate", 16_000)
    program = builder.export(**options)
    program.save(path)
    return program


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("inspect") / "log.pte"
    export(path)
    return path


def facts_of(path):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(command("inspect", path, "--json").out, parse_constant=refuse)


def texts_of(picture):
    return {text.text for text in ElementTree.parse(picture).findall(".//{*}text")}


def test_the_tables_show_signatures_state_constants_costs_and_the_verdict(log):
    done = command("inspect", log)
    assert (done.code, done.err) == (0, "")
    assert "append(x: float32[n=1..8, 16], ceiling: float = inf) -> None" in done.out
    assert "rate() -> int" in done.out
    assert "format 3, xnnpack, shared state, for ExecuTorch 1.5.1 or newer\n" in done.out
    _, tensor, size, _, readers, writers = done.row("rows")
    assert (tensor, size, writers) == ("float32[64, 16]", "4 KiB", "append, reset_state")
    assert "recall" in readers
    assert done.row("count")[-2:] == ["append", "append, reset_state"]
    weight = ["float32[16, 16]", "1 KiB", "XnnpackBackend", "append, recall"]
    assert done.row("project.weight")[1:] == weight
    assert done.row("order")[3:] == ["constant segment", "recall"]
    assert done.row("append")[1] == "72 B"
    assert done.row("recall")[-1].endswith("%)")
    assert done.out.endswith("Audit: passed\n")


@pytest.mark.parametrize("state", ["shared", "caller"])
@pytest.mark.parametrize("backend", ["xnnpack", "portable"])
def test_json_holds_what_export_reported(tmp_path, backend, state):
    program = export(tmp_path / "log.pte", backend=backend, state=state)
    facts = facts_of(tmp_path / "log.pte")
    assert (facts["exporter"], facts["backend"], facts["state"]) == ("multientry", backend, state)
    assert facts["bytes"] == (tmp_path / "log.pte").stat().st_size
    assert facts["audit"] == {"passed": True, "findings": []}
    methods = {method["name"]: method for method in facts["methods"]}
    for name, cost in program.costs.items():
        assert methods[name]["cost"]["scratch"] == cost.scratch
        assert methods[name]["cost"]["written"] == cost.written
    recall = methods["recall"]
    assert recall["kernels"]["aten::cumsum"] == 1
    assert bool(recall["delegates"]) == (recall["delegated_share"] > 0) == (backend == "xnnpack")
    assert len(facts["constants"]) == len(program.constants)
    count = next(buffer for buffer in facts["buffers"] if buffer["name"] == "count")
    assert (count["dtype"], count["nbytes"], count["read_by"]) == ("int64", 8, ["append"])
    assert (count["offset"] is None) == (state == "caller")


def test_a_file_that_fails_the_audit_is_shown_and_exits_1(log, tmp_path):
    draft = Draft(log.read_bytes(), "recall")
    move(draft.result("index_select"), 2, offset(draft.named("rows")))
    (tmp_path / "bad.pte").write_bytes(draft.bytes())
    done = command("inspect", tmp_path / "bad.pte")
    assert (done.code, done.err.count("\n")) == (1, 1)
    assert "Audit: failed" in done.out
    assert "bad.pte fails the audit. In recall" in done.err and "written over rows" in done.err
    assert facts_of(tmp_path / "bad.pte")["audit"]["findings"][0]["rule"] == "scratch over state"


def test_python_state_is_shown_by_the_models_names(tmp_path):
    Remembering().builder().export("portable").save(tmp_path / "a.pte")
    section = command("inspect", tmp_path / "a.pte").out.split("State kept in Python, in 2 forms")[
        1
    ]
    rows = [re.split(r"\s{2,}", line.strip())[:3] for line in section.split("\n\n")[0].split("\n")]
    assert ["hidden", "None", "1"] in rows and ["hidden", "float32[3]", "2"] in rows
    assert ["count", "int", "2"] in rows
    assert "float32[0..200, 3]" in [row[1] for row in rows if "row é" in row[0]]


def test_a_damaged_weight_is_one_line(log, tmp_path):
    data = bytearray(log.read_bytes())
    data[-100] ^= 1
    (tmp_path / "bad.pte").write_bytes(data)
    done = command("inspect", tmp_path / "bad.pte")
    assert done.code == 2 and "does not match its checksum" in done.err


def test_a_damaged_byte_anywhere_gives_a_report_or_one_line(log, tmp_path):
    chance, codes = random.Random(0), set()
    good = log.read_bytes()
    for _ in range(100):
        data = bytearray(good)
        data[chance.randrange(int.from_bytes(good[16:24], "little"))] = chance.randrange(256)
        (tmp_path / "bad.pte").write_bytes(sealed(data[:-TRAILER_BYTES]))
        done = command("inspect", tmp_path / "bad.pte")
        assert done.err.count("\n") == (done.code != 0) and "--debug" not in done.err, done.err
        codes.add(done.code)
    assert codes == {0, 1, 2}


@pytest.mark.parametrize("state", ["shared", "caller"])
def test_the_picture_marks_the_bytes_of_state_that_a_method_touches(tmp_path, state):
    export(tmp_path / "log.pte", state=state)
    report = examine(tmp_path / "log.pte")
    offsets = {block.name: block.offset for block in report.manifest.blocks}
    spans = {plan.name: timeline(plan, report.manifest) for plan in report.plans}

    def touched(method, kind):
        return {(span.start, span.end) for span in spans[method] if span.kind == kind}

    rows = offsets["rows"], offsets["rows"] + 4096
    assert touched("append", "write") == {rows, (offsets["count"], offsets["count"] + 8)}
    assert (touched("recall", "read"), touched("recall", "write")) == ({rows}, set())
    x = next(span for span in spans["append"] if span.label == "x")
    assert (x.kind, x.first, x.end - x.start) == ("input", 0, 8 * 16 * 4)


def test_a_png_shows_every_kind_of_memory(log, tmp_path):
    assert command("inspect", log, "--picture", tmp_path / "arenas é.png").code == 0
    pixels = imread(tmp_path / "arenas é.png")[..., :3]
    # The legend lies below.
    panels = pixels[: len(pixels) * 9 // 10]
    for kind in COLOURS.keys() - {"state"}:
        assert (numpy.abs(panels - to_rgb(COLOURS[kind])).max(-1) < 0.01).sum() > 50, kind


def test_a_picture_names_the_methods_asked_for_and_the_buffers(log, tmp_path):
    command("inspect", log, "--picture", tmp_path / "all.svg")
    assert {"append", "recall", "rows", "count", "cumsum"} <= texts_of(tmp_path / "all.svg")
    command("inspect", log, "--picture", tmp_path / "one.svg", "--method", "reset_state")
    assert {"append", "reset_state"} & texts_of(tmp_path / "one.svg") == {"reset_state"}
    command("inspect", log, "--picture", tmp_path / "rate.pdf", "--method", "rate")
    assert (tmp_path / "rate.pdf").read_bytes().startswith(b"%PDF")


def test_a_picture_that_cannot_be_drawn_is_refused(log, tmp_path):
    assert ".png, .svg and .pdf" in refusal("inspect", log, "--picture", tmp_path / "a.bmp")
    assert "Add --picture" in refusal("inspect", log, "--method", "append")
    message = refusal("inspect", log, "--picture", tmp_path / "a.png", "--method", "apend")
    assert "has no method apend. It has " in message
    assert not list(tmp_path.iterdir())


def test_names_from_a_file_stay_text(tmp_path):
    marked, control = "[red]$\\frac$<b>&:smile:", "a\x1b[2J\u202e\n步"
    builder = multientry.Builder()
    for name in (marked, control):
        builder.buffer(name, torch.zeros(4))
    builder.method(lambda s: getattr(s, marked).add_(getattr(s, control)), name=marked)
    builder.export("portable").save(tmp_path / "odd.pte")
    done = command("inspect", tmp_path / "odd.pte", "--picture", tmp_path / "odd.svg")
    spelt = "a\\x1b[2J\\u202e\\n步"
    assert done.row(marked)[-1] == f"{marked}, reset_state"
    assert done.row(spelt)[-2] == marked
    assert {unicodedata.category(c) for c in done.out.replace("\n", "")}.isdisjoint({"Cc", "Cf"})
    assert {marked, spelt} <= texts_of(tmp_path / "odd.svg")
    assert {b["name"] for b in facts_of(tmp_path / "odd.pte")["buffers"]} == {marked, control}


def test_a_hundred_methods_and_a_thousand_buffers(tmp_path):
    def bump(first):
        def method(s):
            for number in range(first, first + 10):
                getattr(s, f"b{number}").add_(number + 0.5)

        return method

    builder = multientry.Builder()
    for number in range(1000):
        builder.buffer(f"b{number}", torch.zeros(2))
    for number in range(100):
        builder.method(bump(10 * number), name=f"m{number}")
    builder.export("portable").save(tmp_path / "many.pte")
    done = command("inspect", tmp_path / "many.pte", "--picture", tmp_path / "many.svg")
    assert done.code == 0
    assert done.row("b999")[-2:] == ["m99", "m99, reset_state"]
    assert "many.pte: the 4 longest of 100 methods" in texts_of(tmp_path / "many.svg")


class Stock(nn.Module):
    def __init__(self, wide):
        super().__init__()
        self.wide = wide
        self.layer = nn.Linear(4, 4).requires_grad_(False)
        self.register_buffer("extra", torch.zeros(8))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        if self.wide:
            self.extra.add_(1)
        return self.total.add_(self.layer(x)).cumsum(0)


def stock_file(path, share, names):
    methods = {
        name: torch.export.export(Stock(wide), (torch.ones(4),))
        for name, wide in (("narrow", False), ("wide", True))
    }
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=share),
        emit_mutable_buffer_names=names,
    )
    lowered = to_edge_transform_and_lower(methods, partitioner=[XnnpackPartitioner()])
    path.write_bytes(lowered.to_executorch(config).buffer)
    return path


def test_another_exporters_file_with_state_in_scratch_does_not_line_up(tmp_path):
    path = stock_file(tmp_path / "stock.pte", share=False, names=False)
    done = command("inspect", path, "--picture", tmp_path / "stock.svg")
    assert (done.code, done.err) == (0, "")
    assert "from another exporter" in done.out
    assert "narrow(float32[4]) -> float32[4]" in done.out
    assert done.row("(unnamed)")[-2:] == ["narrow", "narrow"]
    assert "Audit: the methods' state does not line up" in done.out
    assert {"narrow", "wide", "arena 1"} <= texts_of(tmp_path / "stock.svg")
    assert "multientry did not export" in refusal("header", path, "-o", tmp_path / "stock.h")


def test_another_exporters_shared_state_lines_up_until_one_method_moves_it(tmp_path):
    path = stock_file(tmp_path / "stock.pte", share=True, names=True)
    done = command("inspect", path)
    assert done.row("total")[-2:] == ["narrow, wide", "narrow, wide"]
    assert done.out.endswith("the state that the file shows lines up\n")
    assert facts_of(path)["exporter"] == "other"

    draft = Draft(path.read_bytes(), "narrow")
    move(draft.named("total"), 2, offset(Draft(path.read_bytes(), "wide").named("extra")))
    path.write_bytes(draft.bytes())
    done = command("inspect", path)
    assert "does not line up" in done.out
    assert "is state that narrow keeps at byte" in done.out
