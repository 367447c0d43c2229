"""Small models of whole signals, in the shapes that published ones have."""

import torch
from torch import nn
from torch.nn import functional as F


class Function(nn.Module):
    """A forward given as a function of the layers and the signal."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(x, ((self.kernel_size[0] - 1) * self.dilation[0], 0)))


def closed(frames, past, ahead=0):
    """True where a query may not see a key."""
    distance = torch.arange(frames)[:, None] - torch.arange(frames)
    return (distance > past) | (distance < -ahead)


class CumulativeNorm(nn.Module):
    def forward(self, x):
        count = torch.arange(1, x.shape[2] + 1) * x.shape[1]
        mean = x.sum(1, keepdim=True).cumsum(2) / count
        power = torch.cumsum(x.square().sum(1, keepdim=True), dim=2) / count
        return (x - mean) / (power - mean.square() + 0.1).sqrt()


class TasNet(nn.Module):
    """Pads to whole hops only when it has to, and cuts the result back to the input's length."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Conv1d(1, 6, 8, stride=4, padding=4, bias=False)
        self.masker = nn.Sequential(
            CumulativeNorm(), Causal(6, 6, 3, dilation=2, groups=6), nn.PReLU(), nn.Conv1d(6, 12, 1)
        )
        self.decoder = nn.ConvTranspose1d(6, 1, 8, stride=4, padding=4, bias=False)

    def forward(self, x):
        batch, extra = x.shape[0], -x.shape[2] % 4
        if extra:
            x = torch.cat([x, x.new_zeros(batch, 1, extra)], 2)
        basis = self.encoder(x)
        masks = self.masker(basis).sigmoid().view(batch, 2, 6, -1)
        sources = self.decoder((masks * basis.unsqueeze(1)).view(batch * 2, 6, -1))
        sources = sources.view(batch, 2, -1)
        return sources[..., :-extra] if extra else sources


class SpectralDenoiser(nn.Module):
    """An STFT, layers along frequency and along time, a complex mask, and the inverse."""

    def __init__(self):
        super().__init__()
        self.neighbours = nn.Unfold((1, 3), padding=(0, 1))
        self.down = nn.Conv2d(9, 4, (2, 3), stride=(1, 2), padding=(0, 1))
        self.across = nn.GRU(4, 2, batch_first=True, bidirectional=True)
        self.along = nn.GRU(4, 4, batch_first=True)
        self.up = nn.ConvTranspose2d(4, 2, (2, 3), (1, 2), (2, 1), dilation=(2, 1), groups=2)

    def forward(self, sound):
        window = torch.hann_window(16).sqrt()
        spectrum = torch.stft(sound, 16, 8, window=window, return_complex=True)
        x = torch.stack([spectrum.abs(), spectrum.real, spectrum.imag], 1).transpose(2, 3)
        batch, _, frames, bins = x.shape
        x = self.neighbours(x).reshape(batch, 9, frames, bins)
        x = self.down(F.pad(x, (0, 0, 1, 0))).permute(0, 2, 3, 1)
        x = x + self.across(x.reshape(batch * frames, -1, 4))[0].view(x.shape)
        x = self.along(x.transpose(1, 2).reshape(-1, frames, 4))[0].view(batch, -1, frames, 4)
        mask = self.up(F.pad(x.permute(0, 3, 2, 1), (0, 0, 2, 0))).tanh().transpose(2, 3)
        spectrum = spectrum * torch.complex(mask[:, 0], mask[:, 1])
        return torch.istft(spectrum, 16, 8, window=window, length=sound.shape[-1])


class FoldingHead(nn.Module):
    """An inverse STFT by `fold`, with an envelope that it computes from the length alone."""

    def __init__(self):
        super().__init__()
        self.project = nn.Conv1d(2, 18, 3, padding=1)
        self.register_buffer("window", torch.hann_window(16))

    def forward(self, x):
        size, phase = self.project(x).chunk(2, 1)
        spectrum = size.exp().clip(max=100) * (phase.cos() + 1j * phase.sin())
        frames = torch.fft.irfft(spectrum, 16, dim=1) * self.window[None, :, None]
        shares = self.window.square().expand(1, x.shape[2], -1).transpose(1, 2)
        sound, envelope = (
            F.fold(each, (1, x.shape[2] * 4 + 12), (1, 16), stride=(1, 4))[:, 0, 0, 6:-6]
            for each in (frames, shares)
        )
        assert (envelope > 1e-11).all()
        return sound / envelope


def randomised(model):
    """transformers starts some weights so small that their layers would not show in a result."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() > 1 and "alpha" not in name and "original0" not in name:
                weight.normal_(0, weight[0].numel() ** -0.5)
            elif name.endswith("bias"):
                weight.normal_(0, 0.1)
        for name, buffer in model.named_buffers():
            if name.endswith(("embed", "embed_sum")):
                buffer.normal_()
    return model.eval()


def encodec(**options):
    from transformers import EncodecConfig, EncodecModel

    sizes = {"hidden_size": 6, "num_filters": 2, "upsampling_ratios": [3, 2], "codebook_size": 16}
    return randomised(
        EncodecModel(EncodecConfig(**sizes | {"target_bandwidths": [48.0]} | options))
    )


def mimi(**options):
    from transformers import MimiConfig, MimiModel

    config = MimiConfig(
        hidden_size=8, num_filters=2, upsampling_ratios=[3], upsample_groups=8,
        num_hidden_layers=1, intermediate_size=8, num_attention_heads=2, num_key_value_heads=1,
        codebook_size=16, codebook_dim=4, vector_quantization_hidden_dimension=4, num_quantizers=2,
        layer_scale_initial_scale=1.0, **{"sliding_window": 5} | options,
    )  # fmt: skip
    return randomised(MimiModel(config))
