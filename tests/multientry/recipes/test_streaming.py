import copy
from pathlib import Path

import pytest
import torch
from stream_models import Causal, Function, closed
from torch import nn
from torch.nn import functional as F

import multientry
from multientry import recipes

SIZES = [1, 1, 1, 2, 9, 3, 1, 16, 5, 1, 1, 7, 16, 4]


def gated(x, conv, mix):
    signal, gate = conv(x).chunk(2, dim=1)
    return x + mix(torch.tanh(signal) * torch.sigmoid(gate))


def codec(x, down, norm, lstm, head):
    batch, _, _ = x.shape
    frames = norm(down(x).transpose(1, 2))
    frames, state = lstm(frames)
    return head(frames.reshape(batch, frames.shape[1], -1)), state


def trained_norm(channels):
    norm = nn.BatchNorm1d(channels)
    norm(torch.randn(4, channels, 9) * 2 + 1)
    return norm


# Each is a model, the shape of one frame of its input, and the time axes of input and output.
CHANNELS_FIRST = ((1, 2, 1), 2, 2)
MODELS = {
    "lstm": (lambda: nn.LSTM(3, 5, num_layers=2, dropout=0.5), (1, 1, 3), 0, 0),
    "gru": (lambda: nn.GRU(3, 5, batch_first=True), (1, 1, 3), 1, 1),
    "dilated": (
        lambda: nn.Sequential(
            nn.ReLU(inplace=True),
            nn.ConstantPad1d((2, 0), 0.5),
            nn.Conv1d(2, 4, 3),
            trained_norm(4),
            nn.Dropout(),
            Function(gated, Causal(4, 8, 3, dilation=4), nn.Conv1d(4, 4, 1)),
        ),
        *CHANNELS_FIRST,
    ),
    "strided": (
        lambda: nn.Sequential(
            Causal(2, 4, 4, stride=2), nn.ELU(), Causal(4, 4, 3, stride=3, dilation=2, groups=2)
        ),
        *CHANNELS_FIRST,
    ),
    "unpadded": (
        lambda: nn.Sequential(
            Function(lambda x, conv: conv(x) + x[..., 4:], nn.Conv1d(2, 2, 3, dilation=2)),
            nn.Conv1d(2, 3, 2, stride=3),
            nn.AvgPool1d(2),
        ),
        *CHANNELS_FIRST,
    ),
    "chomped": (
        lambda: Function(
            lambda x, a, b: b(a(x)[:, :, :-4].contiguous().relu_())[..., : x.size(-1)] + x,
            nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3, padding=4, dilation=2)),
            nn.Conv1d(3, 2, 2, padding=1),
        ),
        *CHANNELS_FIRST,
    ),
    "delayed": (
        lambda: Function(
            lambda x, conv: conv(F.pad(x - F.pad(x, (3, 0))[..., :-3], (2, 0), mode="replicate")),
            nn.Conv1d(2, 2, 3),
        ),
        *CHANNELS_FIRST,
    ),
    "recurrent after a stride": (
        lambda: Function(
            codec,
            Causal(2, 4, 5, stride=4),
            nn.LayerNorm(4),
            nn.LSTM(4, 6, batch_first=True),
            nn.Linear(6, 2),
        ),
        (1, 2, 1),
        2,
        1,
    ),
}


def exported(model, folder, **options):
    builder = recipes.streaming(model, chunk=max(SIZES), **options)
    builder.export().save(folder / "stream.pte")
    return multientry.load(folder / "stream.pte")


@torch.no_grad()
def assert_streams(session, model, signal, axis, output_axis):
    expected = copy.deepcopy(model).eval()(signal.clone())
    expected = expected[0] if isinstance(expected, tuple) else expected
    for sizes in (SIZES, SIZES[::-1]):
        pieces = [session.step(piece) for piece in signal.split(sizes, axis)]
        torch.testing.assert_close(torch.cat(pieces, output_axis), expected)
        session.reset()


@pytest.mark.parametrize("name", MODELS)
def test_chunks_of_any_length_give_the_whole_signals_result(name, tmp_path):
    make, frame, axis, output_axis = MODELS[name]
    torch.manual_seed(0)
    model = make()
    signal = torch.randn(*frame[:axis], sum(SIZES), *frame[axis + 1 :])
    before = signal.clone()
    assert_streams(exported(model, tmp_path), model, signal, axis, output_axis)
    assert model.training and torch.equal(signal, before)


def test_an_example_gives_the_batch_and_the_layout(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.ZeroPad2d((1, 1, 2, 0)), nn.Conv2d(1, 2, 3, stride=(2, 1)))
    session = exported(model, tmp_path, example=torch.zeros(2, 1, 1, 5), time_dim=2)
    assert_streams(session, model, torch.randn(2, 1, sum(SIZES), 5), 2, 2)


def test_a_chunk_too_short_for_a_frame_gives_none_and_the_file_matches_its_builder(tmp_path):
    builder = recipes.streaming(nn.Conv1d(1, 2, 4, stride=4), chunk=6)
    builder.export().save(tmp_path / "stream.pte")
    session = multientry.load(tmp_path / "stream.pte")
    assert session.step(torch.ones(1, 1, 2)).shape == session.flush().shape == (1, 2, 0)
    assert session.step(torch.ones(1, 1, 3)).shape == (1, 2, 0)
    assert session.step(torch.ones(1, 1, 6)).shape == (1, 2, 2)
    multientry.verify(builder, tmp_path / "stream.pte")


