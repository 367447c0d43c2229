"""Mixing a layer's inputs in blocks, so that one scale serves a whole row.

A few large inputs would take all of a row's 256 levels. A Hadamard matrix spreads each over its
block, and does the same for large weights. It is its own inverse, so a layer whose weights and
inputs are both rotated computes what it did before (Ashkboos et al., 2024).
"""

import functools

import torch
from torch import Tensor

BLOCK = 32


@functools.cache
def hadamard() -> Tensor:
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float32)
    return functools.reduce(torch.kron, [pair] * (BLOCK.bit_length() - 1)) / BLOCK**0.5


def rotated(rows: Tensor) -> Tensor:
    return (rows.reshape(-1, BLOCK).float() @ hadamard()).view(rows.shape)
