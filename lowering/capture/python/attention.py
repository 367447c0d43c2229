"""`flex_attention` as plain attention. Its own code would compile the functions that it gets."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

from multientry.lowering.capture.python.tracer import TRACER
from multientry.state.errors import Refusal

RAISES_AS_PYTHON = True


def _flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    if return_aux is not None:
        raise Refusal("passes return_aux to flex_attention.", "Pass return_lse=True in its place.")
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = (query @ key.mT).to(wide) * scale
    positions = [torch.arange(size) for size in scores.shape]
    if score_mod is not None:
        scores = _for_each_score(score_mod, (0,))(scores, *positions)
    if block_mask is not None:
        scores = torch.where(
            _for_each_score(block_mask.mask_mod, ())(*positions), scores, -math.inf
        )
    is_masked = (scores == -math.inf).all(-1, keepdim=True)
    result = scores.softmax(-1).masked_fill(is_masked, 0).to(query.dtype) @ value
    return (result, scores.logsumexp(-1)) if return_lse else result


def _for_each_score(function: Any, score: tuple[int, ...]) -> Any:
    """The function takes the batch, the head, the query and the key, after any `score`."""
    levels = [(*score, *(0 if own == dim else None for own in range(4))) for dim in (3, 2, 1, 0)]
    return functools.reduce(torch.vmap, levels, TRACER.get().callee(function))


STAND_INS = {flex_attention: _flex_attention}
