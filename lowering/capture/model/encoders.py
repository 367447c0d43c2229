"""The zeros that `nn.TransformerEncoder` leaves in padded rows.

Without gradients, eager packs the unpadded rows into a nested tensor, and pads the last layer's
result with zeros. Traced code never takes that path, and computes the padded rows like any other.
No operator shows where the last layer ends, so hooks on modules put the zeros in.
"""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from multientry.lowering.upstream.modules import after_every_module


@contextmanager
def zeros_in_padded_rows(model: nn.Module) -> Iterator[None]:
    """The hooks are global, since an encoder may lie outside the model. Other threads pass by."""
    thread = threading.get_ident()
    by_last_layer: dict[int, nn.TransformerEncoder] = {}

    def note(module: nn.Module, *_: Any) -> None:
        if isinstance(module, nn.TransformerEncoder) and len(module.layers):
            by_last_layer[id(module.layers[-1])] = module

    def after(module: nn.Module, _args: Any, *rest: Any) -> Tensor | None:
        encoder = by_last_layer.get(id(module)) if threading.get_ident() == thread else None
        if encoder is None:
            return None
        kwargs, result = rest
        padding = kwargs.get("src_key_padding_mask")
        if padding is None or kwargs.get("src_mask") is not None or not _packs(encoder, result):
            return None
        return _zeroed(result, padding != 0, encoder.mask_check)

    # A call of `encoder.forward` runs none of the encoder's own hooks.
    for module in model.modules():
        note(module)
    with register_module_forward_pre_hook(note), after_every_module(after):
        yield


def _packs(encoder: nn.TransformerEncoder, result: Tensor) -> bool:
    """Whether eager would use a nested tensor. It does not if the user's code calls the layers."""
    callers = (frame.f_code.co_qualname for frame, _ in traceback.walk_stack(sys._getframe()))
    return (
        torch.backends.mha.get_fastpath_enabled()
        and encoder.use_nested_tensor
        and not encoder.layers[0].training
        and result.dim() == 3
        and not torch.is_autocast_enabled()
        and nn.TransformerEncoder.forward.__qualname__ in callers
    )


def _zeroed(result: Tensor, is_padding: Tensor, checks_mask: bool) -> Tensor:
    """Eager packs the rows only if all padding is at the end of its sequence."""
    is_at_end = (is_padding == (is_padding.cumsum(1) > 0)).all()
    if not checks_mask:
        holds: Any = is_at_end.item()
        torch._check(
            holds,
            lambda: "a TransformerEncoder with mask_check=False got padding before a token",
        )
    return result.masked_fill((is_padding & is_at_end)[..., None], 0)
