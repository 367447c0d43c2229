"""A program as a tree of forms: growing one from a seed, writing it out, and making it smaller."""

import ast
import random
import re
import textwrap

from attrs import evolve, frozen

from python_programs import definitions, language, loops, plain

_HOLE = re.compile(r"\$([A-Za-z])(\d?)")
_STATEMENTS, _PLACES = "SJ", "IFBT"


@frozen
class Tree:
    """`children` fill the holes of `form`, in order."""

    kind: str
    form: str
    children: tuple = ()

    def text(self):
        filling = dict(zip(_holes(self.form), self.children, strict=True))

        def fill(hole):
            child = filling[_key(hole)]
            if child.kind not in _STATEMENTS:
                return f"({child.text()})"
            margin = self.form[: hole.start()].rpartition("\n")[2]
            return child.text().replace("\n", f"\n{margin}")

        return _HOLE.sub(fill, self.form)

    def walk(self):
        yield self
        for child in self.children:
            yield from child.walk()

    def smaller(self):
        """Trees that differ from this one in one place, those that lose the most first."""
        simplest = Tree(self.kind, plain.LEAVES[{"J": "S", "n": "i"}.get(self.kind, self.kind)][0])
        if self.form != simplest.form:
            yield simplest
        yield from (tree for tree in list(self.walk())[1:] if tree.kind == self.kind)
        yield from self.with_a_smaller_child()

    def with_a_smaller_child(self):
        for at, child in enumerate(self.children):
            for other in child.smaller():
                yield evolve(self, children=(*self.children[:at], other, *self.children[at + 1 :]))


def _key(hole):
    return hole[1], hole[2] or hole.start()


def _holes(form):
    return list(dict.fromkeys(map(_key, _HOLE.finditer(form))))


def grown(rng: random.Random, with_loops):
    """Few of its forms are unusual, since one that export refuses hides all the others."""
    special = loops if with_loops else language

    def grow(kind, depth, share):
        is_leaf = depth <= 0 or kind in _PLACES or kind == "n"
        usual, unusual = (each.LEAVES if is_leaf else each.FORMS for each in (plain, special))
        is_unusual = kind in unusual and (kind not in usual or rng.random() < share)
        form = rng.choice((unusual if is_unusual else usual)[kind])
        # A plain form is there to carry an unusual one.
        share = 0.15 if is_unusual else 0.3 if is_leaf else 0.75

        def child(own):
            if own in _PLACES:
                return grow(own, 0, 0.2)
            deeper = depth if kind == "n" else depth - rng.choice([1, 1, 2] if is_unusual else [1])
            if own in _STATEMENTS:
                return grow(own, max(deeper, depth - 1), 0.3)
            return grow(own, deeper, share if deeper > 0 else 0.12)

        return Tree(kind, form, tuple(child(own) for own, _ in _holes(form)))

    count = rng.choice([2, 3, 3] if with_loops else [1, 2, 2, 3])
    body = [grow("S", 2, 0.75 if with_loops else 0.4) for _ in range(count)]
    text = "".join(statement.text() for statement in body)
    for container, form in loops.FILLERS.items() if with_loops else ():
        if container in text and form.partition("$")[0] not in text:
            body.insert(0, Tree("S", form, tuple(grow(own, 0, 0.2) for own, _ in _holes(form))))
    return Tree("body", "\n".join(["$S"] * len(body)), tuple(body))


def shrunk(body, still_fails):
    """The smallest body found for which `still_fails` holds."""
    tried = set()
    while True:
        for other in body.with_a_smaller_child():
            if other not in tried and still_fails(other):
                body = other
                break
            tried.add(other)
        else:
            return body


def source_of(body, with_loops):
    """A module with the class `Model`, whose `step` returns each place that it assigns."""
    places = dict.fromkeys(tree.form for tree in body.walk() if tree.kind in _PLACES)
    results = [f"{place} * 1" if re.search(r"\bt\b|total", place) else place for place in places]
    text = f"{body.text()}\nreturn RESULT".replace("RESULT", f"({', '.join([*results, 'x[0]'])},)")
    text = re.sub(r"^pass\n", "", text, flags=re.M)
    step = [*_named(definitions.LOCALS, text), text]
    attributes = _named(definitions.ATTRIBUTES, text.replace("f'gain", "self.gain0 self.gain1 "))
    members = [
        *_named(definitions.CLASS, text, before=r"\."),
        _function("__init__(self)", ["super().__init__()", *attributes]),
        _function(f"step(self, x{', xs, k' * with_loops})", step),
    ]
    model = "class Model(nn.Module):\n" + textwrap.indent("\n".join(members), "    ")
    return ast.unparse(ast.parse("\n".join([*_named(definitions.MODULE, model), model]))) + "\n"


def _function(head, lines):
    return f"def {head}:\n" + textwrap.indent("\n".join(lines), "    ")


def _named(table, text, before=r"(?<![\w.'])"):
    """The definitions that a text needs. Each may need those before it."""
    needed = []
    for name, definition in reversed(table.items()):
        if name in text and re.search(rf"{before}{re.escape(name)}\b(?!')", text):
            needed.append(definition)
            text += f"\n{definition}"
    return needed[::-1]
