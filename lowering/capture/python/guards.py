"""Guards, which are statements that only require a fact: `assert fact`, and `if not fact: raise`.

Python asks for a bool there that may be known only at run time. The trace goes on with the answer
that passes, and the file checks it.
"""

import ast
import functools

from multientry.lowering.capture.model.lines import current_place
from multientry.lowering.capture.python.syntax import tree_of

# These ask for several bools, of which not all need to have one answer.
_CHOICES = (ast.BoolOp, ast.IfExp, ast.In, ast.NotIn, ast.Lambda)
_CHOOSERS = ("any", "max", "min", "sorted")


def guard_answer() -> bool | None:
    """The answer to every bool that the user's current statement asks for, if it needs one."""
    path, number = current_place()
    tree = tree_of(path)
    return _guards(tree).get(number) if tree else None


@functools.lru_cache(maxsize=64)
def _guards(tree: ast.Module) -> dict[int, bool | None]:
    guards: dict[int, bool | None] = {}
    for node in ast.walk(tree):
        match node:
            case ast.Assert(test) | ast.If(test, [ast.Raise()]):
                truth = _truth(test, isinstance(node, ast.Assert))
                lines = range(node.lineno, (test.end_lineno or node.lineno) + 1)
                guards |= dict.fromkeys(lines, truth)
    for node in ast.walk(tree):  # An error that is caught is a branch like any other.
        if isinstance(node, ast.Try) and node.handlers:
            guards |= dict.fromkeys(range(node.lineno, node.handlers[0].lineno))
    return guards


def _truth(test: ast.expr, wanted: bool) -> bool | None:
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return _truth(operand, not wanted)
        case ast.BoolOp(op, parts) if isinstance(op, ast.And) == wanted:
            first, *others = (_truth(part, wanted) for part in parts)
            return first if all(other == first for other in others) else None
        case ast.Compare(_, [_, _, *_]) if not wanted:
            return None
    return None if any(map(_chooses, ast.walk(test))) else wanted


def _chooses(node: ast.AST) -> bool:
    return isinstance(node, _CHOICES) or (isinstance(node, ast.Name) and node.id in _CHOOSERS)
