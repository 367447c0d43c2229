"""A Swift class over ExecuTorch's Swift package. `Multientry.swift` is the code that all share."""

from importlib import resources

from multientry.bindings.comments import comment
from multientry.bindings.description import Argument, Call, reset_selector
from multientry.bindings.names import IN_APPS
from multientry.bindings.phones import ABOUT, Dialect, special
from multientry.state.manifest import Manifest
from multientry.state.signature import NumberSpec

_SUPPORT = "Multientry.swift"
_KEYWORDS = """
    any as associatedtype async await break case catch class continue default defer deinit do each
    else enum extension fallthrough false fileprivate for func guard if import in init inout
    internal is let nil operator precedencegroup private protocol public repeat rethrows return self
    some static struct subscript super switch throw throws true try typealias var where while
"""
_CLASS = """\
public final class {name} {{
  private let session: MultientrySession

  private init(session: MultientrySession) {{
    self.session = session
  }}

  // Checks the file, and starts at the initial state.
  public convenience init(path: String) throws {{
    self.init(session: try MultientrySession(path, "{digest}", {selectors}))
  }}

  // Sets all state to its initial values.
  public func resetState() throws {{
    try session.reset()
  }}

  // A second session, from a copy of this one's state.
  public func fork() throws -> {name} {{
    return {name}(session: try session.fork())
  }}

  // Saves the state to a file, which Python and the other bindings read too.
  public func snapshot(path: String) throws {{
    try session.snapshot(path)
  }}

  // Reads the state from such a file. If it does not fit, nothing changes.
  public func restore(path: String, allowOtherWeights: Bool = false) throws {{
    try session.restore(path, allowOtherWeights)
  }}"""


def swift_files(manifest: Manifest, name: str) -> dict[str, str]:
    name += "_" * (name in {*IN_APPS, "Module", "Value", "Data"} or name.startswith("Multientry"))
    selectors = f"{reset_selector(manifest)}, {len(manifest.methods) + 1}"
    lines = [
        *comment(ABOUT),
        "",
        _CLASS.format(name=name, digest=manifest.interface(), selectors=selectors),
        *_Swift().members(manifest, name),
        "}\n",
    ]
    support = (resources.files(__name__) / _SUPPORT).read_text("ascii")
    return {f"{name}.swift": "\n".join(lines), _SUPPORT: support}


class _Swift(Dialect):
    keywords = frozenset(_KEYWORDS.split())

    def __init__(self) -> None:
        self.numbers = {"bool": "Bool", "int": "Int", "float": "Double"}
        self.elements = {"bool": "Bool", "float32": "Float", "float64": "Double"}
        for bits in (8, 16, 32, 64):
            self.elements |= {f"int{bits}": f"Int{bits}", f"uint{bits}": f"UInt{bits}"}

    def text(self, value: str) -> str:
        # Swift's strings cannot hold half of a surrogate pair.
        spelled = (
            each if " " <= each <= "~" and each not in '"\\' else f"\\u{{{ord(each):x}}}"
            for each in value.encode(errors="replace").decode()
        )
        return f'"{"".join(spelled)}"'

    def number(self, value: bool | int | float, kind: str) -> str:
        if kind == "float":
            return special(value, "Double.nan", "Double.infinity")
        return str(bool(value)).lower() if kind == "bool" else str(int(value))

    def array(self, element: str) -> str:
        return f"[{element}]"

    def parameter(self, name: str, type_: str, argument: Argument) -> str:
        if not isinstance(argument.spec, NumberSpec):
            return f"{name}: {'inout ' * argument.spec.mutated}{type_}"
        if argument.default is None:
            return f"{name}: {type_}"
        return f"{name}: {type_} = {self.number(argument.default, argument.spec.type)}"

    def record(self, name: str, fields: list[tuple[str, str]]) -> list[str]:
        members = (f"  public let {key}: {kind}" for key, kind in fields)
        return [f"public struct {name} {{", *members, "}"]

    def built(self, name: str, fields: list[tuple[str, str]]) -> str:
        return f"{name}({', '.join(f'{key}: {value}' for key, value in fields)})"

    def maybe(self, condition: str, value: str) -> str:
        return f"({condition} ? {value} : nil)"

    def passing(
        self, label: str, data: str, shape: str | None, lanes: int, rules: list[str]
    ) -> str:
        sizes = ", ".join(f"({rule})" for rule in rules)
        return f"try request.add({label}, {data}, {shape or 'nil'}, {lanes}, [{sizes}])"

    def reading(self, element: str, lanes: int, sizes: str) -> str:
        return f"reply.nextTensor({element}.self, {lanes}, [{sizes}])"

    def function(
        self, call: Call, head: tuple[str, str, str], body: tuple[list[str], ...]
    ) -> list[str]:
        (name, parameters, type_), (before, outputs, changed, result) = head, body
        uses_reply = changed or any(output.startswith("reply.") for output in outputs)
        lines = [
            f"let request = MultientryRequest({self.text(call.method.name)}, {call.selector})",
            *before,
            f"{'let reply' if uses_reply else '_'} = try session.call(request)",
            *(f"let output{place} = {value}" for place, value in enumerate(outputs)),
            *(f"reply.nextInto(&{array})" for array in changed),
            *(f"return {value}" for value in result),
        ]
        declared = f"public func {name}({parameters}) throws{f' -> {type_}' * bool(type_)} {{"
        return [*["@discardableResult"] * bool(type_), declared, *(f"  {x}" for x in lines), "}"]
