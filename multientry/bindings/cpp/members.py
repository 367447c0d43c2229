"""One method of the file, as a member of the generated class."""

from collections.abc import Iterable, Sequence

from attrs import frozen

from multientry.header.names import identifiers
from multientry.header.tables import as_tensor, scalar_type
from multientry.header.text import comment, number_literal
from multientry.sessions.notation import python_signature
from multientry.state.manifest import Method
from multientry.state.signature import (
    GroupSpec,
    Leaf,
    LiteralSpec,
    NumberSpec,
    Signature,
    TensorSpec,
    leaves,
)

_NUMBER_TYPES = {"bool": "bool", "int": "std::int64_t", "float": "double"}


@frozen
class Member:
    """The lines of a member, and the names in them that came from the user."""

    lines: tuple[str, ...]
    names: tuple[str, ...]


def member(
    method: Method, index: int, name: str, struct: str, support: str, taken: Iterable[str]
) -> Member:
    """`struct` names the result if it needs one. No argument or field gets a `taken` name."""
    inputs, outputs = method.signature.inputs(), method.signature.outputs()
    taken = {*taken, struct}
    arguments = identifiers([path for path, _ in inputs], taken)
    types = [_result_type(leaf) for _, leaf in outputs]
    fields: list[str] = []
    definition: list[str] = []
    if _is_array(method, types):
        array = f"std::array<{types[0] if types else 'std::int64_t'}, {len(types)}>"
        returned, call = f"Result<{array}>", f"multientry_call<{array}>"
    elif not outputs:
        returned, call = "Error", "multientry_run"
    elif len(outputs) == 1:
        returned, call = f"Result<{types[0]}>", f"multientry_call<{types[0]}>"
    else:
        fields = identifiers([path.removeprefix("result") for path, _ in outputs], taken)
        body = [f"  {type_} {field};" for type_, field in zip(types, fields, strict=True)]
        definition = [f"struct {struct} {{", *body, "};", ""]
        returned, call = f"Result<{struct}>", f"multientry_call<{', '.join([struct, *types])}>"

    specs = [spec for _, spec in inputs]
    parameters = ", ".join(map(_parameter, arguments, specs, _defaults(method.signature)))
    values = ", ".join(_value(*pair, support) for pair in zip(arguments, specs, strict=True))
    lines = (
        *definition,
        *comment(_description(method)),
        f"{returned} {name}({parameters}) {{",
        f"  return {call}({index}, {{{values}}});",
        "}",
    )
    return Member(lines, (name, *arguments, *fields, *([struct] if fields else [])))


def _is_array(method: Method, types: Sequence[str]) -> bool:
    """A flat list of one type is an array. So is a constant that is such a tuple, or is empty."""
    result = method.signature.result
    sequences = ("list", "tuple") if method.role == "constant" else ("list",)
    return (
        isinstance(result, GroupSpec)
        and result.type in sequences
        and not any(isinstance(item, GroupSpec) for item in result.items)
        and len(types) == len(result.items)
        and len(set(types)) in ((0, 1) if method.role == "constant" else (1,))
    )


def _result_type(leaf: Leaf) -> str:
    if isinstance(leaf, NumberSpec):
        return _NUMBER_TYPES[leaf.type]
    return "Tensor" if isinstance(leaf, TensorSpec) else "std::string"


def _defaults(signature: Signature) -> list[str | None]:
    """For each input, its default. C++ allows them only in a run at the end."""
    defaults: list[str | None] = []
    for parameter in signature.parameters:
        for place, (_, leaf) in enumerate(leaves(parameter.spec, parameter.name)):
            if isinstance(leaf, NumberSpec) and parameter.default is not None:
                defaults.append(number_literal(parameter.default[place]))
            elif not isinstance(leaf, LiteralSpec):
                defaults = [None] * (len(defaults) + 1)
    return defaults


def _parameter(name: str, spec: TensorSpec | NumberSpec, default: str | None) -> str:
    type_ = _NUMBER_TYPES[spec.type] if isinstance(spec, NumberSpec) else "TensorRef"
    return f"{type_} {name}" + (f" = {default}" if default else "")


def _value(name: str, spec: TensorSpec | NumberSpec, support: str) -> str:
    if isinstance(spec, TensorSpec):
        return name
    return f"{support}::number<{scalar_type(as_tensor(spec).dtype, support)}>({name})"


def _description(method: Method) -> str:
    plain = "Sets state back to its initial values." if method.role == "reset" else ""
    signature = f"{method.name}{python_signature(method.signature)}"
    return "\n".join(filter(None, [signature, method.doc or plain]))
