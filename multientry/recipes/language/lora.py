"""LoRA adapters: merged into the weights, or kept as state that an app can replace."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from multientry.lowering.upstream.modules import is_customised
from multientry.state.errors import Error

_MERGE = 'Merge it into the weights instead, with lora="merge".'
# An adapter that sets anything else may be more than two matrices and a scale for each layer.
_PLAIN_SETTINGS = (
    *("r", "lora_alpha", "use_rslora", "lora_dropout", "fan_in_fan_out", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision"),
    *("auto_mapping", "inference_mode", "runtime_config", "megatron_core", "qalora_group_size"),
    "eva_config",
)
# The other ways to start an adapter change the weights of its base too.
_PLAIN_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


def base_model(model: Any) -> Any:
    """The transformers model inside a PeftModel, with the adapter's layers still in it."""
    if not hasattr(model, "get_base_model") or not hasattr(model, "active_peft_config"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise Error(
            f"The adapter is a {type(model.active_peft_config).__name__}, which adds tokens to "
            "the prompt and has no weights to merge.",
            "Use an adapter of the weights, such as LoRA.",
        )
    return model.get_base_model()


def merge(model: nn.Module) -> None:
    for name, layer in _adapted_layers(model):
        base = layer.get_base_layer()
        if any(map(is_customised, layer.modules())):
            raise Error(
                f"{name} has a hook, which would see other values once its adapter is merged.",
                'Remove the hook, or keep the adapter apart with causal_lm(..., lora="state").',
            )
        if not layer.disable_adapters:
            # The user's model shares these tensors, and so may a tied embedding.
            for key, weight in list(base.named_parameters(recurse=False)):
                setattr(base, key, nn.Parameter(weight.clone(), requires_grad=False))
            try:
                layer.merge()
            except (NotImplementedError, ValueError) as error:
                raise Error(
                    f"The adapter of {name} cannot be merged: {error}", "Use plain LoRA."
                ) from error
        elif layer.merged:
            raise Error(f"The adapter of {name} is merged but disabled.", "Call unmerge_adapter().")
        # The layer that trains single tokens has a wrapper around it, which goes too.
        model.set_submodule(name.removesuffix(".token_adapter"), base)


def as_state(model: Any) -> list[str]:
    """Makes each layer's scale a tensor. Gives the names, within the model, of the adapter."""
    names = []
    for name, layer in _adapted_layers(model):
        active = [adapter for adapter in layer.active_adapters if adapter in _matrices(layer)]
        if len(active) != 1 or layer.merged or layer.disable_adapters:
            raise Error(f"{name} has no single, active, unmerged LoRA of a linear layer.", _MERGE)
        # This model's base already has whatever the start of its adapter did to it.
        config = model.peft_config[active[0]].to_dict() | {"init_lora_weights": True}
        _check_plain(config, "The adapter", _MERGE)
        layer.scaling[active[0]] = torch.tensor(float(layer.scaling[active[0]]))
        # These are written by the app, so they must not be the user's own tensors.
        for matrix in (layer.lora_A[active[0]], layer.lora_B[active[0]]):
            matrix.weight.data = matrix.weight.data.clone()
        names += [f"{name}.{part}.{active[0]}" for part in ("lora_A", "lora_B", "scaling")]
    if not names:
        raise Error('lora="state" needs an adapter, and the model has none.', "Pass a PeftModel.")
    return names


def load_adapter(session: Any, folder: str | os.PathLike[str]) -> None:
    """Swaps in the LoRA adapter that peft saved in `folder`, and starts a new conversation.

    The file must come from `causal_lm(..., lora="state")`. The adapter may have a lower rank than
    the one that was exported, and cover fewer layers.
    """
    state = {
        name: torch.zeros_like(session.state[name]) for name in session.state if _is_lora(name)
    }
    if not state:
        raise Error("This program holds no adapter.", 'Export it with causal_lm(lora="state").')
    scale, weights = _read(Path(folder))
    # peft saves `base_model.model.LAYER.lora_A.weight`, without the adapter's own name.
    by_key = {f"base_model.{name.rsplit('.', 2)[0]}.weight": state[name] for name in state}
    for key, weight in weights.items():
        target = by_key.get(key)
        rank = 0 if ".lora_A." in key else 1
        if (
            target is None
            or weight.dim() != 2
            or weight.shape[rank] > target.shape[rank]
            or weight.shape[1 - rank] != target.shape[1 - rank]
        ):
            raise Error(
                f"The program has no room for {key}, of shape {tuple(weight.shape)}.",
                "Export it with an adapter of the same model that covers this layer, at this rank "
                "or a higher one.",
            )
        target.narrow(rank, 0, weight.shape[rank]).copy_(weight)
    for name, tensor in state.items():
        session.state[name] = tensor.fill_(scale) if ".scaling." in name else tensor
    session.reset()


def _read(folder: Path) -> tuple[float, dict[str, torch.Tensor]]:
    folder = folder.parent if folder.name == "adapter_model.safetensors" else folder
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
        scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
        weights = load_file(folder / "adapter_model.safetensors")
    except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError, SafetensorError) as error:
        raise Error(
            f"Cannot read a LoRA adapter from {folder}: {error}.",
            "Pass the folder that the PeftModel's save_pretrained wrote.",
        ) from error
    _check_plain(config, f"The adapter in {folder}", "Export a program with it merged instead.")
    return scale, weights


def _check_plain(config: dict[str, Any], subject: str, remedy: str) -> None:
    extras = [
        name
        for name, value in config.items()
        if value and name not in _PLAIN_SETTINGS and value not in _PLAIN_VALUES.get(name, ())
    ]
    if extras:
        raise Error(f"{subject} sets {extras[0]}, and only plain LoRA can be swapped.", remedy)


def _adapted_layers(model: nn.Module) -> list[tuple[str, Any]]:
    """Inner layers come first, so that replacing one leaves the other names valid."""
    modules = reversed(list(model.named_modules()))
    return [(name, module) for name, module in modules if hasattr(type(module), "get_base_layer")]


def _matrices(layer: Any) -> Any:
    return getattr(layer, "lora_A", ())


def _is_lora(name: str) -> bool:
    return any(part in name for part in (".lora_A.", ".lora_B.", ".scaling."))
