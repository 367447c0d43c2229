"""PyTorch's own samples for its operators and modules, as functions of tensors."""

import functools
import itertools
import random
import zlib

import torch
from attrs import frozen
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

# These have no result to compare. The entries that draw random numbers are found by running them.
LEFT_OUT = {
    "they leave memory uninitialised": (
        *("empty", "empty_like", "empty_permuted", "empty_strided"),
        *("new_empty", "new_empty_strided", "resize_", "resize_as_"),
    ),
    "they need a GPU": ("jiterator", "bmm.triton_optimized"),
    "they use sparse tensors": ("sparse.", "to_sparse"),
    "they are random unless empty": ("rand", "bernoulli", "nn.functional.fractional_max_pool3d"),
}


@frozen(eq=False)
class Sample:
    """`function` and `in_place` take the tensors. `in_place` writes to the first of them."""

    function: object
    tensors: tuple
    text: str
    in_place: object = None


def _is_left_out(name):
    return name.startswith(tuple(itertools.chain(*LEFT_OUT.values())))


OPERATORS = {
    info.full_name: info
    for info in op_db
    if torch.float32 in info.supported_dtypes("cpu") and not _is_left_out(info.full_name)
}
MODULES = {info.name: info for info in module_db}


def is_elementwise(name):
    return isinstance(OPERATORS.get(name), UnaryUfuncInfo | BinaryUfuncInfo)


def samples(name, count, seed):
    """Up to `count` samples that eager accepts, and for which it draws no random numbers."""
    seed += zlib.crc32(name.encode())
    torch.manual_seed(seed)
    random.seed(seed)
    makers = list(_of_module(MODULES[name]) if name in MODULES else _of_operator(OPERATORS[name]))
    random.Random(seed).shuffle(makers)
    chosen = itertools.islice(filter(_is_repeatable, (make() for make in makers)), count)
    # Some modes take only the first few, and a single element or none would show them little.
    return sorted(chosen, key=lambda sample: all(x.numel() < 2 for x in sample.tensors[:1]))


def _of_operator(info):
    for given in info.sample_inputs_func(info, "cpu", torch.float32, False):
        args = (given.input, *given.args)
        in_place = None if given.broadcasts_input else info.inplace_variant
        yield functools.partial(_sample, _unseeded(info.op), args, given.kwargs, in_place)


def _unseeded(op):
    """Some entries seed the generator around each call, which would hide that they draw from it."""
    names = getattr(getattr(op, "__code__", None), "co_names", ())
    if "wrapper_set_seed" not in names:
        return op
    scope = op.__globals__ | {"wrapper_set_seed": lambda f, *args, **kwargs: f(*args, **kwargs)}
    return type(op)(op.__code__, scope, closure=op.__closure__)


def _of_module(info):
    def make(given):
        built, called = given.constructor_input, given.forward_input
        module = info.module_cls(*built.args, **built.kwargs).eval()
        if info.is_lazy:
            module(*called.args, **called.kwargs)
        return _sample(module, called.args, called.kwargs, None)

    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": False}
    for given in info.module_inputs_func(info, **options):
        if given.forward_input is not None:
            yield functools.partial(make, given)


def _sample(op, args, kwargs, in_place):
    leaves, structure = pytree.tree_flatten((args, kwargs), lambda x: isinstance(x, torch.Size))

    def taking_tensors(function):
        def call(*tensors):
            rest = iter(tensors)
            filled = [next(rest) if torch.is_tensor(leaf) else leaf for leaf in leaves]
            args, kwargs = pytree.tree_unflatten(filled, structure)
            return function(*args, **kwargs)

        return call

    tensors = tuple(leaf.detach().contiguous() for leaf in leaves if torch.is_tensor(leaf))
    shown = pytree.tree_map_only(
        torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", (args, kwargs)
    )
    text = f"{op.extra_repr() if isinstance(op, torch.nn.Module) else ''}{shown}".replace(
        "torch.", ""
    )
    can_write = in_place is not None and torch.is_tensor(args[0])
    return Sample(
        taking_tensors(op), tensors, text, taking_tensors(in_place) if can_write else None
    )


def _is_repeatable(sample):
    before = torch.get_rng_state()
    try:
        sample.function(*map(torch.clone, sample.tensors))
    except Exception:
        return False
    return torch.equal(before, torch.get_rng_state())
