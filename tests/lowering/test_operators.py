"""Operators against eager. Each row is a function, its example, and further calls."""

import math

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch.export import Dim
from torch.nn import functional as F
from torch.utils import _pytree as pytree

import multientry

INF, NAN = math.inf, math.nan
RANDOM = torch.Generator().manual_seed(0)
quantized = torch.ops.quantized_decomposed


def floats(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=RANDOM, dtype=dtype)


def ints(*shape, low=0, high=5):
    return torch.randint(low, high, shape, generator=RANDOM)


def layer(kind, *args, **kwargs):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return kind(*args, **kwargs).eval()


# Long enough for a lone operator to be delegated.
SPECIAL = torch.tensor([0, -0.0, 1, -1, 2.5, 88.5, -104, 1e30, 1e38, INF, -INF, NAN]).repeat(30)
LARGE = torch.tensor([2**62 + 1, -(2**62) - 1, 2**53 + 1, 2**24 + 1, -7, 0])
SMALL = torch.tensor([3, 3, -5, -2, 2, 1])
HALVES = torch.tensor([0, 1e-3, -1.5, 300, 7e4])
TIES = torch.tensor([[2, NAN, 1, 2, 1, NAN, 2, 0] * 5, [1, 1, 0, 3, 3, 0, 1, 3] * 5])
IMAGE, VOLUME = floats(2, 3, 9, 8), floats(2, 4, 5, 6, 5)
MATRICES = floats(2, 4, 4) + 2 * torch.eye(4).flip(0)
WAVES = floats(3, 6, dtype=torch.complex64)
WINDOW = torch.hann_window(16)
ATTENTION = layer(nn.MultiheadAttention, 8, 2, batch_first=True)


def write_through_complex_views(x):
    z = torch.view_as_complex(x)
    conjugate = z.conj()
    z.mul_(1j)
    x[0] += 1
    conjugate.imag.add_(2)
    return conjugate * 1, z.real + 0


def fill_outs(x):
    grown, wider = torch.empty(0), torch.empty(x.shape, dtype=torch.float64)
    return torch.add(x, 1, out=grown), torch.cumsum(x, 0, out=wider)


def update_each(x, y):
    torch._foreach_lerp_([x, y], [y * 2, x * 2], 0.25)
    return torch._foreach_abs([x, y])


def in_blocks(x):
    with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
        return x.round() @ x.round().mT


def requantize(x):
    scale, zero = quantized.choose_qparams.tensor(x, -128, 127, 1e-5, torch.int8)
    levels = quantized.quantize_per_tensor.tensor(x, scale, zero, -128, 127, torch.int8)
    return levels, quantized.dequantize_per_tensor(levels, 0.1, 3, -128, 127, torch.int8)


def resynthesise(x):
    return torch.istft(
        x.stft(16, 4, window=WINDOW, return_complex=True) * 0.5j, 16, 4, window=WINDOW
    )


def factorise(a, b):
    lower = torch.linalg.cholesky(a @ a.mT + torch.eye(4))
    return lower, b.cholesky_solve(lower), torch.linalg.solve_triangular(lower, b, upper=False)


def decompose(a):
    """What `svd` and `eigh` determine, as the signs of their vectors are free."""
    u, values, vh = torch.linalg.svd(a, full_matrices=False)
    roots, vectors = torch.linalg.eigh(a @ a.mH)
    return values, u * values @ vh, u.mH @ u, roots, vectors * roots @ vectors.mH


def sample_everywhere(x, grid):
    paddings = ("zeros", "border", "reflection")
    return [F.grid_sample(x, grid, m, p, False) for m in ("bilinear", "nearest") for p in paddings]


def lost_points(*shape):
    grid = floats(*shape)
    grid.view(-1)[:15:5] = torch.tensor([NAN, INF, -INF])
    return grid


