"""Running the same calls on a model in eager and on its file, and saying where the two part."""

import collections
import copy
import itertools

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import multientry

# Below this, sums and products of whole numbers are exact in any order, and fit every float dtype.
_LARGEST = 2**14
# Eager raises these for how its memory happens to lie, which a file need not imitate.
_LAYOUT_ERRORS = ("single memory location", "view size is not compatible")
_BY_INDEX = (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default)


class Fault(AssertionError):
    """`kind` stays the same while a program is cut down."""

    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


class Undefined(Exception):
    """Eager promises no particular result for a call."""


class Watch(TorchDispatchMode):
    """Raises `Undefined` in eager code, and notes the largest number that it computes."""

    largest = 1.0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op._schema.is_mutable:
            written = kwargs.get("out", args[0])
            _check_overlap(op, written, pytree.tree_leaves(args[0 if "out" in kwargs else 1 :]))
        if op in _BY_INDEX and not args[0].numel():
            _check_indices(*args[:2])
        try:
            result = op(*args, **kwargs)
        except RuntimeError as error:
            if any(text in str(error) for text in _LAYOUT_ERRORS):
                raise Undefined from error
            raise
        is_made = not op.is_view and "empty" not in op.name()
        if is_made and torch.is_tensor(result) and result.numel():
            size = result.double().abs().max().item()
            if not size <= _LARGEST:
                raise Undefined
            self.largest = max(self.largest, size)
        return result


def _check_indices(x, indices):
    """Eager does not look at an index into a tensor with no elements. A file does."""
    for size, index in zip(x.shape, indices, strict=False):
        if index is not None and not ((-size <= index) & (index < size)).all():
            raise Undefined


def _addresses(x):
    memory = torch.arange(x.untyped_storage().nbytes() // x.itemsize)
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())


def _same_memory(one, other):
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _check_overlap(op, written, operands):
    """An operator may read an element that it writes only on the spot, or to shift it down."""
    if not written.is_contiguous() and len(_addresses(written).unique()) < written.numel():
        raise Undefined
    is_elementwise = op is torch.ops.aten.copy_.default or torch.Tag.pointwise in op.tags
    for read in operands:
        if not torch.is_tensor(read) or not _same_memory(read, written):
            continue
        is_alike = is_elementwise and (read.shape, read.stride()) == (
            written.shape,
            written.stride(),
        )
        is_shift = is_alike and read.storage_offset() >= written.storage_offset()
        if not is_shift and torch.isin(_addresses(read), _addresses(written)).any():
            raise Undefined


def buffers(model):
    return {name: x for name, x in vars(model).items() if torch.is_tensor(x)}


def eager_steps(model, calls):
    """Each call that has a defined outcome, with that outcome and its tolerance's scale."""
    steps, watch = [], Watch()
    for name, args in calls:
        trial, given = copy.deepcopy((model, args))
        try:
            with watch:
                result = getattr(trial, name)(*given)
        except Undefined:
            continue
        except (IndexError, RuntimeError, ValueError, ZeroDivisionError) as error:
            result, given = error, args
        else:
            model = trial
        steps.append((name, args, result, given, buffers(model), watch.largest))
    return steps


def replay(session, steps, rounding=0.0):
    """Floats may differ by `rounding` times the largest number that eager has met."""
    counts = collections.Counter()
    for number, (name, args, expected, changed, state, largest) in enumerate(steps):
        given, where = copy.deepcopy(args), f"call {number}, of {name}"
        try:
            result = session.call(name, *given)
        except multientry.Error as error:
            if "It was fixed at" in str(error):
                return counts + collections.Counter(["runs cut short by a fixed number"])
            if not isinstance(expected, Exception):
                raise Fault("a good call is refused", f"{where}: {error}") from error
            if "refused the call" not in str(error) and "kernel failed" in str(error):
                raise Fault("a kernel fails in place of a check", f"{where}: {error}") from error
            counts["calls that both reject"] += 1
        else:
            if isinstance(expected, Exception):
                raise Fault("a bad call is accepted", f"{where}: eager raises {expected!r}")
            _compare("a result differs", where, result, expected, rounding * largest)
            counts["calls that both accept"] += 1
        _compare("an argument differs", where, given, changed, rounding * largest)
        ours = {key: session.state[key] for key in session.state}
        _compare("state differs", where, ours, {k: state[k] for k in ours}, rounding * largest)
    return counts


def _compare(kind, where, ours, theirs, tolerance):
    if pytree.tree_structure(ours) != pytree.tree_structure(theirs):
        raise Fault(kind, f"{where}: {ours!r} in the file, {theirs!r} in eager")
    for (path, one), other in zip(
        pytree.tree_leaves_with_path(ours), pytree.tree_leaves(theirs), strict=True
    ):
        try:
            assert type(one) is type(other), f"{one!r} in the file, {other!r} in eager"
            is_float = isinstance(one, float) or (torch.is_tensor(one) and one.is_floating_point())
            torch.testing.assert_close(one, other, rtol=0, atol=tolerance if is_float else 0)
        except AssertionError as error:
            raise Fault(kind, f"{where}, at {pytree.keystr(path)}: {error}") from None


def exported(model, examples, path, backend, state):
    """`examples` has the arguments of `Builder.method` for each method, by name."""
    builder = multientry.Builder(model)
    for name, declaration in examples.items():
        builder.method(getattr(model, name), **declaration)
    builder.export(backend, state, verify=False).save(path)
    return multientry.load(path)


def sharing_changes(model, name, args):
    """Whether a call assigns a buffer that repeats elements, or shares memory before or after."""
    model, args = copy.deepcopy((model, args))
    before = buffers(model)
    getattr(model, name)(*args)
    after = buffers(model)
    return any(len(_addresses(x).unique()) < x.numel() for x in after.values()) or any(
        before[one] is not after[one] and _same_memory(state[one], state[other])
        for state in (before, after)
        for one, other in itertools.permutations(state, 2)
    )
