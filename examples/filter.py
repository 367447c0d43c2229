"""Removes mains hum from a signal chunk by chunk, with a filter whose memory lives in the file."""

import math
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import multientry

RATE = 1000
TAPS = 401


class HumFilter(nn.Module):
    """Stops a band of frequencies. `tail` holds the samples that the next chunk still needs."""

    def __init__(self, low=42.0, high=58.0):
        super().__init__()
        lag = torch.arange(TAPS) - TAPS // 2

        def low_pass(cutoff):
            return 2 * cutoff / RATE * torch.sinc(2 * cutoff / RATE * lag)

        band = (low_pass(high) - low_pass(low)) * torch.blackman_window(TAPS, periodic=False)
        self.register_buffer("taps", ((lag == 0).float() - band).view(1, 1, TAPS))
        self.register_buffer("tail", torch.zeros(TAPS - 1))

    def step(self, chunk):
        samples = torch.cat([self.tail, chunk])
        self.tail = samples[chunk.shape[0] :]
        return F.conv1d(samples.view(1, 1, -1), self.taps).view(-1)


def sparkline(signal):
    levels = ((signal + 2) * 2).long().clamp(0, 7)
    return "".join("▁▂▃▄▅▆▇█"[level] for level in levels)


def main():
    model = HumFilter()
    builder = multientry.Builder(model)
    length = Dim("length", min=1, max=256)
    builder.method(model.step, example=(torch.zeros(64),), dynamic_shapes=({0: length},))
    builder.reset()

    time = torch.arange(3 * RATE) / RATE
    clean = torch.sin(2 * math.pi * 6 * time)
    noisy = clean + 0.8 * torch.sin(2 * math.pi * 50 * time)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "filter.pte")
        builder.export().save(path)
        print(f"Exported step and reset in {path.stat().st_size:,} bytes.")
        session = multientry.load(path)
        chunks = noisy.split([1, 37, 256, 6] * 10)
        filtered = torch.cat([session.step(chunk) for chunk in chunks])

    # The filter delays the signal by half its length.
    settled, delayed = slice(RATE, 2 * RATE), filtered[TAPS // 2 :]
    print("in ", sparkline(noisy[settled][:360:5]))
    print("out", sparkline(delayed[settled][:360:5]))
    before, after = ((signal[settled] - clean[settled]).std() for signal in (noisy, delayed))
    print(f"The hum fell by {20 * math.log10(before / after):.0f} dB over {len(chunks)} chunks.")
    difference = (filtered - HumFilter().step(noisy)).abs().max()
    print(f"The largest difference from eager on the whole signal is {difference:.1e}.")


if __name__ == "__main__":
    main()
