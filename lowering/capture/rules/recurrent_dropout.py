"""Dropout between recurrent layers.

Under autograd these layers never reach a rule, and PyTorch's decomposition of them leaves the
dropout out. So the call itself is replaced, by one for each layer with the dropout in between.
"""

import functools
from typing import Any

import torch


def _layer_by_layer(function: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if kwargs:
        return function(x, *args, **kwargs)
    # A packed sequence comes with its batch sizes, and has no `batch_first`.
    options: Any
    sizes, options = ((), args) if isinstance(args[2], bool) else (args[:1], (*args[1:], False))
    start, weights, has_biases, layers, chance, is_training, is_two_way, is_batch_first = options
    if layers == 1 or not chance or not is_training:
        return function(x, *args)
    directions, each = 1 + is_two_way, len(weights) // layers
    settings = (has_biases, 1, 0.0, is_training, is_two_way, *([] if sizes else [False]))
    x, lasts = x.transpose(0, 1) if is_batch_first else x, []
    for layer in range(layers):
        rows = slice(layer * directions, (layer + 1) * directions)
        state = start[rows] if torch.is_tensor(start) else [part[rows] for part in start]
        x = torch.dropout(x, chance, True) if layer else x
        x, *last = function(x, *sizes, state, weights[layer * each : (layer + 1) * each], *settings)
        lasts.append(last)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.cat, zip(*lasts, strict=True))


STAND_INS = {
    function: functools.partial(_layer_by_layer, function)
    for function in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
}
