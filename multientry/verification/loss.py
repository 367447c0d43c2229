"""What quantisation costs a model: how far its results move from float, and which weights do it."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from multientry.lowering.capture.model.attributes import Attributes
from multientry.lowering.capture.model.calibration import Call, run_calls
from multientry.lowering.capture.model.declarations import Declarations, MethodDeclaration
from multientry.lowering.passes.quantize.watching import watching
from multientry.lowering.passes.quantize.weights import as_matrix
from multientry.lowering.upstream.pytrees import pytree
from multientry.state.errors import Error
from multientry.state.manifest import Manifest
from multientry.terminal import printable
from multientry.verification.quantized import Quantized
from multientry.verification.scripts import example_of

# Each suspect costs one more run of the calls.
_MOST_CALLS, _MOST_SUSPECTS, _SHOWN = 8, 12, 3


@frozen
class Loss:
    """The norm of the change in the results, as a share of their norm.

    `weights` gives the same with one weight quantised alone, for the likeliest causes, worst first.
    """

    error: float
    weights: dict[str, float]

    def __str__(self) -> str:
        worst = [f"{printable(name)} {error:.2%}" for name, error in self.weights.items()][:_SHOWN]
        return f"Quantisation moves the results by {self.error:.2%}. Alone: {', '.join(worst)}."


def loss_of(
    declarations: Declarations,
    attributes: Attributes,
    manifest: Manifest,
    quantized: Quantized,
    calls: Sequence[Call],
) -> Loss | None:
    """Over the first few calls, or the examples. None if there is nothing to compare."""
    methods = (e for e in declarations.entry_points if isinstance(e, MethodDeclaration))
    examples = ((method.name, example_of(method)) for method in methods)
    calls = calls or [(name, example.args, example.kwargs) for name, example in examples]
    state = [buffer.name for buffer in manifest.buffers]
    calls, seen = calls[:_MOST_CALLS], _LayerErrors(quantized)

    def results(names: Collection[str], watcher: Any = quantized.as_seen) -> list[Tensor]:
        weights = {name: quantized.rounded[name] for name in names}
        found: list[Tensor] = []
        with watching(weights, watcher), contextlib.suppress(Error):  # Eager may reject a call.
            for result in run_calls(
                declarations, attributes, state, manifest.python, calls, weights
            ):
                leaves = filter(torch.is_tensor, pytree.tree_leaves(result))
                found += [x.to(torch.float64, copy=True) for x in leaves if x.is_floating_point()]
        return found

    attributes.restore()
    exact = results(()) if quantized.weights else []
    if not exact:
        return None
    error, alone = _distance(results(quantized.weights, seen), exact), {}
    tied = defaultdict(list)
    for name, weight in quantized.weights.items():
        tied[weight].append(name)
    suspects = sorted(tied.values(), key=lambda names: -max(map(seen.error, names)))
    for names in suspects[:_MOST_SUSPECTS]:
        alone[names[0]] = _distance(results(names), exact)
    return Loss(error, dict(sorted(alone.items(), key=lambda item: -item[1])))


class _LayerErrors:
    """A watcher that notes how far each linear layer's own output moves, on its first input."""

    def __init__(self, quantized: Quantized) -> None:
        self._quantized = quantized
        self._errors: dict[str, float] = {}

    def __call__(self, name: str, x: Tensor, is_convolution: bool) -> Tensor:
        rounded, weight = self._quantized.as_seen(name, x, is_convolution), self._weight(name)
        if name not in self._errors and not is_convolution and x.shape[-1] == weight.shape[1]:
            ours = rounded.float() @ self._quantized.weights[name].rounded.matrix().T
            self._errors[name] = _distance([ours], [x.float() @ weight.T])
        return rounded

    def error(self, name: str) -> float:
        if name in self._errors:
            return self._errors[name]
        return _distance([self._quantized.weights[name].rounded.matrix()], [self._weight(name)])

    def _weight(self, name: str) -> Tensor:
        weight = self._quantized.weights[name]
        return as_matrix(weight.tensor, weight.scheme)


def _distance(ours: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """Leaves out what is not finite, and results whose shape the rounding changed."""
    change = size = 0.0
    for one, other in zip(ours, exact, strict=False):
        if one.shape == other.shape:
            change += float((one - other).nan_to_num(0, 0, 0).square().sum())
            size += float(other.nan_to_num(0, 0, 0).square().sum())
    return math.sqrt(change / size) if size else 0.0
