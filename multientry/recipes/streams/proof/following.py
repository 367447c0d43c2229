"""Running a model with formulas for its sizes, to see all that it asks about the length."""

import math
from typing import Any

import torch

from multientry.lowering.upstream.pytrees import pytree
from multientry.recipes.streams.observe import recording
from multientry.recipes.streams.observe.recording import Call, Operand, Recorder
from multientry.recipes.streams.proof import elements, formulas
from multientry.recipes.streams.proof.elements import Elements
from multientry.recipes.streams.proof.formulas import LENGTH, Formula
from multientry.recipes.streams.proof.numbers import Number, number, value_of
from multientry.recipes.streams.proof.paths import Path
from multientry.recipes.streams.proof.sizes import PlannedSizes, Sizes
from multientry.recipes.streams.trees import leaves_of

_SIZE_READERS = ("shape", "size", "numel", "nelement", "__len__")
_FACTORIES = ("zeros", "ones", "empty", "full")
# The sizes of their results depend on the values that they are given.
_SELECTIONS = ("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount")
# Their whole numbers are positions along an axis, which a short signal may not reach.
_CUTS = ("split", "split_with_sizes", "tensor_split", "hsplit", "vsplit", "dsplit", "slice_scatter")
_TRIANGLES = ("triu", "tril", "triu_", "tril_", "diagonal", "fill_diagonal_")


class LeftThePlan(Exception):
    """The model made a call, or a size, that the plan does not have."""

    def __init__(self, call: Call) -> None:
        self.call = call


