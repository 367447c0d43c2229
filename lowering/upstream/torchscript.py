"""What a TorchScript module holds. It lives in C++, and nothing public lists it."""

from typing import Any

import torch

ScriptMethod, ScriptObject = torch.ScriptMethod, torch.ScriptObject
# The wrapper's own entries in its `__dict__`.
WRAPPERS_OWN = ("_c", "_initializing", "_concrete_type", "_actual_script_module", "_methods")
NUMBERED_DTYPES: dict[Any, int] = {
    **{torch.uint8: 0, torch.int8: 1, torch.int16: 2, torch.int32: 3, torch.int64: 4},
    **{torch.float16: 5, torch.float32: 6, torch.float64: 7, torch.complex64: 9},
    **{torch.complex128: 10, torch.bool: 11, torch.bfloat16: 15},
}


def wrapper_of(module: Any) -> Any:
    """A traced module, or one of a subclass of `ScriptModule`, forwards to another wrapper."""
    return vars(module).get("_actual_script_module", module)


def compiled_of(module: Any) -> Any:
    return wrapper_of(module)._c


def class_name(compiled: Any) -> str:
    return compiled._type().name()


def methods_of(compiled: Any) -> dict[str, Any]:
    return {name: compiled._get_method(name) for name in compiled._method_names()}


def attributes_of(compiled: Any) -> dict[str, Any]:
    """These include its parameters, its buffers and its children."""
    return dict(torch._C._jit_debug_module_iterators(compiled)["named_attributes"])  # type: ignore[attr-defined]


def parsed_schema(text: str) -> torch.FunctionSchema:
    return torch._C.parse_schema(text)


def is_dispatched(schema: torch.FunctionSchema) -> bool:
    """Whether it is one of PyTorch's operators, and not one that only TorchScript has."""
    return torch._C._dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."))
