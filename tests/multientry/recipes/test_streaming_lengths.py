"""Models that treat some length or position otherwise than the short signals of the trials."""

import math

import numpy as np
import pytest
import torch
from stream_models import Causal, Function, closed, encodec
from torch import nn
from torch.nn import functional as F

import multientry
from multientry import recipes

FAR = 50_000


def frames(x):
    return x.shape[-1]


def positions(x):
    return torch.arange(frames(x))


def builder_for(function, *layers, chunk=16):
    model = nn.Sequential(Causal(2, 2, 2), Function(function, *layers))
    return model, recipes.streaming(model, chunk=chunk)


def attend(x, is_closed):
    return F.scaled_dot_product_attention(x.mT, x.mT, x.mT, ~is_closed).mT


def muted(x, index):
    x[..., index] = 0
    return x


def in_blocks(x):
    return torch.cat([x[..., at : at + FAR].cumsum(-1) for at in range(0, frames(x), FAR)], -1)


def with_sinks(x):
    mask = closed(frames(x), 3)
    mask[:, FAR:].fill_(False)
    return attend(x, mask)


def distances(x):
    return positions(x)[:, None] - positions(x)


DIFFERENT = {
    "a branch": lambda x: x * 2 if frames(x) > FAR else x,
    "a branch that quiet signals hide": lambda x: x.clamp(max=50) if x.size(2) > FAR else x,
    "a constant that quiet signals hide": lambda x: x.clamp(max=50 if x.numel() > FAR else 60),
    "one length": lambda x: -x if frames(x) == 12_345 else x,
    "one short length": lambda x: x * (2 if frames(x) == 23 else 1),
    "short lengths": lambda x: x.clamp(max=50) if frames(x) < 9 else x,
    "a remainder": lambda x: x + (frames(x) % 1000 == 999),
    "len": lambda x: x * 2 if len(x[0, 0]) > FAR else x,
    "seconds": lambda x: x * 2 if frames(x) / 16_000 > 3.1 else x,
    "a quotient": lambda x: x * (1 + frames(x) // FAR),
    "int": lambda x: x * (1 + int(frames(x) / FAR)),
    "a logarithm": lambda x: x * max(1, math.log(frames(x), FAR)),
    "numpy": lambda x: x * float(np.ceil(frames(x) / FAR)),
    "late padding": lambda x: F.pad(x, (frames(x) // FAR, 0)),
    "a cut to a limit": lambda x: x[..., : min(frames(x), FAR)],
    "the last frames": lambda x: x[..., -FAR:],
    "a late write": lambda x: muted(x, slice(FAR, None)),
    "split": lambda x: torch.cat([part.cumsum(-1) for part in x.split(FAR, -1)], -1),
    "a loop over blocks": in_blocks,
    "a norm with a floor": lambda x: F.normalize(x, dim=-1, eps=100),
    "a norm with a ceiling": lambda x: x.renorm(2, 1, 100),
    "a triangle": lambda x: x.tril(FAR),
    "item": lambda x: x * 2 if positions(x).max().item() > FAR else x,
    "the last position": lambda x: x * (1 + (positions(x)[-1] > FAR)),
    "any": lambda x: x * 2 if (positions(x) > FAR).any() else x,
    "a sum of sines": lambda x: x * 2 if (positions(x) / FAR).sin().sum() > 1000 else x,
    "the length as a tensor": lambda x: x * torch.tensor(frames(x)).div(FAR).ceil(),
    "a count": lambda x: x * (1 + len(positions(x)[positions(x) > FAR])),
    "a count of loud samples": lambda x: x * (1 + (x > 50).nonzero().shape[0]),
    "allclose": lambda x: x if torch.allclose(x, x.clamp(max=50)) else -x,
    "attention in blocks": lambda x: attend(
        x, closed(frames(x), 3) | (positions(x)[:, None] // FAR != positions(x) // FAR)
    ),
    "a far echo": lambda x: attend(x, closed(frames(x), 3) & (distances(x) != FAR)),
    "a write to a mask's view": with_sinks,
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_a_model_that_depends_on_the_length_is_refused_at_its_line(name):
    with pytest.raises(multientry.Error, match=r"(?s)cannot stream.*test_streaming_lengths.py:\d+"):
        builder_for(DIFFERENT[name])


def checked(x):
    assert frames(x) > 0 and x.shape[1:] == (2, frames(x)), f"Bad shape {x.shape}"
    return x


TABLE = closed(300, 3)
ALIKE = {
    "both sides alike": lambda x: x * (2 if frames(x) > 300 else 2.0 and 2),
    "checks": checked,
    "int and ceil": lambda x: F.pad(x, (0, int(math.ceil(frames(x) / 4)) * 4 - frames(x))),  # noqa: RUF046
    "len": lambda x: x + torch.arange(len(x[0, 0])).sin(),
    "one block": lambda x: torch.cat([x[..., i : i + frames(x)] for i in range(0, 1, frames(x))]),
    "late positions": lambda x: x * (positions(x) < 100) + positions(x) % 70,
    "an unused loss": lambda x: (x, (x.sum() / math.prod(x.shape[:2])).detach())[0],
    "triangles": lambda x: attend(x, ~torch.ones(frames(x), frames(x)).tril().triu(-3).bool()),
    "a mask made ahead": lambda x: attend(x, TABLE[: frames(x), : frames(x)]),
}


@pytest.mark.parametrize("name", ALIKE)
@torch.no_grad()
def test_a_harmless_use_of_the_length_streams(name):
    model, builder = builder_for(ALIKE[name], chunk=64)
    stream, signal = builder._declarations.model, torch.randn(1, 2, 290)
    pieces = [stream.step(piece) for piece in signal.split(64, 2)]
    torch.testing.assert_close(torch.cat([*pieces, stream.flush()], 2), model(signal))


def test_a_whole_codec_that_loops_over_one_chunk_streams():
    model = Function(lambda x, m: m(x).audio_values, encodec(upsampling_ratios=[3]))
    recipes.streaming(model, example=torch.zeros(1, 1, 1), time_dim=2)


def bounded(x):
    if frames(x) > 400:
        raise ValueError("Too long.")
    return x


@torch.no_grad()
def test_a_step_past_the_longest_signal_that_the_model_takes_is_refused(tmp_path):
    model, builder = builder_for(bounded, chunk=400)
    builder.export().save(tmp_path / "stream.pte")
    session, signal = multientry.load(tmp_path / "stream.pte"), torch.randn(1, 2, 400)
    first = session.step(signal[..., :399])
    with pytest.raises(multientry.Error, match="up to 400 frames"):
        session.step(signal[..., :2])
    torch.testing.assert_close(
        torch.cat([first, session.step(signal[..., 399:])], 2), model(signal)
    )


def test_a_branch_too_far_to_try_is_a_limit_that_the_file_checks(tmp_path):
    with pytest.warns(UserWarning, match="up to 1,000,000,000 frames.*test_streaming_lengths"):
        _, builder = builder_for(lambda x: x * 2 if frames(x) > 10**9 else x)
    builder.export().save(tmp_path / "stream.pte")
    session = multientry.load(tmp_path / "stream.pte")
    session.state["seen"] = torch.tensor(10**9 - 2)
    session.step(torch.ones(1, 2, 2))
    with pytest.raises(multientry.Error, match="up to 1,000,000,000 frames"):
        session.step(torch.ones(1, 2, 1))
