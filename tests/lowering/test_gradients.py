"""The backward operators that PyTorch's derivative formulas call, with a dynamic batch."""

import random

import pytest
import torch
from torch.export import Dim
from twins import Twins, module

aten = torch.ops.aten
WEIGHTS = torch.randn(600, generator=torch.Generator().manual_seed(0))


def weights(*shape):
    return WEIGHTS[: torch.Size(shape).numel()].view(shape)


def convolution(shape, stride, padding, dilation, transposed=False, extra=0, groups=1):
    def backward(x):
        rank, weight = len(shape) - 2, weights(*shape)
        x = x.flatten(2) if rank == 1 else x if rank == 2 else x.unflatten(-1, (2, 3))
        sizes = ([number] * rank for number in (stride, padding, dilation))
        options = (*sizes, transposed, [extra] * rank, groups)
        grad = torch.convolution(x, weight, None, *options).sin()
        return aten.convolution_backward(grad, x, weight, [grad.shape[1]], *options, [True] * 3)

    return backward


def batch_norm(x):
    mean, variance, weight = x.new_zeros(4), x.new_ones(4), weights(4)
    y, *saved = aten.native_batch_norm(x, weight, weight, mean, variance, True, 0.1, 1e-5)
    given = (y.sin(), x, weight, mean, variance, *saved)
    grads = (aten.native_batch_norm_backward(*given, on, 1e-5, [True] * 3) for on in (True, False))
    return y, mean, variance, *grads


def layer_norm(x):
    y, *saved = aten.native_layer_norm(x, [6], weights(6), weights(6), 1e-5)
    return aten.native_layer_norm_backward(y.sin(), x, [6], *saved, *[weights(6)] * 2, [True] * 3)


def group_norm(x):
    sizes = (x.shape[0], 4, 42, 2)
    y, *saved = aten.native_group_norm(x, weights(4), weights(4), *sizes, 1e-5)
    return aten.native_group_norm_backward(y.sin(), x, *saved, weights(4), *sizes, [True] * 3)


def max_pools(x):
    options = ([3, 2], [2, 1], [1, 1], [1, 2], True)
    y, places = aten.max_pool2d_with_indices(x, *options)
    z, spots = aten.adaptive_max_pool3d(x, [3, 2, 4])
    return (
        aten.max_pool2d_with_indices_backward(y, x, *options, places),
        aten.adaptive_max_pool3d_backward(z, x, spots),
    )


def average_pools(x):
    flat = [([3, 2], [2, 3], [1, 1], True, counts, None) for counts in (True, False)]
    deep = ([2, 3, 2], [], [1, 0, 0], False, True, 5)
    return (
        *(aten.avg_pool2d_backward(aten.avg_pool2d(x, *each), x, *each) for each in flat),
        aten.avg_pool3d_backward(aten.avg_pool3d(x[:, None], *deep), x[:, None], *deep),
        aten._adaptive_avg_pool2d_backward(aten._adaptive_avg_pool2d(x, [3, 14]), x),
    )


def classify(x):
    scores, labels = x.flatten(1).log_softmax(1), x.flatten(1).argmin(1)
    loss, total = aten.nll_loss_forward(scores, labels, None, 1, -100)
    grad = aten.nll_loss_backward(loss, scores, labels, None, 1, -100, total)
    return (
        aten._log_softmax_backward_data(grad, scores, 1, x.dtype),
        aten._softmax_backward_data(grad, scores.exp(), 1, x.dtype),
        aten.mse_loss_backward(loss, x, x.cos(), 1),
    )


def activations(x):
    grad = x.cos()
    return (
        aten.threshold_backward(grad, x, 0),
        aten.sigmoid_backward(grad, x),
        aten.tanh_backward(grad, x),
        aten.gelu_backward(grad, x),
        aten.silu_backward(grad, x),
        aten.elu_backward(grad, 1, 1, 1, False, x),
        aten.leaky_relu_backward(grad, x, 0.1, False),
        aten.hardtanh_backward(grad, x, -1, 1),
        aten.hardswish_backward(grad, x),
        aten.softplus_backward(grad, x, 1, 20),
        aten.softshrink_backward(grad, x, 0.5),
    )


def selections(x):
    index = x.argmax(-1)
    return (
        aten.slice_backward(x[:, 1::2], x.shape, 1, 1, 4, 2),
        aten.select_backward(x[:, :, 2], x.shape, 2, -1),
        aten.index_select_backward(x[:, :2], x.shape, 1, torch.tensor([3, 3])),
        aten.embedding_dense_backward(x, index, 6, 2, False),
        aten.embedding_dense_backward(x, index, 6, -1, True),
    )


def attention(x):
    forward = aten._scaled_dot_product_flash_attention_for_cpu
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    grads = []
    for key, is_causal, mask in ((x.cos(), True, None), (x[:, :2].cos(), False, weights(7, 7))):
        y, sums = forward(x, key, key * 2, 0, is_causal, attn_mask=mask)
        grads += backward(y.sin(), x, key, key * 2, y, sums, 0, is_causal, attn_mask=mask)
    return grads


BACKWARD = {
    "convolution": convolution((3, 4, 3, 3), 1, 1, 1),
    "strided and grouped convolution": convolution((6, 2, 2, 3), 2, 1, 2, groups=2),
    "transposed convolution": convolution((4, 3, 3, 2), 2, 1, 3, True, 2, groups=2),
    "convolution of signals": convolution((4, 1, 5), 3, 0, 1, groups=4),
    "convolution of volumes": convolution((2, 4, 2, 2, 2), 2, 1, 1),
    **{f.__name__: f for f in (batch_norm, layer_norm, group_norm, max_pools, average_pools)},
    **{f.__name__: f for f in (classify, activations, selections, attention)},
}


