import json
import pickle
import random
import shutil

import pytest
import torch
from editing import Draft, sealed
from executorch.exir import to_edge
from session_programs import Notebook, rand, saved
from torch import nn
from torch.testing import assert_close

import multientry
from multientry.sessions.loading import READ_WHOLE
from multientry.state import limits
from multientry.state.checksums import TRAILER_BYTES


@pytest.fixture
def data(notebook_files):
    return notebook_files["shared"].read_bytes()


@pytest.fixture
def refusal(tmp_path, capfd):
    """The error that these bytes get. It must name the file, and be all that the user sees."""

    def refusal(data):
        path = tmp_path / "modèle 1.pte"
        path.write_bytes(data)
        capfd.readouterr()
        with pytest.raises(multientry.Error) as raised:
            multientry.load(path)
        message = str(raised.value)
        assert message.startswith(str(path))
        assert message.isprintable()
        assert capfd.readouterr() == ("", "")
        return message

    return refusal


def test_an_empty_file_is_refused(refusal):
    assert "is empty" in refusal(b"")


@pytest.mark.parametrize("foreign", [b"Some notes.\n" * 9, pickle.dumps([1, 2, 3]), bytes(100)])
def test_a_foreign_file_is_refused(refusal, foreign):
    assert "is not an ExecuTorch program" in refusal(foreign)


def test_a_snapshot_and_a_program_are_not_taken_for_each_other(refusal, notebook_file, tmp_path):
    session = multientry.load(notebook_file)
    session.snapshot().save(tmp_path / "saved")
    assert "is not an ExecuTorch program" in refusal((tmp_path / "saved").read_bytes())
    with pytest.raises(multientry.Error, match=r"\.pte is not a snapshot"):
        session.restore(notebook_file)


def test_a_program_from_another_exporter_is_refused(refusal):
    stock = to_edge(torch.export.export(nn.ReLU(), (rand(2),))).to_executorch()
    assert "that multientry did not export" in refusal(stock.buffer)


def test_a_file_cut_off_anywhere_is_refused(refusal, data):
    for size in [*range(1, 48), *random.Random(0).sample(range(48, len(data)), 50), len(data) - 1]:
        assert "is cut off" in refusal(data[:size])


def test_a_newer_executorch_format_is_refused(refusal, data):
    assert "format ET13, and this runtime reads ET12" in refusal(data[:4] + b"ET13" + data[8:])


def test_a_scrambled_program_is_refused(refusal, data):
    for start in (64, 500, 3000):
        scrambled = data[:start] + b"\xff" * 2000 + data[start + 2000 :]
        assert "damaged" in refusal(sealed(scrambled[:-TRAILER_BYTES]))


def test_a_change_to_any_byte_is_refused(refusal, data):
    chance = random.Random(0)
    places = [*range(64), *chance.sample(range(len(data)), 300), *range(len(data) - 400, len(data))]
    for place in places:
        changed = bytearray(data)
        changed[place] ^= chance.randrange(1, 256)
        refusal(changed)
    assert "does not end with its checksum" in refusal(data + b"\0")


@pytest.mark.parametrize("width", [8, 2100], ids=["read whole", "mapped"])
def test_a_damaged_weight_is_refused_and_spoils_no_intact_file(refusal, tmp_path, width):
    model, x = nn.Linear(width, width), rand(1, width)
    builder = multientry.Builder(model)
    builder.method(model.forward, example=(x,))
    path = saved(builder, tmp_path / "intact.pte")
    data = bytearray(path.read_bytes())
    data[data.index(model.weight[-1].detach().numpy().tobytes()) + 3] ^= 0x40
    assert "does not match its checksum" in refusal(data)
    assert_close(multientry.load(path).forward(x), model(x))


def test_what_is_not_a_file_is_refused(tmp_path):
    for path, cause in [(tmp_path, "not a regular"), (tmp_path / "x", "No such"), (3, "not a int")]:
        with pytest.raises(multientry.Error, match=cause):
            multientry.load(path)


def method(manifest, name="append"):
    return next(each for each in manifest["methods"] if each["name"] == name)


def parameter(manifest):
    return method(manifest)["signature"]["parameters"][0]


def nest(manifest):
    for _ in range(limits.NESTING + 1):
        group = {"kind": "group", "type": "list", "items": [parameter(manifest)["spec"]]}
        parameter(manifest)["spec"] = group


def enlarge(manifest):
    manifest["blocks"][:0] = [{"name": "x", "dtype": "int64", "shape": [2**30], "offset": 0}] * 3


