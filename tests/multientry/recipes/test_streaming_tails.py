"""Models that change the rate or look ahead, whose last frames come from `flush`."""

import itertools

import pytest
import stream_models as models
import torch
from stream_generator import generated
from stream_models import Causal, Function, closed, encodec, mimi
from torch import nn
from torch.nn import functional as F

import multientry
from multientry import recipes

SIZES = [1, 1, 2, 9, 3, 1, 16, 5]


def attention_by_hand(x, project):
    frames = x.shape[1]
    query, key, value = project(x).view(1, frames, 3, 2, 2).permute(2, 0, 3, 1, 4)
    distance = (torch.arange(frames)[:, None] - torch.arange(frames)).abs()
    scores = (query @ key.mT - distance / 8).masked_fill(closed(frames, 4, 2), -1e9)
    return (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)


def hifi_gan():
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    config = SpeechT5HifiGanConfig(
        model_in_dim=3,
        upsample_initial_channel=4,
        upsample_rates=[4],
        upsample_kernel_sizes=[8],
        resblock_kernel_sizes=[3, 5],
        resblock_dilation_sizes=[[3], [1]],
    )
    return models.randomised(SpeechT5HifiGan(config))


def shuffled(x, conv):
    patches = conv(x.repeat_interleave(2, -1)).view(1, 2, 3, -1)
    return patches.transpose(2, 3).reshape(1, 2, -1).unfold(2, 4, 2).amax(-1).diff()


# Each is a model, the shape of one frame of its input, and the time axes of input and output.
MODELS = {
    "centred": (
        lambda: nn.Sequential(
            nn.Conv1d(2, 2, 4, padding="same", dilation=3),
            nn.Conv1d(2, 2, 5, padding=2, padding_mode="reflect"),
            nn.MaxPool1d(3, 2, 1, ceil_mode=True),
        ),
        (1, 2, 1), 2, 2,
    ),
    "upsampled": (
        lambda: nn.Sequential(
            nn.ConvTranspose1d(2, 4, 5, 3, 1, output_padding=2, groups=2),
            nn.Upsample(scale_factor=2, mode="linear"),
            Function(shuffled, Causal(4, 6, 3, stride=5)),
        ),
        (1, 2, 1), 2, 2,
    ),
    "attention by hand": (lambda: Function(attention_by_hand, nn.Linear(3, 12)), (1, 1, 3), 1, 1),
    "transformer layer": (
        lambda: Function(
            lambda x, layer: layer(x, closed(x.shape[1], 5)),
            nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        ),
        (2, 1, 4), 1, 1,
    ),
    "separator": (models.TasNet, (1, 1, 1), 2, 2),
    "denoiser": (models.SpectralDenoiser, (1, 1), 1, 1),
    "folding head": (models.FoldingHead, (1, 2, 1), 2, 1),
    "hifi-gan": (hifi_gan, (1, 1, 3), 1, 1),
    "encodec": (
        lambda: Function(lambda x, m: m.decoder(m.encoder(x)), encodec(upsampling_ratios=[3])),
        (1, 1, 1), 2, 2,
    ),
    "mimi": (lambda: Function(lambda x, m: m(x).audio_values, mimi()), (1, 1, 1), 2, 2),
}  # fmt: skip


def exported(model, folder, frame=(1, 2, 1), axis=2):
    builder = recipes.streaming(model, chunk=max(SIZES), example=torch.zeros(frame), time_dim=axis)
    builder.export().save(folder / "stream.pte")
    return multientry.load(folder / "stream.pte")


def streamed(session, signal, axis=2, output_axis=2):
    ends = itertools.accumulate(itertools.cycle(SIZES))
    cuts = list(itertools.takewhile(lambda end: end < signal.shape[axis], ends))
    pieces = [session.step(piece) for piece in signal.tensor_split(cuts, axis)]
    return torch.cat([*pieces, session.flush()], output_axis)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_steps_and_flush_give_the_whole_signals_result(name, tmp_path):
    make, frame, axis, output_axis = MODELS[name]
    torch.manual_seed(0)
    model = make().eval()
    session = exported(model, tmp_path, frame, axis)
    for length in (72, 10, 131):
        signal = torch.randn(*frame[:axis], length, *frame[axis + 1 :])
        torch.testing.assert_close(streamed(session, signal, axis, output_axis), model(signal))
    assert session.flush().shape[output_axis] == 0


@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_generated_stacks_of_layers_stream(seed, tmp_path):
    model = generated(seed)
    session = exported(model, tmp_path)
    for length in range(60, 66):
        signal = torch.randn(1, 2, length)
        torch.testing.assert_close(streamed(session, signal), model(signal))


@pytest.mark.parametrize(
    ("model", "latency"),
    [
        (Causal(2, 2, 4, stride=2), 0),
        (nn.Conv1d(2, 2, 7, padding=3), 3),
        (nn.Sequential(nn.AvgPool1d(4), nn.Conv1d(2, 2, 3, padding=1)), 4),
        (nn.ConvTranspose1d(2, 2, 8, stride=4), 1),
    ],
)
def test_latency_is_the_wait_for_all_that_the_signal_so_far_would_give(model, latency, tmp_path):
    session, signal = exported(model, tmp_path), torch.randn(1, 2, 30)
    assert session.latency() == latency
    returned = [0, *itertools.accumulate(session.step(x).shape[2] for x in signal.split(1, 2))]

    def is_enough(wait):
        return all(returned[n + wait] >= model(signal[..., :n]).shape[2] for n in range(4, 24))

    assert is_enough(latency) and (latency == 0 or not is_enough(latency - 1))


@torch.no_grad()
def test_a_length_that_the_model_rejects_is_not_flushed_and_the_signal_can_go_on(tmp_path):
    layers = nn.Conv1d(2, 2, 5, 4, 2, padding_mode="reflect"), nn.Upsample(scale_factor=4)
    model = Function(lambda x, down, up: x + up(down(x)), *layers)
    session, signal = exported(model, tmp_path), torch.randn(1, 2, 12)
    pieces = []
    for piece, message in ((signal[..., :2], "at least 3 frames"), (signal[..., 2:7], "length")):
        pieces.append(session.step(piece))
        with pytest.raises(multientry.Error, match=message):
            session.flush()
    pieces += [session.step(signal[..., 7:]), session.flush()]
    torch.testing.assert_close(torch.cat(pieces, 2), model(signal))


def test_a_table_of_positions_is_read_to_its_end_and_no_further(tmp_path):
    table = torch.randn(1, 2, 200)
    model = Function(lambda x: F.avg_pool1d(x, 3, 1, 1) + table[..., : x.shape[-1]])
    session, signal = exported(model, tmp_path), torch.randn(1, 2, 200)
    pieces = [session.step(piece) for piece in signal.split(16, 2)]
    with pytest.raises(multientry.Error, match="ends after 200"):
        session.step(signal[..., :2])
    torch.testing.assert_close(torch.cat([*pieces, session.flush()], 2), model(signal))


def test_the_file_matches_its_builder_with_state_kept_by_the_caller(tmp_path):
    builder = recipes.streaming(nn.ConvTranspose1d(2, 2, 5, 2, 1), chunk=4)
    builder.export(backend="portable", state="caller").save(tmp_path / "stream.pte")
    multientry.verify(builder, tmp_path / "stream.pte")
