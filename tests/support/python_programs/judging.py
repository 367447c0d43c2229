"""Exporting one program, and calling it beside eager."""

import itertools
import math
import random
import re
import sys
import tempfile
import traceback
import types
from pathlib import Path

import torch
from attrs import frozen
from torch.export import Dim

import multientry
from multientry.state.errors import Refusal
from multientry.verification import Mismatch
from python_programs.trees import grown, source_of

CALLS = 16
_MODULES = itertools.count()


@frozen
class Verdict:
    """`word` is "match", "refused", "wrong" or "crashed". Those of a `kind` look alike."""

    word: str
    kind: str = ""
    detail: str = ""


@frozen
class Trial:
    """All that a seed decides, apart from the program's body."""

    seed: int
    with_loops: bool = False
    verify: bool = False

    def body(self):
        """The first that eager accepts most calls of."""
        rng = random.Random(f"{self.seed} {self.with_loops}")
        with tempfile.TemporaryDirectory() as folder:
            while True:
                body = grown(rng, self.with_loops)
                eager = _Eager(self._saved(body, folder))
                outcomes = [eager.call(arguments) for arguments in self.calls()]
                if sum(isinstance(each, Exception) for each in outcomes) < CALLS / 2:
                    return body

    def calls(self):
        """Tensors hold halves, so that their rounding cannot tip a branch."""
        rng = random.Random(self.seed)

        def halves(count):
            return [rng.randint(-6, 6) / 2 for _ in range(count)]

        for number in range(CALLS):
            x = torch.tensor(halves(3))
            if self.with_loops:
                rows = rng.choice([1, 2, 3, 5, 8, 12]) if number else 4
                yield x, torch.tensor(halves(3 * rows)).view(rows, 3), rng.randint(0, 5)
                continue
            if number > CALLS / 2 and rng.random() < 0.3:
                x[1] = rng.choice([math.nan, math.inf, -math.inf, 2.0**100, -0.0])
            yield (x,)

    def judge(self, body):
        with tempfile.TemporaryDirectory() as folder:
            path = self._saved(body, folder)
            try:
                return self._judge(path)
            except Mismatch as error:
                return Verdict("wrong", "the export's own check fails", str(error))
            except multientry.Error as error:
                word = "crashed" if "bug in multientry" in str(error) else "refused"
                return Verdict(word, _kind(error) + ", with no line" * (not error.line), str(error))
            except Exception as error:
                where = traceback.extract_tb(error.__traceback__)[-1].name
                kind = f"{type(error).__name__} in {where}"
                return Verdict("crashed", kind, traceback.format_exc(-4))

    def _saved(self, body, folder):
        """Where code is installed must not change what it computes."""
        path = Path(folder, "site-packages" if self.seed % 8 == 7 else "src", "program.py")
        path.parent.mkdir(exist_ok=True)
        path.write_text(source_of(body, self.with_loops))
        return path

    def _judge(self, path):
        exported, eager = _Eager(path), _Eager(path)
        builder = multientry.Builder(exported.model, max_length=64 if self.with_loops else None)
        shapes = (None, {0: Dim("rows", min=1, max=12)}, None) if self.with_loops else None
        builder.method(exported.model.step, example=next(self.calls()), dynamic_shapes=shapes)
        state = "caller" if self.seed % 5 == 4 else "shared"
        builder.export("portable", state, verify=self.verify).save(path.with_suffix(".pte"))
        session, verdict = multientry.load(path.with_suffix(".pte")), Verdict("match")
        for number, arguments in enumerate(self.calls()):
            expected = eager.call(arguments)
            call = f"Call {number}, step{arguments}: eager gives {expected!r}"
            if number < 3 and not _same(after := exported.call(arguments), expected):
                return Verdict("wrong", "export changes the model", f"{call}, and then {after!r}")
            try:
                ours = _copies(arguments)
                actual = session.step(*ours), ours
            except multientry.Error as error:
                if not isinstance(error, Refusal):
                    return Verdict("crashed", "a call fails in the runtime", f"{call}. {error}")
                if not isinstance(expected, Exception):
                    verdict = Verdict("refused", f"a call: {_kind(error)}", f"{call}. {error}")
                    if re.search(r"call: \w*Error\b", error.cause) and "64" not in error.cause:
                        return Verdict("wrong", "a call raises", verdict.detail)
                    eager.undo()
                    exported = _Eager(path, eager.accepted)
                continue
            if not _same(actual, expected):
                return Verdict("wrong", _how(actual, expected), f"{call}, the file {actual!r}")
        return verdict


class _Eager:
    """A new copy of the program's module. A call that raises leaves no trace, as in a file."""

    def __init__(self, path, accepted=()):
        self._path, self.accepted = path, list(accepted)
        self._code = compile(path.read_text(), str(path), "exec")
        self._name = f"program{next(_MODULES) % 16}"
        self._replay()

    def call(self, arguments):
        try:
            result = self.model.step(*(own := _copies(arguments)))
            if any(isinstance(n, int) and n.bit_length() > 1000 for n in result):
                raise OverflowError("A few more calls would take all memory.")
        except Exception as error:
            self._replay()
            return error
        self.accepted.append(arguments)
        return _copies(result), _copies(own)

    def undo(self):
        self.accepted.pop()
        self._replay()

    def _replay(self):
        module = sys.modules[self._name] = types.ModuleType(self._name)
        module.__file__ = str(self._path)
        exec(self._code, vars(module))
        self.model = module.Model()
        for arguments in self.accepted:
            self.model.step(*_copies(arguments))


def _copies(values):
    return tuple(x.clone() if torch.is_tensor(x) else x for x in values)


def _same(ours, theirs, minds_types=True):
    if isinstance(ours, tuple) and isinstance(theirs, tuple):
        pairs = zip(ours, theirs, strict=True)
        return all(_same(one, other, minds_types) for one, other in pairs)
    if type(ours) is not type(theirs):
        return not minds_types and isinstance(theirs, int | float) and ours == theirs
    if torch.is_tensor(theirs):
        is_alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        return is_alike and torch.allclose(ours, theirs, 1e-5, 1e-6, equal_nan=True)
    if isinstance(theirs, float):
        both_nan = math.isnan(ours) and math.isnan(theirs)
        return both_nan or math.isclose(ours, theirs, rel_tol=1e-6, abs_tol=1e-12)
    return isinstance(theirs, Exception) or ours == theirs


def _how(actual, expected):
    if isinstance(expected, Exception):
        return f"the file misses a {type(expected).__name__}"
    return "another type" if _same(actual, expected, minds_types=False) else "another value"


def _kind(error):
    return re.sub(r"\d+", "N", error.cause.partition("\n")[0])[:90]
