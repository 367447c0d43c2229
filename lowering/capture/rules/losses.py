"""Losses that have no kernel, and whose decompositions will not do."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from multientry.lowering.capture.rules import rule
from multientry.lowering.capture.rules.unchecked import count_up, pick, slices
from multientry.lowering.capture.rules.views import require
from multientry.lowering.capture.tensors.recorder import Recorder

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)


def reduced(losses: Tensor, shape: Any, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses.view(shape)
    return losses.mean() if reduction == _MEAN else losses.sum()


@rule(aten.multi_margin_loss.default)
def multi_margin_loss(recorder: Recorder, x: Tensor, labels: Tensor, *options: Any) -> Tensor:
    """Eager adds only the terms that are above 0, and the decomposition also adds NaN."""
    power, margin, weight, reduction = options
    like = recorder.shapes.of_call(aten.multi_margin_loss.default, x, labels, *options)
    rows, labels = torch.atleast_2d(x), labels.reshape(-1, 1)
    gaps = margin - rows.gather(1, labels) + rows
    terms = gaps if power == 1 else gaps * gaps
    terms = terms if weight is None else terms * weight.reshape(-1)[labels]
    counts = (gaps > 0) & (torch.arange(rows.shape[1]) != labels)
    return reduced(terms.where(counts, 0).mean(1), like.shape, reduction)


@rule(aten.multilabel_margin_loss_forward.default)
def multilabel_margin_loss(recorder: Recorder, x: Tensor, labels: Tensor, reduction: int) -> Any:
    """For the same reason as `multi_margin_loss`."""
    rows, listed = torch.atleast_2d(x, labels)
    for own, size in zip(listed.shape, rows.shape, strict=True):
        require(recorder, own == size, "the labels of a margin loss do not fit its input")
    # A row's labels end at its first -1.
    is_listed = (listed == -1).cumsum(1) == 0
    chosen = rows.gather(1, listed.where(is_listed, 0))
    is_label = (listed.where(is_listed, -1).unsqueeze(2) == torch.arange(rows.shape[1])).any(1)
    gaps = 1 - chosen.unsqueeze(2) + rows.unsqueeze(1)
    counts = (gaps > 0) & is_listed.unsqueeze(2) & ~is_label.unsqueeze(1)
    losses = gaps.where(counts, 0).sum((1, 2)) / rows.shape[1]
    return reduced(losses, x.shape[:-1], reduction), is_label.to(x.dtype).view(labels.shape)


@rule(aten.ctc_loss.IntList, aten.ctc_loss.Tensor)
def ctc_loss(recorder: Recorder, scores: Tensor, targets: Tensor, *options: Any) -> Tensor:
    """PyTorch reads the lengths while tracing, and then calls an operator with no kernel."""
    *given, blank, reduction, zeroes_infinity = options
    is_batched = scores.dim() == 3
    scores = scores if is_batched else scores.unsqueeze(1)
    frames, lengths = (
        (each if isinstance(each, Tensor) else torch.stack([torch.full((), n) for n in each]))
        .flatten()
        .long()
        for each in given
    )
    for each in (frames, lengths):
        require(recorder, each.shape[0] == scores.shape[1], "ctc_loss needs a length for each item")
    fits = (frames >= 0) & (frames <= scores.shape[0]) & (lengths >= 0)
    fits &= lengths <= targets.shape[1] if targets.dim() == 2 else lengths.sum() == targets.shape[0]
    aten._assert_async.msg(fits.all(), "a length given to ctc_loss is out of range")

    labels = _labels(recorder, targets.long(), lengths, blank)
    totals = _path_totals(recorder, scores, labels, frames)
    # A path ends on the last label, or on the blank after it.
    ends = (2 * lengths.unsqueeze(1) + torch.arange(2)).clamp(0, labels.shape[1])
    losses = -pick(recorder, pad(totals, (1, 0), value=-math.inf), 1, ends).logsumexp(1)
    if zeroes_infinity:
        losses = losses.masked_fill(losses == math.inf, 0)
    if reduction == _NONE:
        return losses if is_batched else losses.squeeze(0)
    return (losses / lengths.clamp(min=1)).mean() if reduction == _MEAN else losses.sum()


def _labels(recorder: Recorder, targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """Each target with a blank before and after every label. Blanks also fill the row."""
    width = targets.shape[-1]
    starts = (
        torch.arange(lengths.shape[0]) * width
        if targets.dim() == 2
        else lengths.cumsum(0) - lengths
    )
    places, table = torch.arange(2 * width + 1), pad(targets.flatten(), (1, 0), value=blank)
    is_label = (places % 2 == 1) & (places // 2 < lengths.unsqueeze(1))
    index = torch.where(is_label, starts.unsqueeze(1) + places // 2 + 1, 0)
    return slices(recorder, table, 0, index.clamp(0, targets.numel())).view(index.shape)


def _path_totals(recorder: Recorder, scores: Tensor, labels: Tensor, frames: Tensor) -> Tensor:
    """The forward algorithm: the log-probability of all the paths that end at each label."""
    emitted, width = scores.gather(2, labels.expand(scores.shape[0], -1, -1)), labels.shape[1]
    repeats = labels == pad(labels, (2, 0), value=-1).narrow(1, 0, width)

    def advance(time: Tensor, totals: Tensor) -> list[Tensor]:
        padded = pad(totals, (2, 0), value=-math.inf)
        skipping = padded.narrow(1, 0, width).masked_fill(repeats, -math.inf)
        reached = torch.stack([totals, padded.narrow(1, 1, width), skipping]).logsumexp(0)
        later = reached + slices(recorder, emitted, 0, time).squeeze(0)
        return [torch.where(time < frames.unsqueeze(1), later, totals)]

    start = scores.new_zeros(labels.shape).masked_fill(torch.arange(width) > 0, -math.inf)
    return count_up(recorder, scores.shape[0], advance, start)[0]
