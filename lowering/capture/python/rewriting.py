"""Copies of the traced functions that hand their calls and their branches to the tracer.

Python gives `len(x)`, `int(x)` and `if x:` no way to work on a value that is known only at run
time. Replacing the builtins would change every thread, so each function is compiled again from its
source, with hooks. The original is never touched, and one without source runs as it is.
"""

import ast
import copy
import functools
from types import CodeType
from typing import Any

from attrs import astuple

from multientry.lowering.capture.python import syntax
from multientry.lowering.capture.python.syntax import Region

# The compiler takes no object as a constant, so this text holds the place of the hooks.
_HOOKS = "multientry's hooks"
_REGION = "_multientry_region"


@functools.lru_cache(maxsize=4096)
def rewritten(code: CodeType, path: str, regions: frozenset[Region], hooks: Any) -> CodeType:
    """`path` is that of the code, which equal code from another file does not share."""
    definition = syntax.definition_of(code)
    if definition is None:
        return code
    module, position = definition
    module = _Calls().visit(copy.deepcopy(module))
    if regions:
        module = _Regions(path, regions).visit(module)
    new = syntax.namesakes(syntax.compiled(ast.fix_missing_locations(module), code), code)[position]
    return _bound(new, hooks) if new.co_freevars == code.co_freevars else code