class Follower(Recorder):
    """A recorder that gives the model a `Number` for each size that varies.

    A question about a tensor's values may have no provable answer. `open_questions` has the place
    of each, and the one whose number is `flipped` gets the wrong answer, to see what follows.
    """

    def __init__(self, path: Path, planned: PlannedSizes, axis: int, flipped: int = -1) -> None:
        super().__init__()
        self.path = path
        self.open_questions: list[tuple[str, int]] = []
        self.calls_before_flip = 0
        # Of each tensor that depends on the length: its sizes, and unless a signal, its elements.
        self.sizes: dict[Operand, Sizes] = {}
        self.elements: dict[Operand, Formula] = {}
        self.numbers: dict[Call, list[Formula]] = {}
        self.measured: set[Operand] = set()
        self._planned = planned
        self._axis = axis
        self._flipped = flipped

    def note_signal(self, signal: torch.Tensor) -> Operand:
        operand = super().note_signal(signal)
        self.sizes[operand] = {self._axis: LENGTH}
        return operand

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = (tuple(args), dict(kwargs or {}))
        before = self._mapped(given, self.with_operands)
        plain_args, plain_kwargs = self._mapped(given, value_of)
        count = len(self.calls)
        result = super().__torch_function__(function, types, plain_args, plain_kwargs)
        if recording.is_opened(function, plain_kwargs):
            return result
        name = recording.name_of(function)
        leaves: list[Any] = []
        self._mapped(before, leaves.append)
        varying = list(filter(self._varies, leaves))
        if not varying:
            return result
        if len(self.calls) > count:
            self._follow(self.calls[-1], name, before, varying)
            return result
        return self._answer(name, before, varying[0], result)

    def _mapped(self, tree: Any, function: Any) -> Any:
        def mapped(leaf: Any) -> Any:
            if isinstance(leaf, slice):
                return slice(*map(function, (leaf.start, leaf.stop, leaf.step)))
            return tuple(map(function, leaf)) if isinstance(leaf, torch.Size) else function(leaf)

        return pytree.tree_map(mapped, tree, is_leaf=lambda x: isinstance(x, torch.Size))

    def _answer(self, name: str, arguments: Any, source: Any, result: Any) -> Any:
        """What a call that makes no tensor tells the model."""
        if name in _SIZE_READERS:
            shape = self._shape(source)
            if name in ("shape", "size"):
                (_, *axes), kwargs = arguments
                axis = kwargs.get("dim", axes[0] if axes else None)
                return torch.Size(shape) if axis is None else shape[axis]
            return shape[0] if name == "__len__" else math.prod(shape)
        if name in recording.DESCRIPTIONS:
            return result
        formula = self.elements.get(source) if isinstance(source, Operand) else None
        is_one_value = (
            formula is not None and name in recording.VALUE_READERS and math.prod(source.shape) == 1
        )
        if (
            is_one_value
            and formulas.follows_from_length(formula)
            and isinstance(result, int | float)
        ):
            read = number(result, formula, self.path)
            return read.pinned() if name.startswith("__") and isinstance(read, Number) else read
        if isinstance(result, bool):
            self.open_questions.append(recording.users_place())
            if len(self.open_questions) - 1 == self._flipped:
                self.calls_before_flip = len(self.calls)
                return not result
            return result
        self.path.pin(LENGTH)
        return result

    def _shape(self, operand: Operand) -> list[Any]:
        self.measured.add(operand)
        shape: list[Any] = list(operand.shape)
        for axis, formula in self.sizes[operand].items():
            if formula is None:
                raise self.path.refusal(
                    "it reads a size that does not keep pace with the signal",
                    remedy="Choose with torch.where, which keeps the shape.",
                )
            shape[axis] = number(shape[axis], formula, self.path)
        return shape

    def _follow(self, call: Call, name: str, arguments: Any, varying: list[Any]) -> None:
        self.numbers[call] = [x.formula for x in varying if isinstance(x, Number)]
        self._note_positions(call, name, arguments)
        for operand, sizes in zip(call.results, self._sizes(call, name, arguments), strict=True):
            self.sizes[operand] = sizes
            if not operand.is_signal:
                self.elements[operand] = self._elements(call, name, arguments, operand)
        if recording.writes(call.name) and not call.is_signal:
            memory = call.results[0].value.untyped_storage()
            for other in self.elements:
                is_view = other.value is not call.results[0].value
                if is_view and other.value.untyped_storage() is memory:
                    self.elements[other] = elements.unknown()

    def _sizes(self, call: Call, name: str, arguments: Any) -> list[Sizes]:
        inputs = [self.sizes[operand] for operand in call.operands if operand in self.sizes]
        is_unknown = any(size is None for sizes in inputs for size in sizes.values())
        if is_unknown or _selects(call, name):
            return [dict.fromkeys(range(len(result.shape))) for result in call.results]
        if name.removeprefix("new_") in _FACTORIES:
            args, kwargs = arguments
            args = args[1:] if name.startswith("new_") else args
            shape = kwargs.get(
                "size", args[0] if args and isinstance(args[0], tuple | list) else args
            )
            return [{axis: self._size(n) for axis, n in enumerate(shape) if self._varies(n)}]
        planned = self._planned.of_results(call)
        if planned is None:
            if call.is_signal or any(result.shape for result in call.results):
                raise LeftThePlan(call)
            return [{} for _ in call.results]
        for result, sizes in zip(call.results, planned, strict=True):
            for axis, formula in sizes.items():
                if formula is None:
                    continue
                now = formulas.at_length(formula, self.path.length).as_long()
                if result.shape[axis : axis + 1] != (now,):
                    raise LeftThePlan(call)
        return planned

    def _varies(self, item: Any) -> bool:
        return isinstance(item, Number) or (isinstance(item, Operand) and item in self.sizes)

    def _size(self, item: Any) -> Formula | None:
        formula = item.formula if isinstance(item, Number) else self.elements.get(item)
        return formula if formula is not None and formulas.follows_from_length(formula) else None

    def elements_of(self, operand: Operand) -> Elements:
        if operand.is_signal:
            return Elements(torch.empty(operand.shape, device="meta"), {}, elements.unknown())
        if operand not in self.elements:
            return elements.of_constant(operand.value)
        return Elements(operand.value, self.sizes[operand], self.elements[operand])

    def _elements(self, call: Call, name: str, arguments: Any, result: Operand) -> Formula:
        sizes = self.sizes[result]
        if len(call.results) > 1 or any(size is None for size in sizes.values()):
            return elements.unknown()
        args, kwargs = self._mapped(
            arguments, lambda x: self.elements_of(x) if isinstance(x, Operand) else x
        )
        return elements.of_result(name, args, kwargs, result.value, sizes, self.path)

    def _note_positions(self, call: Call, name: str, arguments: Any) -> None:
        """A fixed position that this signal does not reach starts another path where one does."""
        subject = call.operands[0] if call.operands else None
        for axis, size in self.sizes.get(subject, {}).items():  # type: ignore[arg-type]
            assert subject is not None
            if name in ("__getitem__", "__setitem__"):
                item = recording.subscripts_by_axis(arguments[0][1], len(subject.shape))[axis]
                numbers = (item.start, item.stop, item.step) if isinstance(item, slice) else ()
            elif name in _CUTS or (name in _TRIANGLES and call.is_signal):
                numbers = tuple(leaves_of(int, arguments))
                is_across = all(r.shape[axis] == subject.shape[axis] for r in call.results)
                if name in _CUTS and len(call.results) > 1 and is_across:
                    continue
            else:
                continue
            for position in numbers:
                is_fixed = isinstance(position, int) and not isinstance(position, Number)
                if is_fixed and size is not None and abs(position) >= subject.shape[axis]:
                    self.path.assume(size <= abs(position), call.place)


def _selects(call: Call, name: str) -> bool:
    others = call.operands[1:]
    if name == "__getitem__":
        return any(other.dtype == torch.bool and other.maker is not None for other in others)
    if name == "repeat_interleave":
        return any(other.is_signal for other in others)
    return name in _SELECTIONS or (name == "where" and len(call.arguments[0]) == 1)
