"""Takes steady noise out of speech, a block at a time, as a live audio callback would.

The model is an ordinary one of whole signals. It is trained here, briefly, on made-up voices.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import torch
import wav
from torch import nn
from torch.nn import functional

import multientry
from multientry import recipes

RATE = 16_000
HOP = 128
BINS = HOP + 1
LONGEST_BLOCK = 1024


class Denoiser(nn.Module):
    """A short-time Fourier transform, a GRU that turns each frequency down, and the inverse."""

    window: torch.Tensor

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.listen = nn.Linear(BINS, width)
        self.memory = nn.GRU(width, width, batch_first=True)
        self.gain = nn.Linear(width, BINS)
        self.register_buffer("window", torch.hann_window(2 * HOP).sqrt())

    def forward(self, sound: torch.Tensor) -> torch.Tensor:
        """From (batch, samples) to the same shape."""
        spectrum = torch.stft(
            sound, 2 * HOP, HOP, window=self.window, pad_mode="constant", return_complex=True
        )
        loudness = torch.log(spectrum.abs().square() + 1e-4) / 4
        heard, _ = self.memory(self.listen(loudness.transpose(1, 2)))
        gain = self.gain(heard).sigmoid().transpose(1, 2)
        return torch.istft(spectrum * gain, 2 * HOP, HOP, window=self.window, length=sound.shape[1])


def voices(count: int, samples: int) -> torch.Tensor:
    """Vowels that glide in pitch and colour, hisses, and pauses."""

    def wandering(low: float, high: float) -> torch.Tensor:
        points = torch.empty(count, 1, 2 + samples // 1000).uniform_(low, high)
        return functional.interpolate(points, samples, mode="linear")

    pitch = torch.empty(count, 1, 1).uniform_(70, 240) * wandering(0.9, 1.1)
    harmonics = torch.arange(1, 41)[:, None]
    waves = torch.sin(harmonics * (2 * math.pi / RATE * pitch).cumsum(-1))
    formants = [(50, 300, 1.0), (250, 900, 1.0), (800, 2400, 0.6), (2200, 5000, 0.3)]
    colour = sum(
        wandering(0, size) / (1 + ((harmonics * pitch - wandering(low, high)) / 200) ** 2)
        for low, high, size in formants
    )
    vowels = (waves * colour).sum(1, keepdim=True) * wandering(-0.2, 0.25).clamp(min=0)
    return vowels + torch.randn(count, 1, samples + 1).diff() * wandering(-0.2, 0.04).clamp(min=0)


def noise(count: int, samples: int) -> torch.Tensor:
    """Anything from hiss to rumble, at a level of its own for each."""
    spectrum = torch.fft.rfft(torch.randn(count, 1, samples))
    slope = torch.linspace(1, 100, spectrum.shape[-1]) ** -torch.rand(count, 1, 1)
    sound = torch.fft.irfft(spectrum * slope, samples)
    return sound / sound.std(-1, keepdim=True) * torch.empty(count, 1, 1).uniform_(-5, -2).exp()


def trained(steps: int) -> Denoiser:
    torch.manual_seed(0)
    model, speech = Denoiser(), torch.cat([voices(8, 64 * HOP) for _ in range(1 + steps // 8)])
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(steps):
        clean = speech[torch.randint(len(speech), (16,))]
        result = model((clean + noise(16, 64 * HOP))[:, 0])
        errors = (result - clean[:, 0]).square().mean(1)
        optimizer.zero_grad()
        (errors + 1e-6).log().mean().backward()
        optimizer.step()
    return model.eval()


def denoise(session: Any, sound: torch.Tensor, block: int) -> torch.Tensor:
    played = [session.step(samples[None]) for samples in sound.split(block)]
    return torch.cat([*played, session.flush()], dim=1)[0]


def signal_to_noise(sound: torch.Tensor, clean: torch.Tensor) -> float:
    return 20 * math.log10(clean.norm() / (sound - clean).norm())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help="a made-up voice if left out")
    parser.add_argument("--output", type=Path, default="denoised.wav")
    parser.add_argument("--block", type=int, default=160, help="samples a call")
    parser.add_argument("--training-steps", type=int, default=300)
    options = parser.parse_args(arguments)
    if not 1 <= options.block <= LONGEST_BLOCK:
        parser.error(f"--block goes from 1 to {LONGEST_BLOCK}")

    torch.manual_seed(1)
    clean = voices(1, 5 * RATE).flatten()
    noisy = wav.read(options.file, RATE) if options.file else clean + 0.05 * torch.randn(5 * RATE)

    path = Path(f"stft-denoiser-{options.training_steps}.pte")
    if not path.exists():
        print(f"Training and exporting {path}, which later runs reuse.", file=sys.stderr)
        model, example = trained(options.training_steps), torch.zeros(1, HOP)
        builder = recipes.streaming(model, chunk=LONGEST_BLOCK, example=example, time_dim=1)
        builder.export().save(path)

    result = denoise(multientry.load(path), noisy, options.block)
    wav.write(options.output, result, RATE)
    print(f"Wrote {options.output}.")
    if not options.file:
        before, after = signal_to_noise(noisy, clean), signal_to_noise(result, clean)
        print(f"Signal to noise: {before:.1f} dB before, {after:.1f} dB after.")


if __name__ == "__main__":
    main()