def _bound(code: CodeType, hooks: Any) -> CodeType:
    """Each code object gets the hooks as a constant, which also marks it as rewritten."""

    def bind(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _bound(constant, hooks)
        return hooks if isinstance(constant, str) and constant == _HOOKS else constant

    return code.replace(co_consts=(*map(bind, code.co_consts), hooks))


def _hook(name: str, *args: ast.expr) -> ast.Call:
    call = ast.Call(ast.Attribute(ast.Constant(_HOOKS), name, ast.Load()), list(args), [])
    return ast.copy_location(call, args[0])


def _statements(source: str, at: ast.stmt) -> list[Any]:
    """Statements of our own, which a traceback shows at the first line of the user's."""
    statements = ast.parse(source.replace("HOOKS", repr(_HOOKS))).body
    place = {"lineno": at.lineno, "end_lineno": at.lineno, "col_offset": 0, "end_col_offset": 0}
    for node in (node for statement in statements for node in ast.walk(statement)):
        vars(node).update(place)
    return statements


def _may_vary(key: ast.expr) -> bool:
    if isinstance(key, ast.Tuple):
        return any(map(_may_vary, key.elts)) and ast.Slice not in map(type, key.elts)
    return not isinstance(key, ast.Constant | ast.Slice | ast.Starred)


def _as_key(key: Any) -> Any:
    return _hook("known", key) if key is not None and _may_vary(key) else key


class _Calls(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        node.func = _hook("callee", node.func)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Compare(_, [ast.Is() | ast.IsNot()], [ast.Constant(True | False)]):
                node.left = _hook("identity", node.left)
            case ast.Compare(left, [ast.In() | ast.NotIn()], [right]) if _may_vary(left):
                node.comparators = [_hook("keyed", right)]
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        node.value = _hook("keyed", node.value) if _may_vary(node.slice) else node.value
        return node

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        self.generic_visit(node)
        node.keys = list(map(_as_key, node.keys))
        return node

    def visit_Set(self, node: ast.Set) -> ast.expr:
        self.generic_visit(node)
        node.elts = list(map(_as_key, node.elts))
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        return _hook("power", node.left, node.right) if isinstance(node.op, ast.Pow) else node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        parts = []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                spec = self.visit(part.format_spec or ast.Constant(""))
                part = _hook("shown", self.visit(part.value), ast.Constant(part.conversion), spec)
            parts.append(part)
        return ast.copy_location(_hook("joined", *parts), node) if parts else node


class _Regions(ast.NodeTransformer):
    """Moves each region into a function, so that the tracer can run it once for each path."""

    def __init__(self, path: str, regions: frozenset[Region]) -> None:
        self._path, self._regions = path, regions
        self._globals: set[str] = set()
        self._receiver = ""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        outer = self._globals, self._receiver
        own = [each for statement in node.body for each in syntax.own_nodes(statement)]
        self._globals = {
            name for each in own if isinstance(each, ast.Global) for name in each.names
        }
        self._receiver = next((a.arg for a in (*node.args.posonlyargs, *node.args.args)), "")
        self.generic_visit(node)
        self._globals, self._receiver = outer
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.simple = 0  # A name that is nonlocal can take no other kind of annotation.
        return node

    def generic_visit(self, node: ast.AST) -> ast.AST:
        super().generic_visit(node)
        for field, block in ast.iter_fields(node):
            if isinstance(block, list) and block and isinstance(block[0], ast.stmt):
                is_turn = field == "body" and isinstance(node, ast.For | ast.While)
                setattr(node, field, self._block(block, is_turn))
        return node

    def _block(self, block: list[ast.stmt], is_turn: bool) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        for statement in reversed(block):
            where = (self._path, statement.lineno, statement.col_offset)
            own = [statement]
            if (region := Region(*where, "loop")) in self._regions:
                own = self._loop(region, statement)
            if (region := Region(*where, "statement")) in self._regions:
                own = self._moved(region, statement, own)
            done = own + done
            if (region := Region(*where, "rest")) in self._regions:
                done = self._moved(region, statement, done, is_turn)
        return done

    def _loop(self, region: Region, loop: Any) -> list[ast.stmt]:
        if isinstance(loop, ast.While):
            start, turn = [], _statements("if not 0: break", loop)
            turn[0].test.operand = loop.test
        else:
            counter = f"_multientry_counter_{loop.lineno}"
            start = _statements(f"{counter} = HOOKS.counter()", loop)
            start[0].value.args = loop.iter.args
            turn = _statements(
                f"if HOOKS.is_done({counter}): break\n_ = HOOKS.take({counter})", loop
            )
            turn[1].targets = [loop.target]
        return start + self._moved(region, loop, turn + loop.body, is_turn=True)

    def _moved(
        self, region: Region, first: ast.stmt, block: list[ast.stmt], is_turn: bool = False
    ) -> list[ast.stmt]:
        """The function returns how the block ended, and the code after it ends that way too."""
        names = sorted({name for each in block for name in syntax.assigned_names(each)})
        scopes = {name: "global" if name in self._globals else "nonlocal" for name in names}
        declared = "".join(f"{scope} {name}; " for name, scope in scopes.items())
        lines = [f"if False: {name} = None" for name in names]
        lines.append(f"def {_REGION}(): {declared}return 'end', None")
        call = f"HOOKS.region({_REGION}, {astuple(region)!r})"
        lines.append(f"_multientry_end, _multientry_result = {call}")
        leaving = _Leaving({jump for each in block for jump in syntax.jumps(each)}, is_turn)
        block = [leaving.visit(_Super(self._receiver).visit(each)) for each in block]
        for end in sorted(leaving.ends - {"end"}) if region.kind != "loop" else ():
            value = "_multientry_result" if end == "return" else ""
            lines.append(f"if _multientry_end == {end!r}: {end} {value}")
        statements = _statements("\n".join(lines), first)
        statements[len(names)].body[-1:-1] = block
        return statements


class _Leaving(ast.NodeTransformer):
    def __init__(self, jumps: set[ast.stmt], is_turn: bool) -> None:
        self._jumps, self._is_turn = jumps, is_turn
        self.ends: set[str] = set()

    def visit(self, node: ast.AST) -> Any:
        if node not in self._jumps:
            return self.generic_visit(node)
        assert isinstance(node, ast.stmt)
        end = type(node).__name__.lower()
        end = "end" if end == "continue" and self._is_turn else end
        self.ends.add(end)
        (new,) = _statements(f"return {end!r}, None", node)
        new.value.elts[1] = getattr(node, "value", None) or new.value.elts[1]
        return new


class _Super(ast.NodeTransformer):
    """`super()` finds its object among the arguments of the function that it is in."""

    def __init__(self, receiver: str) -> None:
        self._receiver = receiver

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Call(args=[ast.Name("super")]), []):
                node.args = [ast.Name(name, ast.Load()) for name in ("__class__", self._receiver)]
        return node
