"""The last step from sound to an encoder's features, which needs the whole recording."""

import torch


def features_of(log_mel: torch.Tensor) -> torch.Tensor:
    """Drops what is 80 dB under the loudest part, and scales the rest to about -1 to 1."""
    return (torch.maximum(log_mel, log_mel.amax() - 8) + 4) / 4
