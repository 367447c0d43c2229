"""Preparing a transformers model, so that it computes in ways that trace."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.pytorch_utils import Conv1D

from multientry.lowering.upstream.modules import is_customised
from multientry.recipes.common import working_copy
from multientry.recipes.language import lora
from multientry.state.errors import Error

_WRITING_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__", "__setitem__")


def prepared(model: Any, max_length: int, *, merge_lora: bool = True) -> Any:
    """A working copy of the model."""
    model = lora.base_model(model)
    if not isinstance(model, PreTrainedModel):
        raise Error(
            f"This recipe takes a transformers model, and got a {type(model).__name__}.",
            "Load one with from_pretrained, or declare your own model's methods on a Builder.",
        )
    model = working_copy(model)
    if merge_lora:
        lora.merge(model)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            # Every model has eager attention, and it alone never branches on the length.
            if _is_stock(ALL_ATTENTION_FUNCTIONS, module.config._attn_implementation):
                module.config._attn_implementation = "eager"
            # The other ways to run experts have shapes that depend on the routing.
            if _is_stock(ALL_EXPERTS_FUNCTIONS, module.config._experts_implementation):
                module.config._experts_implementation = "batched_mm"
            module.config.output_attentions = module.config.output_hidden_states = False
            module.config.return_dict = True
    for name, module in list(model.named_modules()):
        if type(module) is Conv1D and not is_customised(module):
            model.set_submodule(name, _as_linear(module))
        if hasattr(module, "rope_type") and hasattr(module, "original_max_seq_len"):
            _fix_frequencies(name, module, max_length)
    return model


def _is_stock(functions: Any, name: str | None) -> bool:
    """False for a function that the user registered, which may compute something else."""
    package = getattr(functions[name], "__module__", "") if name in functions else "transformers"
    return package.partition(".")[0] == "transformers"


def accepted(model: Any, **options: Any) -> dict[str, Any]:
    """Those options that the model's forward names."""
    parameters = inspect.signature(model.forward).parameters
    return {name: value for name, value in options.items() if name in parameters}


def position_limit(model: Any) -> int | None:
    config = model.config.get_text_config(decoder=True)
    names = ("max_position_embeddings", "max_target_positions", "max_seq_len")
    return next((getattr(config, name) for name in names if hasattr(config, name)), None)


def sample_picture(config: Any) -> torch.Tensor | None:
    """Noise of the shape that an encoder of pictures takes, if its config fixes that."""
    if not (size := getattr(config, "image_size", None)):
        return None
    height, width = (size, size) if isinstance(size, int) else size
    shape = (1, getattr(config, "num_channels", 3), height, width)
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def has_any_position(model: Any) -> bool:
    """False if positions come from a table, or rotary frequencies hold only up to a length."""
    if any(hasattr(module, "frequencies_fixed_for") for module in model.modules()):
        return False
    token = torch.zeros(1, 1, dtype=torch.long)
    try:
        model(input_ids=token, use_cache=False, **accepted(model, position_ids=token + 2**30))
    except (IndexError, RuntimeError):
        return False
    return True


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Gives a module of the working copy another `forward` for a while."""
    before = {key: value for key, value in vars(module).items() if key == "forward"}
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update(before)


def step_limits(model: nn.Module) -> Any:
    """A state-space layer clamps its time steps on a sequence, but forgets to on one token.

    In this context it does. Such a layer calls softplus for its time steps alone.
    """
    hooks = ExitStack()
    for module in model.modules():
        low, high = getattr(module, "time_step_limit", None) or (0, math.inf)
        if (low, high) != (0, math.inf):
            hooks.enter_context(replaced_forward(module, _clamped(module.forward, low, high)))
    return hooks


def _clamped(forward: Callable[..., Any], low: float, high: float) -> Callable[..., Any]:
    def clamped(*args: Any, **kwargs: Any) -> Any:
        with _ClampedSoftplus(low, high):
            return forward(*args, **kwargs)

    return clamped


class _ClampedSoftplus(TorchFunctionMode):
    def __init__(self, low: float, high: float) -> None:
        super().__init__()
        self.limits = low, high

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return result.clamp(*self.limits) if func is nn.functional.softplus else result


class CopyOnWrite(TorchFunctionMode):
    """Some models rescale their weights on the first call, and the user's model shares those."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_in_place = name in _WRITING_OPERATORS or (name.endswith("_") and name[-2:] != "__")
        # What is written through `weight.data` cannot be told from any other write.
        takes_data = getattr(func, "__self__", None) is torch.Tensor.data and name == "__get__"
        if (is_in_place or takes_data) and args and isinstance(args[0], nn.Parameter):
            args[0].data = args[0].detach().clone()
        return func(*args, **kwargs or {})


def _as_linear(layer: Any) -> nn.Linear:
    """This is transformers' linear layer with a transposed weight, which `quantize` passes over."""
    linear = nn.Linear(len(layer.weight), layer.nf, device="meta")
    linear.weight, linear.bias = nn.Parameter(layer.weight.T.contiguous(), False), layer.bias
    return linear.eval()


def _fix_frequencies(name: str, rotary: Any, max_length: int) -> None:
    """Some rotary schemes change their frequencies past a length. Before it they are plain."""
    by_layer = isinstance(rotary.rope_type, dict)
    schemes = dict(rotary.rope_type) if by_layer else {"": rotary.rope_type}
    for layer_type, scheme in schemes.items():
        parameters = rotary.config.rope_parameters
        if scheme == "longrope":
            parameters = parameters[layer_type] if by_layer else parameters
            limit = parameters["original_max_position_embeddings"]
        elif "dynamic" in scheme:
            limit = rotary.original_max_seq_len
        else:
            continue
        if max_length > limit:
            raise Error(
                f"{name} uses {scheme!r} rotary positions, whose frequencies change after {limit} "
                "tokens, so cached keys would go out of date.",
                f"Pass max_length={limit} or less.",
            )
        prefix = f"{layer_type}_" if by_layer else ""
        setattr(rotary, f"{prefix}inv_freq", getattr(rotary, f"{prefix}original_inv_freq").clone())
        rotary.rope_type = rotary.rope_type | {layer_type: "default"} if by_layer else "default"
        rotary.frequencies_fixed_for = max_length
