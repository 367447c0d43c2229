import pickle
import re

import numpy as np
import pytest
import torch
from session_programs import Pair, Signatures, rand, saved
from torch.export import Dim
from torch.testing import assert_close

import multientry

IMAGE = rand(2, 3, 4, 5)
V = rand(2)
BATCH = {"x": V, "more": [V * 2, V * 3]}


@pytest.fixture
def session(signatures_file):
    return multientry.load(signatures_file)


def read_only(array):
    array.flags.writeable = False
    return array


REFUSED = {
    "too many": (("image", IMAGE, IMAGE), r"image takes 1 argument by position, not 2.*image\(x:"),
    "too few": (("image",), r"Argument x of image is missing.*float32\[2, 3, 4, 5\]"),
    "dtype": (("image", IMAGE.double()), r"x of image is float64\[2, 3, 4, 5\]\. Pass float32\["),
    "rank": (("image", IMAGE[0]), r"x of image is float32\[3, 4, 5\]\. Pass float32\[2, 3, 4, 5\]"),
    "fixed size": (("image", IMAGE[:1]), r"x of image is float32\[1, 3, 4, 5\]\. Pass float32\[2,"),
    "list": (("image", IMAGE.tolist()), r"x of image is a list of 2\. Pass float32"),
    "none": (("image", None), r"x of image is None\. Pass float32"),
    "device": (("image", IMAGE.to("meta")), "x of image is a tensor on meta, not on the CPU"),
    "sparse": (("image", IMAGE.to_sparse()), "x of image is a sparse or nested tensor"),
    "text array": (("image", np.array(["a"])), "x of image is an array of dtype <U1"),
    "minimum": (("tied", rand(1, 2), rand(1), V), r"x of tied is float32\[1, 2\].*n=2\.\.6, 2\]"),
    "maximum": (("tied", rand(7, 2), rand(7), V), r"x of tied is float32\[7, 2\].*n=2\.\.6, 2\]"),
    "disagreement": (
        ("tied", rand(3, 2), rand(4), rand(4)),
        "y of tied has size 4 in dimension 0. Pass size 3, to agree with size 3 .* of x",
    ),
    "multiple": (("tied", rand(3, 2), rand(3), rand(5)), r"pairs of tied has size 5 .* form 2\*k"),
    "keys": (("nested", {"x": V}, Pair(V, V)), r"batch of nested is a dict with keys \['x'\]"),
    "length": (
        ("nested", {"x": V, "more": [V]}, Pair(V, V)),
        r"batch\['more'\] of nested is a list of 1\. Pass \[float32\[2\], float32\[2\]\]",
    ),
    "field": (("nested", BATCH, Pair(V, V.long())), r"bounds\.high of nested is int64\[2\]"),
    "float for int": (("numbers", V, 1.5), r"count of numbers is 1\.5\. Pass int"),
    "bool for int": (("numbers", V, True), r"count of numbers is True\. Pass int"),
    "huge int": (("numbers", V, 2**63), "count of numbers is .* fits in 64 bits"),
    "variadic": (("variadic", V, V), "rest of variadic is a tuple of 1"),
    "expanded target": (
        ("accumulate", torch.zeros(3).expand(2, 3), rand(2, 3)),
        "accumulate writes to its argument into, which is read-only or repeats elements",
    ),
    "read-only target": (
        ("accumulate", read_only(np.zeros((2, 3), "float32")), rand(2, 3)),
        "accumulate writes to its argument into, which is read-only",
    ),
    "overlap": (
        ("accumulate", IMAGE[0, 0, :2, :3], IMAGE[0, 0, 1:3, :3]),
        "into, which shares memory with x",
    ),
}


@pytest.mark.parametrize(("call", "message"), REFUSED.values(), ids=REFUSED)
def test_a_call_that_does_not_fit_is_refused_before_it_runs(session, call, message):
    with pytest.raises(multientry.Error, match=message):
        session.call(*call)
    assert session.state["calls"] == 0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mode": "mean"}, "mode of numbers is 'mean'. It was fixed at 'sum' at export"),
        ({"size": 1}, "numbers takes no keyword 'size'"),
        ({"count": 1}, "Argument count of numbers was passed twice"),
    ],
)
def test_a_keyword_that_does_not_fit_is_refused(session, keywords, message):
    with pytest.raises(multientry.Error, match=re.escape(message)):
        session.numbers(V, 1, **keywords)


