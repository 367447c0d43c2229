"""Quantising the weights of a program, once for all methods. State is never among them."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from attrs import evolve, frozen
from torch import nn

from multientry.lowering.ir.graph import Function, Value
from multientry.lowering.ir.options import Options
from multientry.lowering.passes.quantize.selection import select
from multientry.lowering.passes.quantize.watching import Statistics, watching
from multientry.lowering.passes.quantize.weights import Rounder, Weight
from multientry.state.errors import Error
from multientry.state.reports import Constant


@frozen(eq=False)
class Weights:
    """The sources that are quantised, and why each other weight is not."""

    quantized: dict[Value, Weight]
    reasons: dict[Value, str]

    def annotated(self, constants: Iterable[Constant]) -> tuple[Constant, ...]:
        schemes = {name: w.scheme for source, w in self.quantized.items() for name in source.names}
        reasons = dict.fromkeys(schemes, "an operator that cannot use its quantised form reads it")
        reasons |= {name: why for source, why in self.reasons.items() for name in source.names}

        def annotate(constant: Constant) -> Constant:
            if constant.dtype in ("int8", "uint8"):
                known = (schemes[name] for name in constant.names if name in schemes)
                return evolve(constant, quantization=next(known, None))
            given = (reasons[name] for name in constant.names if name in reasons)
            return evolve(constant, left_because=next(given, ""))

        return tuple(map(annotate, constants))


def quantize_weights(
    functions: Iterable[Function],
    model: nn.Module,
    sources: Mapping[Value, list[Any]],
    given: Iterable[Weight],
    options: Options,
    calibrate: Callable[[], Iterable[Any]],
) -> Weights:
    """`sources` gives the model's tensors in each source, and `calibrate` runs the user's calls."""
    sources = {s: found for s, found in sources.items() if found and found[0] is not None}
    by_tensor = {id(weight.tensor): weight for weight in given}
    kept = {s: by_tensor[id(found[0])] for s, found in sources.items() if id(found[0]) in by_tensor}
    if options.backend != "xnnpack":
        return Weights({}, dict.fromkeys(kept, "only XNNPACK runs quantised weights"))
    if not options.quantize:
        return Weights(kept, {})
    others = {source: tensors for source, tensors in sources.items() if source not in kept}
    selection = select(functions, model, others, 4 if options.quantize == "int4" else 8)
    if not selection.schemes and not kept:
        left = [f"\n  {s.names[0]}: {why}" for s, why in list(selection.reasons.items())[:5]]
        raise Error(
            f'quantize="{options.quantize}" found nothing to quantise.{"".join(left)}',
            "It takes the parameters of linear, convolutional, recurrent and embedding layers that "
            "are not state. Export without it.",
        )
    tensors = {source: sources[source][0] for source in selection.schemes}
    matrices = {s: t for s, t in tensors.items() if s in selection.linear}
    seen = Statistics({s: x.shape[selection.schemes[s].input_dims[0]] for s, x in matrices.items()})
    if options.calibration:
        with watching(matrices, seen):
            deque(calibrate(), maxlen=0)
    rounder = Rounder({source.names[0]: tensor for source, tensor in tensors.items()})
    made = {s: rounder(t, selection.schemes[s], seen.take(s)) for s, t in tensors.items()}
    if options.calibration and all(w.scheme.origin != "calibrated" for w in made.values()):
        raise Error(
            "The calibration calls reach no linear layer that is quantised and read whole.",
            "Call the methods that run those layers, or export without calibration.",
        )
    return Weights(kept | made, selection.reasons)
