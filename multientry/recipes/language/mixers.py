"""Running the modules that hold recurrent state a token at a time, and the rest on all at once.

A recurrent model's code for one token is right, since generation depends on it. Its code for
several may forget the cache, or loop in Python. So a prefill loops over the former, but only
within each mixer: a module that touches the state. The linear layers at a mixer's two ends are
taken out of the loop, since they hold most of its weights.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from attrs import frozen
from torch import nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from multientry.recipes.language import nested
from multientry.recipes.language.control import repeat
from multientry.recipes.language.preparing import replaced_forward


@frozen
class Mixer:
    """Modules by name. `early` layers run before state is touched, and `last` gives the result.

    `width` is that of the loop's result, which is the input of `last` if there is one.
    """

    name: str
    early: tuple[str, ...]
    last: str | None
    width: int


def find_mixers(model: Any, state: Iterable[torch.Tensor], step: Callable[[], Any]) -> Any:
    """Watches one `step`. Gives None if state is touched outside modules that a loop can wrap."""
    running: list[str] = []
    # For each module: its calls, its result, and the layers that were done when it touched state.
    calls: Counter[str] = Counter()
    results: dict[str, Any] = {}
    touched: dict[str, list[str]] = {}
    watched = {id(tensor) for tensor in state if tensor.is_floating_point()}

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            operands = nested.leaves([args, kwargs])
            if running and any(id(operand) in watched for _, operand in operands):
                touched.setdefault(running[-1], list(results))
            return func(*args, **kwargs or {})

    def leave(_module: nn.Module, _args: Any, result: Any) -> None:
        calls[running[-1]] += 1
        results[running.pop()] = result[0] if isinstance(result, tuple) else result

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            enter = functools.partial(lambda name, *_: running.append(name), name)
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
        with Watch():
            step()

    def is_linear(name: str) -> bool:
        is_sequence = calls[name] == 1 and _is_one_token(results[name])
        return is_sequence and isinstance(model.get_submodule(name), nn.Linear)

    mixers = []
    for name in (n for n in touched if not any(_is_inside(n, other) for other in touched)):
        if not _is_one_token(results[name]):
            return None
        done = min((d for n, d in touched.items() if n == name or _is_inside(n, name)), key=len)
        layers = [n for n in results if _is_inside(n, name) and is_linear(n)]
        early = tuple(n for n in layers if n in done)
        last = next((n for n in layers if results[n] is results[name] and n not in early), None)
        width = model.get_submodule(last).in_features if last else results[name].shape[2]
        mixers.append(Mixer(name, early, last, width))
    return tuple(mixers)


@contextmanager
def by_token(model: nn.Module, mixers: Iterable[Mixer], save: Callable[[], None]) -> Iterator[None]:
    """Inside, each mixer loops over its tokens, and calls `save` after each."""
    forwards = {}
    for mixer in mixers:
        forward = model.get_submodule(mixer.name).forward
        forwards[mixer.name] = functools.partial(_loop, model, mixer, forward, save)
    with _forwards(model, forwards):
        yield


def _loop(
    model: nn.Module, mixer: Mixer, forward: Any, save: Any, /, *args: Any, **kwargs: Any
) -> Any:
    batch, count = next(x for x in (*args, *kwargs.values()) if torch.is_tensor(x)).shape[:2]
    if count == 1:
        return forward(*args, **kwargs)
    early = _early_results(model, mixer.early, lambda: forward(*args, **kwargs))
    sequence = torch.zeros(batch, count, mixer.width)
    others: list[Any] = [None]

    def turn(time: torch.Tensor) -> None:
        def token(x: Any, *_unused: Any) -> Any:
            is_sequence = torch.is_tensor(x) and x.dim() in (2, 3) and len(x) == batch
            is_sequence = is_sequence and statically_known_true(x.shape[1] == count)
            return x.index_select(1, time) if is_sequence else x

        stand_ins: dict[str, Any] = {n: functools.partial(token, x) for n, x in early.items()}
        with _forwards(model, stand_ins | ({mixer.last: lambda x: x} if mixer.last else {})):
            result = forward(*map(token, args), **{key: token(x) for key, x in kwargs.items()})
        save()
        if isinstance(result, tuple):
            others[0] = result[1:]
            result = result[0]
        sequence.index_copy_(1, time, result)

    repeat(count, turn)
    result = model.get_submodule(mixer.last)(sequence) if mixer.last else sequence
    return result if others[0] is None else (result, *others[0])


class _EarlyLayersDone(Exception):
    """Stops a mixer's forward before it reaches the state."""


def _early_results(model: nn.Module, names: tuple[str, ...], run: Any) -> dict[str, torch.Tensor]:
    results: dict[str, torch.Tensor] = {}

    def keep(name: str, forward: Any, x: torch.Tensor) -> torch.Tensor:
        results[name] = forward(x)
        if len(results) == len(names):
            raise _EarlyLayersDone
        return results[name]

    if names:
        keepers = {n: functools.partial(keep, n, model.get_submodule(n).forward) for n in names}
        with _forwards(model, keepers), suppress(_EarlyLayersDone):
            run()
    return results


@contextmanager
def _forwards(model: nn.Module, forwards: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, forward in forwards.items():
            stack.enter_context(replaced_forward(model.get_submodule(name), forward))
        yield


def _is_inside(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(f"{outer}."))


def _is_one_token(result: Any) -> bool:
    return torch.is_tensor(result) and result.dim() == 3 and result.shape[1] == 1