@pytest.mark.parametrize("size", [2, 6])
def test_both_ends_of_a_dynamic_range_are_taken(session, size):
    args = rand(size, 2), rand(size), rand(size + 2)
    assert_close(session.tied(*args), Signatures().tied(*args))


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((V, 7), {}),
        ((V, -1, 2), {}),
        ((V, np.int32(2), np.float32(0.25)), {}),
        ((), {"scale": -1.5, "count": 0, "x": V, "mode": "sum"}),
    ],
)
def test_positions_keywords_and_defaults_work_as_in_python(session, args, kwargs):
    assert_close(session.numbers(*args, **kwargs), Signatures().numbers(*args, **kwargs))


def test_variadic_arguments_work_as_in_python(session):
    assert_close(session.variadic(V, V * 2, V * 5), Signatures().variadic(V, V * 2, V * 5))


def test_results_keep_their_structure(session):
    result = session.nested(dict(reversed(BATCH.items())), Pair(V, -V))
    expected = Signatures().nested(BATCH, Pair(V, -V))
    assert list(result) == ["pair", "rest"]
    assert result["rest"] == expected["rest"]
    for pair in (result["pair"], pickle.loads(pickle.dumps(result["pair"]))):
        assert_close((pair.low, pair.high), tuple(expected["pair"]))
        assert_close(pair._asdict(), expected["pair"]._asdict())


def test_a_constant_is_a_method(session):
    assert session.limits() == {"rows": 8, "name": "café"}


FORMS = {
    "transposed": lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "stepped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "offset": lambda x: torch.cat([x, x])[2:],
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "requires grad": lambda x: x.clone().requires_grad_(),
    "parameter": torch.nn.Parameter,
    "lazily negated": lambda x: torch._neg_view(-x),
    "array": lambda x: x.numpy(),
    "fortran array": lambda x: np.asfortranarray(x.numpy()),
    "reversed array": lambda x: x.flip(0).numpy()[::-1],
    "big-endian array": lambda x: x.numpy().astype(">f4"),
    "read-only array": lambda x: read_only(x.numpy()),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_layout_works_as_the_dense_tensor_does(session, form):
    assert_close(session.image(form(IMAGE.clone())), Signatures().image(IMAGE))


def test_an_expanded_tensor_works_as_the_dense_tensor_does(session):
    expanded = IMAGE[:1].expand(2, 3, 4, 5)
    assert_close(session.image(expanded), Signatures().image(expanded))


def test_a_size_of_one_may_have_any_stride(tmp_path):
    builder = multientry.Builder()
    shapes = ({0: Dim("n", min=0, max=4)},)
    builder.method(lambda s, x: x + 1, example=(rand(2, 1, 3),), dynamic_shapes=shapes, name="f")
    session = multientry.load(saved(builder, tmp_path / "f.pte"))
    for x in (rand(1, 2, 3).transpose(0, 1), *(rand(3, 1, n).permute(2, 1, 0) for n in (0, 1))):
        assert_close(session.f(x), x + 1)


@pytest.mark.parametrize(
    "part",
    [
        lambda whole: whole.view(-1)[6:12].view(2, 3),
        lambda whole: whole[::2, 1:],
        lambda whole: whole.T[:2, :3],
    ],
    ids=["dense", "stepped", "transposed"],
)
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: x.numpy()], ids=["tensor", "array"])
def test_a_write_to_an_argument_lands_in_the_callers_memory(session, part, wrap):
    ours, theirs = rand(4, 4), rand(4, 4)
    session.accumulate(wrap(part(ours)), rand(2, 3))
    Signatures().accumulate(part(theirs), rand(2, 3))
    assert_close(ours, theirs)


def test_interleaved_arguments_do_not_count_as_sharing_memory(session):
    ours, theirs = rand(2, 6), rand(2, 6)
    session.accumulate(ours[:, ::2], ours[:, 1::2])
    Signatures().accumulate(theirs[:, ::2], theirs[:, 1::2])
    assert_close(ours, theirs)


def test_autograd_notices_a_write_to_a_tensor_that_it_saved(session):
    weight, x = rand(2, 3).requires_grad_(), rand(2, 3)
    loss = (weight * x).sum()
    session.accumulate(x, rand(2, 3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
