"""The error for a model that no recipe takes, with the code that exports it."""

import re
from typing import Any

import transformers

from multientry.state.errors import ErrorWithCode

_SCRIPT = """\
import torch, transformers, multientry
model = transformers.{kind}.from_pretrained({source!r}, dtype=torch.float32)
builder = multientry.Builder(model)
x = {example}
builder.method(lambda model, x: model({argument}=x)[0], name="run", example=(x,){shapes})
"""


def generates_text(config: Any) -> bool:
    """False for a checkpoint with another head, although its type of model has a decoder too."""
    saved = _saved_class(config)
    if saved is not None and saved.can_generate():
        return True
    if saved is not None and saved is not _base_class(config):
        return False
    is_decoder = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    return is_decoder or type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING


def no_recipe(source: str, config: Any) -> ErrorWithCode:
    kind = _saved_class(config) or _base_class(config)
    argument = getattr(kind, "main_input_name", "input_ids")
    example, shapes = _example(config, argument)
    name = getattr(kind, "__name__", "AutoModel")
    head = " ".join(re.findall("[A-Z]+(?![a-z])|[A-Z][a-z]+", name.partition("For")[2]))
    purpose = f"for {head.lower()}" if head else f"that encodes {argument}"
    return ErrorWithCode(
        f"{source} is a {name}: a {config.model_type} model {purpose}, which generates no text. "
        "No recipe takes it.",
        "Save these lines as my_model.py, and run: multientry export my_model.py:builder -o FILE",
        code=_SCRIPT.format(
            kind=name, source=source, example=example, argument=argument, shapes=shapes
        ),
    )


def _saved_class(config: Any) -> Any:
    names = config.architectures or ()
    found = (getattr(transformers, name, None) for name in names if name.isidentifier())
    return next((kind for kind in found if hasattr(kind, "can_generate")), None)


def _base_class(config: Any) -> Any:
    found = transformers.MODEL_MAPPING.get(type(config), None)
    return found[0] if isinstance(found, tuple) else found


def _example(config: Any, argument: str) -> tuple[str, str]:
    """The code for an input, and for its dynamic shapes."""
    if argument == "pixel_values":
        size = getattr(config, "image_size", 224)
        height, width = (size, size) if isinstance(size, int) else size
        return f"torch.rand(1, {getattr(config, 'num_channels', 3)}, {height}, {width})", ""
    if argument == "input_values":
        return "torch.rand(1, 16_000)", ""
    if argument == "input_ids":
        longest = min(getattr(config, "max_position_embeddings", 128), 128)
        length = f'torch.export.Dim("length", max={longest})'
        return "torch.full((1, 8), 5)", f", dynamic_shapes=({{1: {length}}},)"
    return f"...  # One example of {argument}, as the model's processor gives it.", ""