def test_a_snapshot_of_format_version_1_restores_into_a_new_export(tmp_path):
    """The snapshot was taken by the release, after 21 frames of this signal."""
    model, signal = released_model()
    session = exported(model, tmp_path)
    session.restore(Path(__file__).with_name("stream_version_1.safetensors"))
    rest = torch.cat([session.step(piece) for piece in signal[..., 21:].split(16, 2)], 1)
    torch.testing.assert_close(rest, model(signal)[0][:, -rest.shape[1] :])
    assert rest.shape[1] == 4


def released_model():
    chomped = Function(
        lambda x, conv: conv(x).relu()[..., :-2] + torch.zeros_like(x),
        nn.Conv1d(2, 2, 3, padding=2),
    )
    names = ("delayed", "unpadded", "recurrent after a stride")
    first, second, last = (MODELS[name][0]() for name in names)
    model = nn.Sequential(chomped, first, second[0], last).requires_grad_(False)
    for weight in model.parameters():
        weight.copy_((torch.arange(weight.numel()) * 7 % 11 - 4).view(weight.shape) / 16)
    return model, (torch.arange(74) * 5 % 13 - 6).view(1, 2, 37) / 4


FIRST = torch.tensor([0])


def attend(x, mask):
    return F.scaled_dot_product_attention(x.mT, x.mT, x.mT, None if mask is None else ~mask).mT


def by_frame(x, cell):
    states = [torch.zeros(1, 2)]
    for frame in x.unbind(-1):
        states.append(cell(frame, states[-1]))
    return torch.stack(states[1:], -1)


@pytest.mark.parametrize(
    ("refused", "remedy", "mended"),
    [
        (nn.CircularPad1d(1), "'reflect'", nn.ReflectionPad1d(1)),
        (nn.GroupNorm(1, 2), "cumsum", Function(lambda x: x / x.square().cumsum(-1).sqrt())),
        (nn.AvgPool1d(2, ceil_mode=True), "ceil_mode=False", nn.AvgPool1d(2)),
        (nn.Upsample(scale_factor=1.5), "whole factor", nn.Upsample(scale_factor=2)),
        (
            nn.Upsample(scale_factor=2, mode="linear", align_corners=True),
            "without align_corners",
            nn.Upsample(scale_factor=2, mode="linear"),
        ),
        (
            Function(lambda x: attend(x, None)),
            "window around each frame",
            Function(lambda x: attend(x, closed(x.shape[-1], 100))),
        ),
        (
            Function(by_frame, nn.GRUCell(2, 2)),
            "nn.GRU",
            Function(lambda x, gru: gru(x.mT)[0].mT, nn.GRU(2, 2, batch_first=True)),
        ),
    ],
)
def test_a_refusals_remedy_works(refused, remedy, mended):
    options = {"example": torch.zeros(1, 2, 1), "time_dim": 2}
    with pytest.raises(multientry.Error) as caught:
        recipes.streaming(refused, **options)
    assert remedy in caught.value.remedy
    recipes.streaming(mended, **options)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        return x + self.calls.add_(1)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.CircularPad1d((1, 0)), r"Layer 1 \(CircularPad1d\).*end before its start"),
        (nn.GroupNorm(1, 2), r"Layer 1 \(GroupNorm\).*mixes frames"),
        (nn.BatchNorm1d(2, track_running_stats=False), r"Layer 1 \(BatchNorm1d\)"),
        (nn.Softmax(dim=-1), r"Layer 1 \(Softmax\).*mixes frames"),
        (nn.AdaptiveAvgPool1d(1), r"Layer 1 \(AdaptiveAvgPool1d\)"),
        (Function(lambda x: F.interpolate(x, x.shape[-1] // 2, mode="linear")), "mixes frames"),
        (
            Function(lambda x: x * torch.linspace(0, 1, x.shape[-1])),
            "frames depend on",
        ),
        (Function(lambda x: x + torch.rand(x.shape)), "random"),
        (Function(lambda x: x.mT @ x), "pairs each frame"),
        (Function(lambda x: x.flatten()), "joined to an earlier axis"),
        (Function(lambda x: attend(x, closed(x.shape[-1], 2).index_fill(1, FIRST, 0))), "distance"),
        (Function(lambda x: x.flip(-1)), "flip mixes frames"),
        (Function(lambda x: x / x.shape[-1]), "mixes frames"),
        (Function(lambda x: x[..., :100_000]), "depends on the signal's length"),
        (Function(lambda x: x if (x > 0).all() else -x), "reads the signal's values"),
        (
            Function(lambda x, gru: gru(x.permute(2, 0, 1))[0], nn.GRU(2, 2, bidirectional=True)),
            r"Layer 1.layers.0 \(GRU\).*bidirectional",
        ),
        (
            Function(lambda x, gru: gru(x.permute(2, 0, 1))[1] * 2, nn.GRU(2, 2)),
            "final state",
        ),
    ],
)
def test_a_layer_that_cannot_stream_is_refused_by_name(layer, message):
    with pytest.raises(multientry.Error, match=message):
        recipes.streaming(nn.Sequential(Causal(2, 2, 2), layer))


def test_a_model_that_keeps_its_own_state_is_refused():
    with pytest.raises(multientry.Error, match="state of its own"):
        recipes.streaming(nn.Sequential(Causal(2, 2, 2), Counting()))


def test_a_layout_that_cannot_be_guessed_asks_for_an_example():
    with pytest.raises(multientry.Error, match="Pass example="):
        recipes.streaming(nn.Tanh())
    with pytest.raises(multientry.Error, match="Pass example="):
        recipes.streaming(Function(lambda x, conv: conv(x.transpose(1, 2)), Causal(2, 2, 2)))
