"""The Python for each operator that only TorchScript has, as text with a place for each input."""

# Each translation starts with this. Where Python raises, TorchScript gives what a tensor would.
PRELUDE = """\
def wide(number):
    return torch.tensor(number, dtype=torch.float64)

def divided(a, b):
    return a / b if b != 0 else (wide(a) / wide(b)).item()

def from_math(name, *numbers):
    try:
        return getattr(math, name)(*numbers)
    except (ValueError, OverflowError):
        return getattr(torch, name)(*[wide(number) for number in numbers]).item()
"""

_INFIX = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "remainder": "%"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INFIX |= {"__and__": "&", "__or__": "|", "__xor__": "^", "__lshift__": "<<", "__rshift__": ">>"}
_INFIX |= {"__is__": "is", "__isnot__": "is not"}
_BUILTINS = "abs all any bin chr dict divmod hex len list max min oct ord round sorted str sum"
_MATH = "ceil floor fabs gcd copysign isnan isinf isfinite atan2 degrees radians factorial erf erfc"
_PARTIAL_MATH = "sqrt exp expm1 log1p log10 sin cos tan asin acos atan sinh cosh tanh fmod lgamma"
_METHODS = "append extend insert pop clear remove reverse copy count get setdefault update popitem"
_METHODS += " size stride element_size cpu format"
_ATTRIBUTES = "device requires_grad grad data is_cuda is_cpu is_mps is_xpu is_meta is_sparse mT mH"
_ATTRIBUTES += " is_nested is_quantized is_mkldnn nbytes itemsize"
_UNCHANGED = "unchecked_cast unchecked_unwrap_optional _unwrap_optional Size"

# `{all}` stands for every input, and `{rest}` for all but the first. A name may have an overload.
TEMPLATES = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    **{name: f"{name}({{all}})" for name in _BUILTINS.split()},
    **{name: f"math.{name}({{all}})" for name in _MATH.split()},
    **{name: f"from_math({name!r}, {{all}})" for name in _PARTIAL_MATH.split()},
    **{name: f"{{0}}.{name}({{rest}})" for name in _METHODS.split()},
    **{name: f"{{0}}.{name}" for name in _ATTRIBUTES.split()},
    **{name: f"list({{0}}.{name}())" for name in ("keys", "values", "items")},
    **dict.fromkeys(_UNCHANGED.split(), "{0}"),
    **dict.fromkeys(["log.int", "log.float", "log.Scalar"], "from_math('log', {0})"),
    **dict.fromkeys(["index.list_int", "index.list_float", "index.list_str"], "{0}.index({1})"),
    **dict.fromkeys(["__getitem__", "select", "TupleIndex"], "{0}[{1}]"),
    **dict.fromkeys(["Int", "IntImplicit"], "int({0})"),
    **dict.fromkeys(["Float", "FloatImplicit"], "float({0})"),
    **dict.fromkeys(["ListUnpack", "TupleUnpack"], "{0}"),
    **dict.fromkeys(["warn", "Print", "_get_tracing_state"], "None"),
    **dict.fromkeys(["has_torch_function", "is_autocast_enabled", "_is_tracing"], "False"),
    "Bool": "bool({0})",
    "ScalarImplicit": "{0}.item()",
    "NumToTensor": "wide({0}) if isinstance({0}, float) else torch.tensor({0})",
    "ListConstruct": "[{all}]",
    "EnumValue": "{0}.value",
    "EnumName": "{0}.name",
    "__not__": "not {0}",
    "__contains__": "{1} in {0}",
    "__range_length": "max(0, -(({0} - {1}) // {2}))",
    "__derive_index": "{1} + {0} * {2}",
    "_set_item": "{0}.__setitem__({1}, {2}) or {0}",
    "Delete": "{0}.pop({1})",
    "add_": "{0}.extend({1}) or {0}",
    "append": "{0}.append({1}) or {0}",
    "sort": "{0}.sort(reverse={1})",
    "slice": "{0}[{1}:{2}:{3}]",
    "neg": "-{0}",
    "div": "divided({0}, {1})",
    "pow": "from_math('pow', {0}, {1})",
    "pow.int_to_int": "{0} ** {1}",
    "size": "list({0}.shape)",
    "stride": "list({0}.stride())",
    "numpy_T": "{0}.T",
    "dtype": "NUMBERED_DTYPES[{0}.dtype]",
    "layout": "0",
    "type": "{0}.type",
    "tolist": "{0}.tolist()",
    "tensor": "torch.tensor({0}, dtype=DTYPES.get({1}))",
    "as_tensor": "torch.as_tensor({0}, dtype=DTYPES.get({1}))",
    "to.prim_Device": "{0}.to(dtype=DTYPES.get({2}, {0}.dtype), copy={4})",
    "to.prim_dtype": "{0}.to(dtype=DTYPES.get({1}, {0}.dtype), copy={3})",
    "copy_.int": "{0}.fill_({1})",
    "copy_.float": "{0}.fill_({1})",
    "copy_.Tensor": "{0}.copy_({1})",
    "index.Tensor_hacked_twin": "{0}[tuple({1})]",
    "index_put.hacked_twin": "{0}.index_put({rest})",
    "index_put_.hacked_twin": "{0}.index_put_({rest})",
    "broadcast_shapes": "list(torch.broadcast_shapes({all}))",
    "_infer_size": "list(torch.broadcast_shapes({all}))",
    "is_grad_enabled": "torch.is_grad_enabled()",
    "is_scripting": "True",
    "__interpolate": "torch.nn.functional.interpolate({all})",
    "RaiseException": "raise torch.jit.Error({0})",
}

# PyTorch has these operators too, but the tracer knows them as methods: they give a number that
# may be known only at run time, or a view or a copy as the strides decide.
AS_METHODS = {
    **{name: f"{{0}}.{name}({{rest}})" for name in ("dim", "numel", "item", "equal", "reshape")},
    **{name: f"{{0}}.{name}({{rest}})" for name in ("reshape_as", "flatten", "ravel", "allclose")},
    "size": "{0}.size({1})",
    "stride": "{0}.stride({1})",
    "is_nonzero": "bool({0})",
    "is_floating_point": "{0}.is_floating_point()",
    "contiguous": "{0}.contiguous(memory_format=MEMORY_FORMATS[{1}])",
}