@pytest.mark.parametrize("name", BACKWARD)
def test_a_backward_operator_takes_every_batch(name):
    shapes = ({0: Dim("batch", min=1, max=4)},)
    declared = (lambda s, x: BACKWARD[name](x), (torch.randn(2, 4, 7, 6),), shapes)
    pair = Twins(module(), run=declared)
    for batch in (4, 1, 3):
        pair.call("run", torch.randn(batch, 4, 7, 6) / 2)


def test_the_operators_of_optimisers_update_state():
    def step(s, grad):
        params, means, grads = [s.first, s.second], [s.mean, s.other_mean], [grad, grad[:2] * 3]
        norm = torch.stack(torch._foreach_norm(grads)).norm()
        grads = torch._foreach_mul(grads, 1 / norm)
        torch._foreach_mul_(means, 0.9)
        torch._foreach_addcmul_(means, grads, grads, 0.1)
        torch._foreach_maximum_(means, [0.001, 0.002])
        roots = torch._foreach_sqrt(means)
        torch._foreach_addcdiv_(params, grads, roots, [-0.1, -0.2])
        torch._foreach_addcdiv_(params, grads, roots, torch.tensor([0.3, 0.4]))
        torch._foreach_add_(params, grads, alpha=-0.5)
        torch._foreach_copy_(roots, torch._foreach_pow(0.9, params))
        torch._foreach_zero_(grads)
        return roots, grads, torch._foreach_max(params)

    buffers = {"first": 3, "second": 2, "mean": 3, "other_mean": 2}
    model = module(**{name: torch.rand(size) for name, size in buffers.items()})
    pair = Twins(model, step=(step, (torch.ones(3),)))
    for _ in range(3):
        pair.call("step", torch.randn(3))


def sizes_for(chooser, shape):
    """Makes no dimension dynamic, or the batch, or the last. Gives the shapes to call with."""
    dim = chooser.choice([None, 0, len(shape) - 1])
    if dim is None:
        return None, [shape]
    low, high = shape[dim] - 1, shape[dim] + 2
    shapes = [(*shape[:dim], n, *shape[dim + 1 :]) for n in range(low, high + 1)]
    return {dim: Dim("n", min=low, max=high)}, shapes


@pytest.mark.parametrize("seed", range(24))
def test_a_convolution_whose_weights_are_state_and_its_gradients(seed):
    chooser = random.Random(seed)
    rank, groups, transposed = chooser.randint(1, 2), chooser.choice([1, 2, 4]), seed % 3 == 0
    kernel, stride, padding, dilation = (
        chooser.choices(options, k=rank)
        for options in ([1, 2, 3, 5], [1, 1, 2, 3], [0, 1, 2], [1, 1, 2])
    )
    extra = [chooser.randrange(step) * transposed for step in stride]
    options = (stride, padding, dilation, transposed, extra, groups)

    def run(s, x):
        y = torch.convolution(x, s.weight, s.bias, *options)
        grads = aten.convolution_backward(y.sin(), x, s.weight, [4], *options, [True] * 3)
        s.weight -= grads[1] / 1000
        return y, grads[0], grads[1] / 100, grads[2] / 100

    shape = (2, 4, 11, 13)[: 2 + rank]
    dynamic, shapes = sizes_for(chooser, shape)
    model = module(weight=torch.randn(4, 4 // groups, *kernel) / 8, bias=torch.randn(4))
    pair = Twins(model, run=(run, (torch.randn(shape),), dynamic and (dynamic,)))
    for each in shapes:
        pair.call("run", torch.randn(each))


@pytest.mark.parametrize("seed", range(12))
def test_the_gradient_of_a_large_max_pool_goes_to_the_first_maximum(seed):
    chooser = random.Random(seed)
    kernel, stride = chooser.choices([2, 3, 4], k=2), chooser.choices([1, 2, 3], k=2)
    dilation = [chooser.randint(1, 2) if step == 1 else 1 for step in stride]
    options = (kernel, stride, chooser.choices([0, 1], k=2), dilation, seed % 2 == 0)

    def run(s, x):
        y, places = aten.max_pool2d_with_indices(x, *options)
        return y, aten.max_pool2d_with_indices_backward(y + 3, x, *options, places)

    shape = (3, 5, 14, 13) if seed % 4 else (15, 14, 13)
    dynamic, shapes = sizes_for(chooser, shape)
    pair = Twins(module(), run=(run, (torch.randn(shape),), dynamic and (dynamic,)))
    for each in shapes:
        x = torch.randn(each).round()
        pair.call("run", x)
        pair.call("run", x.masked_fill(x < 1, -torch.inf))


def test_a_large_relu_stops_gradients_that_are_not_finite():
    def run(s, grad, x):
        return aten.threshold_backward(grad, x, 0), aten.hardtanh_backward(
            grad, x.nan_to_num(), 0, 1
        )

    grad, x = torch.randn(2, 64, 64)
    x[0, :4] = torch.tensor([0, 1, torch.inf, -torch.inf])
    pair = Twins(module(), run=(run, (grad, x)))
    pair.call("run", grad, x)
    for number in (torch.inf, torch.nan):
        pair.call("run", grad.index_fill(0, torch.tensor([1]), number), x)
    pair.call("run", grad, x.index_fill(0, torch.tensor([1]), torch.nan))
