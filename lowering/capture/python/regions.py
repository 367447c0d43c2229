"""Moving a region of a function into a function of its own, which the tracer can run many times."""

import ast
from typing import Any

from attrs import astuple

from multientry.lowering.capture.python import syntax
from multientry.lowering.capture.python.syntax import Region, statements

_REGION = "_multientry_region"


class Regions(ast.NodeTransformer):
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
            start, turn = [], statements("if not 0: break", loop)
            turn[0].test.operand = loop.test
        else:
            counter = f"_multientry_counter_{loop.lineno}"
            start = statements(f"{counter} = HOOKS.counter()", loop)
            start[0].value.args = loop.iter.args
            turn = statements(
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
        new = statements("\n".join(lines), first)
        new[len(names)].body[-1:-1] = block
        return new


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
        (new,) = statements(f"return {end!r}, None", node)
        new.value.elts[1] = getattr(node, "value", None) or new.value.elts[1]
        return new


class _Super(ast.NodeTransformer):
    """`super()` finds its object among the arguments of the function that it is in."""

    def __init__(self, receiver: str) -> None:
        self._receiver = receiver

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name("super"), []):
                node.args = [ast.Name(name, ast.Load()) for name in ("__class__", self._receiver)]
        return node