SAME_AS_EAGER = {
    "roots": (lambda x: (x.sqrt(), x.rsqrt(), (x * x + 0).rsqrt()), SPECIAL),
    "logarithms": (lambda x: (x.log(), x.exp(), F.softplus(x), x.exp2()), SPECIAL),
    "saturation": (lambda x: (x.sigmoid(), x.tanh(), x.erfc(), x.hypot(x.flip(0))), SPECIAL),
    "NaN through clamps": (lambda x: ((x + x).relu(), x.clamp(-1, 1), F.silu(x)), SPECIAL),
    "NaN through pools": (
        lambda x: (F.max_pool2d(x, 2), F.avg_pool2d(x, (1, 2), 1), F.max_pool2d(-x, 3, 2, 1)),
        SPECIAL.view(1, 2, 10, 18),
    ),
    "signs": (lambda x: (x.sign(), x.signbit(), x.fmax(x.flip(0)), x.angle()), SPECIAL),
    "the sign of zero": (lambda x: (1 / x.abs(), x.norm(-1)), SPECIAL[:4]),
    "floats to bytes": (lambda x: x.byte(), torch.tensor([-1, 300, 2**32 + 5]).double()),
    "a fill is dense": (lambda x: x.t().masked_fill(x.t() > 0, 1).view(-1), floats(3, 4)),
    "NaN through distances": (lambda x: F.pdist(x, INF), SPECIAL[:12].view(6, 2)),
    "float floors": (lambda x: (x // 0.1, x // -0.0, x % -0.7), torch.arange(-150, 150) * 0.3),
    "float powers": (lambda x: (x**1.5, 2**x, x**x, x.norm(3)), floats(20).abs()),
    "integer division": (
        lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")),
        LARGE,
        SMALL,
    ),
    "integer powers": (lambda b: (b**27, b**b, (b > 0).square()), SMALL),
    "integer totals": (lambda a: (a.sum(0), a.cumsum(0), a.floor()), LARGE),
    "shifts": (lambda a, b: (a >> 1, a << b, a.int() << 33, a.int() >> 40), LARGE, SMALL),
    "float16 and a number": (lambda x: (x == 1e-3, x > 1e6, x % 0.7), HALVES.half()),
    "bfloat16 and a number": (lambda x: (x < 1e-3, x.fmod(0.7)), HALVES.bfloat16()),
    "doubles": (
        lambda x: (
            x.sum(1),
            x.var(-1),
            x.log_softmax(1),
            F.layer_norm(x, (8,)),
            F.adaptive_avg_pool2d(x, 5),
            F.interpolate(x, (5, 13), mode="bilinear"),
        ),
        IMAGE.double() * (1 + 1e-9),
    ),
    "no dimensions": (lambda x: (x.sum(0), x.cumsum(0), x.sort(), x.nonzero()), floats()),
    "no elements": (lambda x: (x.flip(0), x.mT @ x, x @ x.mT, x.sum(1)), floats(5, 0)),
    "long sums": (lambda x: (x.sum(), x.mean(), x.cumsum(0)), torch.full((500_000,), 0.1)),
    "norms of a constant": (lambda x: F.layer_norm(x, (49,)), torch.full((8, 49), 99.0)),
    "group norm": (lambda x, w: F.group_norm(x, 2, w, w), VOLUME, floats(4)),
    "running totals": (lambda x: (x.cumprod(1), x.logcumsumexp(0)), floats(5, 7)),
    "running extremes": (lambda x: (x.cummax(1), x.cummin(1)), TIES),
    "sorting keeps ties in order": (
        lambda x: (x.sort(stable=True), x.argsort(descending=True, stable=True)),
        TIES,
    ),
    "ranks": (lambda x: (x.median(1), x.kthvalue(2), x.quantile(0.3, 1)), floats(3, 8)),
    "searching": (lambda x, y: torch.searchsorted(x.sort()[0], y), ints(2, 9), ints(2, 5)),
    "unique": (lambda x: x.unique(return_inverse=True, return_counts=True), ints(20)),
    "masked": (lambda x: (x[0].masked_select(x > 0), x[x > 0].sort(), x.roll(2)), floats(4, 5)),
    "reducing scatters": (
        lambda x, i: [x.scatter_reduce(1, i, x.flip(0), how) for how in ("amax", "prod", "mean")],
        floats(3, 5),
        ints(3, 5),
    ),
    "bags": (lambda i, w: F.embedding_bag(i, w, torch.tensor([0, 2, 2])), ints(6), floats(5, 4)),
    "max pools": (
        lambda x: (F.max_pool2d(x, 3, 2, 1), F.max_pool1d(x[0], 2, 3, ceil_mode=True)),
        IMAGE.where(IMAGE > 0, -INF),
    ),
    "max pools with indices": (
        lambda x: (
            F.max_pool3d(x, 2, 2, 1, 2, True, return_indices=True),
            F.adaptive_max_pool2d(x[0], (4, 3), return_indices=True),
        ),
        VOLUME.round(),
    ),
    "average pools": (
        lambda x: [F.avg_pool2d(x, 3, 2, 1, count_include_pad=pad) for pad in (False, True)],
        IMAGE,
    ),
    "pools of volumes": (lambda x: (F.avg_pool3d(x, 2, 2, 1), F.adaptive_avg_pool3d(x, 3)), VOLUME),
    "conv3d": (layer(nn.Conv3d, 4, 6, 2, 2, 1, 2, groups=2), VOLUME),
    "transposed conv3d": (layer(nn.ConvTranspose3d, 4, 6, 3, 2, 1, 1, groups=2), VOLUME),
    "bilinear": (layer(nn.Bilinear, 3, 4, 5), floats(2, 3), floats(2, 4)),
    "encoder": (layer(nn.TransformerEncoderLayer, 8, 2, 16, batch_first=True), floats(2, 5, 8)),
    "inverse": (lambda a: (a.inverse(), a.det(), a.slogdet()), MATRICES),
    "solve": (lambda a, b: torch.linalg.solve(a, b), MATRICES, floats(4)),
    "cholesky": (factorise, MATRICES, floats(4, 2)),
    "complex arithmetic": (
        lambda z: (z * z.conj() / (z + 2j), z.abs(), z.angle(), z.exp(), z @ z.mH, z.sum(0)),
        WAVES,
    ),
    "complex casts": (lambda z: (z.cdouble(), z[0, 0].real.cfloat() * 1j), WAVES),
    "complex views": (write_through_complex_views, floats(3, 4, 2)),
    "fourier": (lambda z: (torch.fft.ifft2(z), torch.fft.fft(z.real), torch.fft.irfft(z)), WAVES),
    "istft": (resynthesise, floats(2, 64)),
    "tables": (lambda x: x * torch.kaiser_window(8) + torch.fft.fftfreq(8), floats(8)),
    "quantize": (requantize, floats(30)),
    "fake quantize": (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 2, 0, 9), IMAGE),
    "out": (fill_outs, floats(4, 5)),
    "foreach": (update_each, floats(3), floats(3)),
    "blocks": (in_blocks, floats(3, 8)),
    "map": (lambda x: map_rows(lambda row: (row.sin(), row.sum()), x), floats(4, 3)),
    "long scan": (lambda x: scan(lambda c, row: (c / 2 + row, c * row), x[0], x), floats(40, 3)),
    "associative scan": (lambda x: associative_scan(torch.add, x, 0), floats(5, 3)),
    "vmap": (lambda x: torch.vmap(torch.dot)(x, x), floats(5, 3)),
    "a loss with no batch": (
        lambda x, labels: F.multilabel_margin_loss(x, labels, reduction="none"),
        floats(4),
        torch.tensor([2, 0, -1, 1]),
    ),
    "equality": (lambda x: (x.equal(x), x.allclose(x + 1)), floats(3)),
}
# These compute in float64, which XNNPACK does not take, so one backend is enough.
WIDE = torch.linspace(-30, 30, 158, dtype=torch.float64)
ON_KERNELS_ALONE = {
    "gamma": (lambda x: (x.lgamma(), x.digamma(), x.polygamma(2)), WIDE + 0.05),
    "the poles of gamma": (lambda x: (x.lgamma(), x.digamma()), SPECIAL[:12]),
    "erfinv": (lambda x: ((x / 30).erfinv(), torch.special.log_ndtr(x)), WIDE),
    "bessel": (lambda x: (x.i0(), torch.special.i1e(x)), WIDE),
    "bessel in float32": (lambda x: (x.i0(), torch.special.i1(x)), WIDE.float()),
    "counts": (
        lambda x: (x.mode(), x.nonzero_static(size=7), x[0].bincount(x[1].float())),
        ints(3, 9),
    ),
    "unique rows": (
        lambda x: (x.unique(True, True, True, 0), x.unique_consecutive(True, True, 1)),
        ints(12, 3, high=2),
    ),
    "lost points of an image": (
        sample_everywhere,
        IMAGE.double(),
        lost_points(2, 3, 3, 2).double(),
    ),
    "lost points of a volume": (
        sample_everywhere,
        VOLUME.double(),
        lost_points(2, 2, 2, 2, 3).double(),
    ),
    "qr has eager's signs": (lambda a: torch.linalg.qr(a, "complete"), floats(2, 5, 3).double()),
    "a matrix of rank one": (decompose, floats(3, 1).double() * floats(1, 5).double()),
    "a complex matrix": (decompose, WAVES.cdouble()),
    "least squares": (
        lambda a, b: (torch.linalg.lstsq(a, b, driver="gelsd"), a.pinverse()),
        floats(5, 3).double(),
        floats(5, 2).double(),
    ),
    "complex systems": (
        lambda z: (torch.linalg.solve(z[:, :3], z), torch.linalg.cholesky(z @ z.mH)),
        WAVES.cdouble(),
    ),
}
# Each takes a tensor of shape (2, n, 8).
ANY_LENGTH = {
    "attention": lambda x: ATTENTION(x, x, x),
    "stft": lambda x: x.flatten(1).stft(4, 2, window=WINDOW[4:8], return_complex=True).abs(),
    "sorting": lambda x: (x.sort(1), x.cumprod(1)),
    "statistics": lambda x: (x.var(1, correction=0), F.group_norm(x.mT, 2)),
    "pools": lambda x: (F.max_pool2d(x[None], 3, 2, 1), F.avg_pool2d(x, 3, 2, 1)),
    "map": lambda x: map_rows(torch.sin, x.transpose(0, 1)),
}
NUMBERS = {
    "bits": lambda i, j, f: (i & j, i | j, (i > 0) ^ (j > 0)),
    "powers": lambda i, j, f: (f**2, torch.full((2,), f) ** j),
    "tensors": lambda i, j, f: (SMALL % j, SMALL // j, SMALL.int() * i),
}
REFUSED = {
    "aten.special_bessel_j0": torch.special.bessel_j0,
    "aten.linalg_eig": torch.linalg.eig,
    "aten.tanh.* complex": lambda x: (x * 1j).tanh(),
    "aten._to_copy.* torch.float8_e4m3fn": lambda x: x.to(torch.float8_e4m3fn).float(),
    "aten.view.dtype": lambda x: x.view(torch.int32),
    "aten.quantize_per_tensor": lambda x: torch.quantize_per_tensor(x, 1, 0, torch.qint8),
}
on_each_backend = pytest.mark.parametrize("backend", ["portable", "xnnpack"])


def copied(args):
    return pytree.tree_map_only(torch.Tensor, torch.clone, tuple(args))


def exported(function, example, tmp_path, backend="xnnpack", shapes=None):
    builder = multientry.Builder()
    builder.method(
        lambda s, *args: function(*args), example=copied(example), dynamic_shapes=shapes, name="run"
    )
    builder.export(backend).save(tmp_path / "operator.pte")
    return multientry.load(tmp_path / "operator.pte").run


def assert_agree(run, function, args):
    """On the results, and on the arguments afterwards."""
    ours, eagers = copied(args), copied(args)
    with torch.no_grad():
        pairs = (
            pytree.tree_leaves((run(*ours), ours)),
            pytree.tree_leaves((function(*eagers), eagers)),
        )
    for got, wanted in zip(*pairs, strict=True):
        is_double = getattr(wanted, "dtype", None) == torch.float64
        tolerance = {"rtol": 1e-12, "atol": 1e-12} if is_double else {}
        torch.testing.assert_close(got, wanted, equal_nan=True, **tolerance)


@on_each_backend
@pytest.mark.parametrize("name", SAME_AS_EAGER)
def test_an_operator_gives_what_eager_gives(name, backend, tmp_path):
    function, *args = SAME_AS_EAGER[name]
    assert_agree(exported(function, args, tmp_path, backend), function, args)


@pytest.mark.parametrize("name", ON_KERNELS_ALONE)
def test_a_numerical_method_gives_what_eager_gives(name, tmp_path):
    function, *args = ON_KERNELS_ALONE[name]
    assert_agree(exported(function, args, tmp_path), function, args)


@on_each_backend
@pytest.mark.parametrize("name", ANY_LENGTH)
def test_an_operator_takes_every_length(name, backend, tmp_path):
    function, shapes = ANY_LENGTH[name], ({1: Dim("n", min=1, max=12)},)
    run = exported(function, [floats(2, 5, 8)], tmp_path, backend, shapes)
    for length in (12, 1, 2, 7):
        assert_agree(run, function, [floats(2, length, 8)])


@on_each_backend
def test_a_tensor_may_prove_empty_at_run_time(backend, tmp_path):
    def reduce(x):
        return x.amax(1), x.log_softmax(0), x[x > 0], x.gather(1, x.long() * 0), x.reshape(4, -1)

    run = exported(reduce, [floats(5, 4)], tmp_path, backend, ({0: Dim("n", max=9)},))
    for length in (0, 3, 0):
        assert_agree(run, reduce, [floats(length, 4)])


@pytest.mark.parametrize("function", [torch.max, torch.argmin, lambda x: x.amin(0)])
def test_the_extreme_of_nothing_is_refused_as_in_eager(function, tmp_path):
    run = exported(function, [floats(5, 4)], tmp_path, shapes=({0: Dim("n", max=9)},))
    with pytest.raises(multientry.Error):
        run(floats(0, 4))


@pytest.mark.parametrize("name", NUMBERS)
def test_arithmetic_on_numbers_follows_the_arguments(name, tmp_path):
    run = exported(NUMBERS[name], (7, 2, 2.5), tmp_path)
    for args in [(7, 2, 2.5), (-7, -3, -0.5), (2**31 + 5, 3, 4.0)]:
        assert_agree(run, NUMBERS[name], args)


@pytest.mark.parametrize("named", REFUSED)
def test_what_cannot_run_is_refused_at_export_by_name(named, tmp_path):
    with pytest.raises(multientry.Error, match=named):
        exported(REFUSED[named], [floats(3, 3)], tmp_path)


@pytest.mark.parametrize(
    ("function", "fault"),
    [(torch.linalg.inv, "singular"), (torch.linalg.cholesky, "not positive definite")],
)
def test_a_matrix_that_eager_rejects_is_refused(function, fault, tmp_path):
    run = exported(function, [torch.eye(2)], tmp_path)
    with pytest.raises(multientry.Error, match=fault):
        run(torch.tensor([[1.0, 2.0], [2.0, 4.0]]))


@on_each_backend
def test_norms_keep_their_precision_far_from_zero(backend, tmp_path):
    def norms(x):
        return F.layer_norm(x, (16,)), F.group_norm(x, 2), x.var(-1)

    x = ints(8, 4, 16).float()
    torch.testing.assert_close(exported(norms, [x], tmp_path, backend)(x + 10_000), norms(x))


@on_each_backend
def test_batch_norm_in_training_keeps_eagers_statistics(backend, tmp_path):
    model = nn.BatchNorm2d(3)
    builder = multientry.Builder(model)
    builder.method(model.forward, example=(IMAGE,))
    builder.export(backend).save(tmp_path / "norm.pte")
    session = multientry.load(tmp_path / "norm.pte")
    for x in (IMAGE, IMAGE * 2 + 1):
        torch.testing.assert_close(session.forward(x), model(x))
    for name, buffer in model.named_buffers():
        torch.testing.assert_close(session.state[name], buffer)
