"""PyTorch's nested containers."""

# Users register their own containers with this module, which has no public twin.
from torch.utils import _pytree as pytree

__all__ = ["pytree"]
