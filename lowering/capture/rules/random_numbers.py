"""Operators that draw random numbers. They have no kernel that could be given a seed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from multientry.lowering.capture.random import operators
from multientry.lowering.capture.random.reseeding import check_not_reseeded
from multientry.lowering.capture.random.stream import SEED, Shape, Stream
from multientry.lowering.capture.rules import control, rule, unchecked, views
from multientry.lowering.capture.rules.philox import philox
from multientry.lowering.capture.tensors.recorder import Recorder
from multientry.lowering.ir.sizes import plain, shape_of
from multientry.lowering.upstream.kernels import by_name
from multientry.lowering.upstream.operators import OpOverload, name_of
from multientry.state.errors import Refusal

aten = torch.ops.aten


class _TracedStream(Stream):
    def __init__(self, recorder: Recorder, what: str, generator: Any = None) -> None:
        if SEED not in recorder.sources.tensors:
            raise Refusal(
                f"draws random numbers for {what}, and the builder has no seed.",
                "To let the file draw its own, which differ from eager's, write "
                "Builder(model, seed=0), or pass seed=0 to recipes.causal_lm. Or draw them outside "
                "the method, and pass them as an argument. "
                "If you did not mean to draw any: a layer such as nn.Dropout is off in "
                "evaluation mode, a function takes training=False, and attention dropout_p=0.",
            )
        if generator is not None:
            raise Refusal(
                f"passes a torch.Generator to {what}, and the file has only its own generator.",
                "Leave out generator=, and choose the numbers with the file's manual_seed.",
            )
        check_not_reseeded()
        super().__init__(recorder.sources.tensors)
        self._recorder = recorder

    def words(self, shape: Shape, depth: int) -> Sequence[Tensor]:
        recorder, writer, count = self._recorder, self._recorder.writer, math.prod(shape)
        blocks, counter = plain((count + 3) // 4), recorder.read(self.counter)
        words = philox(writer, recorder.read(self.seed), counter, blocks, depth)
        step = writer.scalar(blocks, torch.int64)
        recorder.write(self.counter, writer.pointwise(aten.add.Tensor, counter, step))
        rows = (writer.take(words, (plain(count),), (1,), row * 4 * blocks) for row in range(depth))
        return [recorder.tensor(writer.view(row, shape_of(shape))) for row in rows]

    def require(self, holds: Any, message: str) -> None:
        condition = holds.all().item() if isinstance(holds, Tensor) else holds
        views.require(self._recorder, condition, message)

    def pick(self, x: Tensor, dim: int, index: Tensor) -> Tensor:
        return unchecked.pick(self._recorder, x, dim, index)

    def branch(self, condition: Any, *sides: Callable[[], Tensor]) -> Tensor:
        return control.cond(self._recorder, condition, *sides)

    def loop(
        self, goes_on: Callable[..., Tensor], step: Callable[..., Any], *carried: Tensor
    ) -> Sequence[Tensor]:
        return control.loop(self._recorder, goes_on, step, carried)


def _draw(op: OpOverload, recorder: Recorder, *args: Any) -> Tensor:
    given, name = by_name(op, args), name_of(op)
    values = operators.sample(_TracedStream(recorder, name, given.get("generator")), op, given)
    if "out" in given:
        return aten.clone.out(values, out=given["out"])
    if name.endswith("_"):
        return given["self"].copy_(values)
    if name.endswith("_like"):
        layout = given["memory_format"] or torch.preserve_format
        like = torch.empty_like(given["self"], dtype=values.dtype, memory_format=layout)
        return like.copy_(values)
    return values.clone(memory_format=torch.contiguous_format)


for _op in operators.SAMPLED:
    rule(_op)(functools.partial(_draw, _op))


@rule(aten.dropout.default, aten.feature_dropout.default)
@rule(aten.dropout_.default, aten.feature_dropout_.default)
@rule(aten.alpha_dropout.default, aten.feature_alpha_dropout.default)
@rule(aten.alpha_dropout_.default, aten.feature_alpha_dropout_.default)
def dropout(recorder: Recorder, x: Tensor, chance: Any, is_training: bool) -> Any:
    """These decompose. Without a seed, the refusal should name dropout and not its parts."""
    if is_training and 0 < chance < 1:
        _TracedStream(recorder, "dropout")
    return NotImplemented


@rule(aten.native_dropout.default)
def native_dropout(recorder: Recorder, x: Tensor, chance: Any, is_training: bool | None) -> Any:
    if is_training is False or chance == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if chance == 1:
        return x * 0, torch.zeros_like(x, dtype=torch.bool)
    return operators.native_dropout(_TracedStream(recorder, "dropout"), x, chance)


@rule(aten.rrelu_with_noise.default)
def rrelu(recorder: Recorder, x: Tensor, noise: Tensor, *options: Any) -> Tensor:
    low, high, is_training, generator = options
    if not is_training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2)
    return operators.rrelu(_TracedStream(recorder, "rrelu", generator), x, noise, low, high)


@rule(aten.rrelu_with_noise_.default)
def rrelu_(recorder: Recorder, x: Tensor, *args: Any) -> Tensor:
    return x.copy_(rrelu(recorder, x, *args))