EDITS = {
    "newer": (lambda m: m.update(version=4, methods=None), "format version 4, which is newer"),
    "no version": (lambda m: m.pop("version"), "its manifest cannot be read"),
    "no blocks": (lambda m: m.update(blocks=None), "its manifest cannot be read"),
    "methods": (lambda m: m.update(methods=[{}] * 2000), "methods, and the limit is 1,000"),
    "buffers": (lambda m: m.update(buffers=[{}] * 10_001), "buffers, and the limit is 10,000"),
    "nesting": (nest, "levels of nesting, and the limit is 32"),
    "state size": (enlarge, "bytes of state, and the limit is 17,179,869,184"),
    "dtype": (lambda m: m["blocks"][0].update(dtype="load"), "'load' is not a dtype"),
    "outside": (lambda m: m["buffers"][0].update(start=99), "does not lie in a block"),
    "other block": (lambda m: m["blocks"][0].update(shape=[999]), "is not as the manifest desc"),
    "lost block": (lambda m: m["blocks"][0].update(name="x"), "has no state named 'x'"),
    "lost method": (lambda m: method(m).update(name="x"), "the file has no method 'x'"),
    "escape": (lambda m: method(m).update(name="\x1b[2J"), r"'\x1b[2J'"),
    "code": (lambda m: parameter(m).update(name="x=print(1)"), "not a valid parameter name"),
    "arity": (lambda m: method(m)["signature"].update(parameters=[]), "append is not as the"),
}


@pytest.mark.parametrize(("edit", "cause"), EDITS.values(), ids=EDITS)
def test_a_manifest_that_is_wrong_or_past_a_limit_is_refused(refusal, data, edit, cause):
    draft = Draft(data, "append")
    draft.edit_manifest(edit)
    assert cause in refusal(draft.bytes())


@pytest.mark.parametrize(
    "text", ["", "[" * 100_000, json.dumps([1])], ids=["empty", "deep", "list"]
)
def test_a_manifest_that_is_not_one_is_refused(refusal, data, text):
    draft = Draft(data, "multientry_manifest")
    draft.value(draft.plan.outputs[0]).string_val = text
    assert "is damaged: its manifest" in refusal(draft.bytes())


def test_state_past_the_limit_is_refused_before_it_is_allocated(refusal, data):
    draft = Draft(data, "reset_state")
    draft.plan.non_const_buffer_sizes[2] = 2**50
    assert "needs more memory than is free" in refusal(draft.bytes())
    draft.edit_manifest(enlarge)
    assert "bytes of state, and the limit is" in refusal(draft.bytes())


def test_a_missing_kernel_is_named(refusal, data):
    draft = Draft(data, "append")
    draft.plan.operators[0].name = "mine::rotate"
    assert "needs a kernel for mine::rotate" in refusal(draft.bytes())


def test_a_missing_backend_is_named(refusal, data):
    draft = Draft(data, "append")
    draft.plan.delegates[0].id = "PhoneBackend"
    assert "needs the backend PhoneBackend" in refusal(draft.bytes())


def test_text_from_a_file_stays_text_in_help(data, tmp_path):
    draft = Draft(data, "append")
    draft.edit_manifest(lambda manifest: method(manifest).update(doc="\x1b[2Jgone"))
    (tmp_path / "doc.pte").write_bytes(draft.bytes())
    assert multientry.load(tmp_path / "doc.pte").append.__doc__ == r"\x1b[2Jgone"


@pytest.mark.parametrize("width", [4, 2100], ids=["read whole", "mapped"])
def test_a_session_outlives_its_file(tmp_path, state, width):
    model, x, path = nn.Linear(width, width), rand(1, width), tmp_path / "linear.pte"
    builder = multientry.Builder(model)
    builder.method(model.forward, example=(x,))
    session = multientry.load(saved(builder, path, state=state))
    assert (path.stat().st_size > READ_WHOLE) == (width > 4)
    saved(Notebook().builder(), path, state=state)
    assert multientry.load(path).peek().tolist() == [0, 1, 2, 3]
    path.unlink()
    assert_close(session.fork().forward(x), model(x))


@pytest.mark.parametrize("width", [4, 2100], ids=["read whole", "mapped"])
def test_a_session_never_computes_with_a_file_that_was_copied_over_its_own(tmp_path, width):
    models, x, path = (
        [nn.Embedding(width, width) for _ in "ab"],
        torch.tensor(1),
        tmp_path / "m.pte",
    )
    for name, model in zip("ab", models, strict=True):
        builder = multientry.Builder(model)
        builder.method(model.forward, example=(x,))
        saved(builder, tmp_path / name)
    session = multientry.load(shutil.copyfile(tmp_path / "a", path))
    for replacement in ((tmp_path / "b").read_bytes(), b"short"):
        path.write_bytes(replacement)
        session.snapshot()
        for use in (lambda: session.forward(x), lambda: session.fork().forward(x)):
            if width == 4:
                assert_close(use(), models[0](x))
                continue
            with pytest.raises(multientry.Error, match="was overwritten after it was loaded"):
                use()
    shutil.copyfile(tmp_path / "a", path)
    assert_close(session.forward(x), models[0](x))


def test_programs_whose_weights_have_the_same_bytes_keep_their_own(tmp_path):
    """XNNPACK's cache of packed weights serves the whole process."""
    sessions = []
    for rows, columns in [(4, 8), (8, 4)]:
        model = nn.Linear(columns, rows, bias=False)
        model.weight.data = rand(32).view(rows, columns)
        builder, x = multientry.Builder(model), rand(2, columns)
        builder.method(model.forward, example=(x,))
        sessions.append(multientry.load(saved(builder, tmp_path / f"{rows}.pte")))
        assert_close(sessions[-1].forward(x), model(x))
