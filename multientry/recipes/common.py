"""What every recipe does with its model and its options."""

import copy
import importlib
from typing import Any

import torch
from torch import nn

from multientry.state.errors import Error


def require_libraries(*names: str) -> None:
    """These all come with the package's `transformers` extra."""
    for name in names:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise Error(
                f"This needs {name}.", 'Install it with: pip install "multientry[transformers]"'
            ) from error


def working_copy(model: nn.Module) -> Any:
    """The model on the CPU, in float32 and in eval mode. Weights that already fit are shared."""
    if not isinstance(model, nn.Module):
        raise Error(f"A recipe takes an nn.Module, and got a {type(model).__name__}.")
    replaced: dict[int, Any] = {}
    for module in model.modules():
        # weight_norm leaves a computed weight here, which deepcopy would reject.
        for tensor in (*module.buffers(recurse=False), *vars(module).values()):
            if isinstance(tensor, torch.Tensor):
                replaced[id(tensor)] = _in_float32(tensor, model).clone()
    for weight in model.parameters():
        replaced[id(weight)] = nn.Parameter(_in_float32(weight, model), requires_grad=False)
    return copy.deepcopy(model, replaced).eval()


def _in_float32(tensor: torch.Tensor, model: nn.Module) -> torch.Tensor:
    if tensor.is_meta:
        raise Error(f"{type(model).__name__} has tensors on the meta device.", "Load its weights.")
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or isinstance(size, bool) or size < 1:
            raise Error(f"{name} is {size!r}.", "Pass a whole number, 1 or more.")


def with_dynamic_length(example: torch.Tensor, dim: int, longest: int) -> dict[str, Any]:
    """Arguments of `Builder.method`, for one tensor whose `dim` goes from 1 to `longest`."""
    frames = torch.arange(min(longest, 7)) % example.shape[dim]
    shapes = ({dim: torch.export.Dim("length", min=1, max=longest)},) if longest > 1 else None
    return {"example": (example.index_select(dim, frames),), "dynamic_shapes": shapes}


def agree(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether two ways of computing one result differ by rounding alone."""
    if actual.shape != expected.shape:
        return False
    if not expected.is_floating_point() or expected.numel() == 0:
        return torch.equal(actual, expected)
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(actual, expected, rtol=0, atol=3e-4 * scale + 1e-7, equal_nan=True)
