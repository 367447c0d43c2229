"""How eager computes when the file is quantised."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from multientry.lowering.capture.python.attributes import Attributes
from multientry.lowering.passes.quantize import quantized_weights
from multientry.state.manifest import Manifest


class Quantized(TorchFunctionMode):
    """While this mode is active, linear layers compute with torchao's quantised tensors.

    Those tensors lack most other operators, so the model must hold the plain tensors in `rounded`,
    which have the same values, in place of the weights of the same names.
    """

    def __init__(self, attributes: Attributes, state: Collection[str], manifest: Manifest) -> None:
        super().__init__()
        assert manifest.quantize
        weights = quantized_weights(attributes.model, attributes.tensors, state, manifest.quantize)
        plain = {id(weight): weight.dequantize() for weight in weights.values()}
        self.rounded: dict[str, Tensor] = {
            name: plain[id(weight)] for name, weight in weights.items()
        }
        self._weights = {id(self.rounded[name]): weight for name, weight in weights.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear:
            args = [*args[:1], *(self._weights.get(id(arg), arg) for arg in args[1:])]
        return func(*args, **kwargs or {})
