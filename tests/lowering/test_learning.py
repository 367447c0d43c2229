"""Models that train themselves match eager in every result, weight and optimiser state."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.export import Dim
from torch.nn.utils.parametrizations import weight_norm
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from twins import fresh

import multientry

TOLERANCE = {"rtol": 1e-3, "atol": 2e-5}
BATCH = Dim("batch", min=1, max=8)


def rand(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


class Learner(nn.Module):
    def __init__(self, net=None, optimiser=None, scheduler=None):
        super().__init__()
        self.net = net() if net else nn.Linear(4, 3)
        trained = [p for p in self.parameters() if p.requires_grad]
        self.optimiser = (optimiser or partial(optim.SGD, lr=0.1))(trained)
        self.scheduler = scheduler and scheduler(self.optimiser)

    def descend(self, loss):
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        if isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau):
            self.scheduler.step(loss.item())
        elif self.scheduler:
            self.scheduler.step()
        return loss.detach()

    def learn(self, x):
        return self.descend(self.predict(x).sin().mean())

    def predict(self, x):
        result = self.net(x)
        return result[0] if isinstance(result, tuple) else result


class Pair:
    """A model in eager with gradients on, beside its program. Each method takes `example`."""

    def __init__(self, make, folder, example, *names, shapes=None, **options):
        self.model, self.eager = (torch.manual_seed(0) and make() for _ in range(2))
        self.builder, self.path = multientry.Builder(self.model), folder / "model.pte"
        for name in names or ["learn"]:
            method = getattr(self.model, name)
            self.builder.method(method, example=(example,), dynamic_shapes=shapes, name=name)
        self.program = self.builder.export(**options)
        self.program.save(self.path)
        self.session = multientry.load(self.path)

    def call(self, name, x):
        expected = getattr(self.eager, name)(fresh(x))
        torch.testing.assert_close(self.session.call(name, fresh(x)), expected, **TOLERANCE)
        ours, first = self.session.state, self.model.state_dict()
        for key, tensor in self.eager.state_dict().items():
            torch.testing.assert_close(ours.get(key, first[key]), tensor, **TOLERANCE)

    def learn(self, x, steps=3):
        for step in range(steps):
            self.call("learn", x.roll(step, -1))


OPTIMISERS = {
    "nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "amsgrad": partial(optim.Adam, lr=0.1, amsgrad=True),
    "foreach": partial(optim.AdamW, lr=0.1, foreach=True),
    "rmsprop": partial(optim.RMSprop, centered=True, momentum=0.5),
    "groups": lambda p: optim.SGD([{"params": p[:1], "lr": 0.5}, {"params": p[1:]}], lr=0.1),
    **{name: getattr(optim, name) for name in ("Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam")},
    **{name: getattr(optim, name) for name in ("ASGD", "Rprop", "Adafactor")},
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_an_optimiser_steps_as_in_eager(name, tmp_path):
    Pair(partial(Learner, optimiser=OPTIMISERS[name]), tmp_path, rand(2, 4)).learn(rand(2, 4), 8)


SCHEDULERS = {
    "step": partial(lr_scheduler.StepLR, step_size=2, gamma=0.5),
    "milestones": partial(lr_scheduler.MultiStepLR, milestones=[2, 4, 4], gamma=0.5),
    "exponential": partial(lr_scheduler.ExponentialLR, gamma=0.5),
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=3),
    "restarts": partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=2, T_mult=2),
    "warm-up": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: min(1.0, (step + 1) / 4)),
    "plateau": partial(lr_scheduler.ReduceLROnPlateau, patience=0),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_sets_the_rate_as_in_eager(name, tmp_path):
    Pair(partial(Learner, scheduler=SCHEDULERS[name]), tmp_path, rand(2, 4)).learn(rand(2, 4), 8)


def convolutions():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, stride=2, padding=1, groups=2),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(4, 2, 2, stride=2),
        nn.GroupNorm(1, 2),
        nn.AvgPool2d(2),
    )


NETS = {
    "convolutions": (convolutions, rand(3, 2, 6, 6)),
    "lstm": (partial(nn.LSTM, 4, 3, batch_first=True), rand(3, 2, 4)),
    "transformer": (
        partial(nn.TransformerEncoderLayer, 4, 2, 8, dropout=0.0, batch_first=True),
        rand(3, 5, 4),
    ),
    "embedding": (
        lambda: nn.Sequential(nn.Embedding(7, 4, padding_idx=0), nn.RMSNorm(4), nn.Linear(4, 2)),
        torch.tensor([[0, 1], [1, 6], [3, 3]]),
    ),
}


@pytest.mark.parametrize("name", NETS)
def test_layers_learn_with_a_dynamic_batch(name, tmp_path):
    net, x = NETS[name]
    pair = Pair(partial(Learner, net), tmp_path, x, shapes=({0: BATCH},))
    for batch in (x, x[:1], torch.cat([x, x.flip(1)])):
        pair.call("learn", batch)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return (x * weight).round()

    @staticmethod
    def backward(ctx, grad):
        return None, 2 * (grad * ctx.saved_tensors[0]).sum(0)


def custom_function(s, x):
    return s.descend(Doubled.apply(x[:, :3], s.net.bias).sum())


def second_order(s, x):
    (slope,) = torch.autograd.grad(s.net(x.requires_grad_()).tanh().sum(), x, create_graph=True)
    return s.descend(slope.square().sum())


def by_hand(s, x):
    weights = [p for p in s.parameters() if p.requires_grad]
    grads = torch.autograd.grad(s.net(x).square().sum(), weights)
    for weight, grad in zip(weights, grads, strict=True):
        weight.data -= 0.1 * grad
    return grads


def branch(s, x):
    y = s.net(x)
    if x[0, 0] > 0:
        y = y.exp()
    with torch.no_grad():
        chosen = y if x[0, 1] > 0 else s.net.bias.expand(2, 3).detach()
    return s.descend((y * chosen).mean())


def chooses_a_weight(s, x):
    with torch.no_grad():
        chosen = s.net.bias if x[0, 1] > 0 else s.hidden[0]
    return s.descend(chosen.sin().sum() + s.net(x).sum())


def pads_and_measures(s, x):
    y = s.net(x)[None]
    padded = nn.functional.pad(y, (2, -1, 1, 2), mode="replicate")
    wide = nn.functional.interpolate(y[None], scale_factor=2)
    distances = sum(torch.cdist(y, y[0, :1].expand(3, 3), power) for power in (1, 2, 3))
    return s.descend(sum(each.sin().mean() for each in (padded, wide, distances)))


def writes_to_views(s, x):
    y = torch.zeros(3, 4)
    y.reshape(2, 6)[1, 1:4].add_(s.net(x)[1])
    y[0] = s.net.weight.flatten()[2:6]
    return s.descend((y.t()[1:] * torch.arange(3)).sin().sum())


def checkpointed(s, x):
    return s.descend(checkpoint(lambda y: s.net(y).tanh(), x, use_reentrant=False).sum())


def accumulates(s, x):
    s.net(x).square().mean().backward()
    s.calls += 1
    if s.calls % 2 == 0:
        nn.utils.clip_grad_value_(s.parameters(), 0.5)
        s.optimiser.step()
        s.optimiser.zero_grad(set_to_none=False)


def freezes_in_turn(s, x):
    s.net.bias.requires_grad_(not s.net.bias.requires_grad)
    return s.descend(s.net(x).sin().sum())


def truncates(s, x):
    s.hidden = (s.net(x) + s.hidden.detach()).tanh()
    return s.descend(s.hidden.sum())


def transforms(s, x):
    def loss(weights, sample):
        return torch.func.functional_call(s.net, weights, sample).sin().sum()

    def output(y):
        return s.net(y).tanh()

    each = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(s.net.named_parameters()), x)
    curvature = torch.func.hessian(lambda y: output(y).sum())(x[0])
    return each, torch.func.jvp(output, (x,), (x,)), curvature


@torch.no_grad()
def decorated(s, x):
    with torch.enable_grad():
        (grad,) = torch.autograd.grad(s.net(x).sin().sum(), s.net.weight)
    s.net.weight -= grad / max(1.0, float(grad.norm()))


def learner(function):
    class Model(Learner):
        learn = function

        def __init__(self):
            super().__init__()
            self.calls, self.hidden = 0, torch.zeros(2, 3)

        def observe(self, x):
            self.hidden = self.net(x)

    return Model


WAYS = [custom_function, second_order, by_hand, branch, writes_to_views, checkpointed]
WAYS += [accumulates, freezes_in_turn, truncates, transforms, decorated, chooses_a_weight]
WAYS += [pads_and_measures]


@pytest.mark.parametrize("function", WAYS)
def test_a_way_to_use_autograd_matches_eager(function, tmp_path):
    pair = Pair(learner(function), tmp_path, rand(2, 4), backend="portable")
    pair.learn(rand(2, 4), 5)


def through_calls(s, x):
    return s.descend((s.hidden + s.net(x)).sum())


def through_cond(s, x):
    return s.descend(torch.cond(x.sum() > 0, torch.sin, torch.cos, (s.net(x),)).sum())


def without_graph(s, x):
    with torch.no_grad():
        return s.descend(s.net(x).sum())


def replaces_a_weight(s, x):
    (grad,) = torch.autograd.grad(s.net(x).sum(), s.hidden.requires_grad_())
    s.hidden = s.hidden - grad


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (through_calls, "sends a gradient through hidden"),
        (through_cond, "needs gradients through cond"),
        (without_graph, "does not require one"),
        (replaces_a_weight, "has autograd track a buffer"),
    ],
)
def test_a_gradient_that_would_be_lost_is_refused(function, message, tmp_path):
    with pytest.raises(multientry.Error, match=message):
        Pair(learner(function), tmp_path, rand(2, 4), "observe", "learn")


def test_tied_and_normalised_weights_learn(tmp_path):
    def net():
        layers = nn.Sequential(nn.Linear(4, 4), weight_norm(nn.Linear(4, 4)), nn.Linear(4, 4))
        layers[2].weight = layers[0].weight
        return layers

    Pair(partial(Learner, net), tmp_path, rand(2, 4), state="caller").learn(rand(2, 4))


def head_on_a_backbone():
    def net():
        return nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.ReLU(), nn.Linear(8, 3))

    return Learner(net, partial(optim.Adam, lr=0.1))


def test_only_what_is_trained_is_state_and_a_snapshot_keeps_it(tmp_path):
    pair, x = Pair(head_on_a_backbone, tmp_path, rand(2, 4), "learn", "predict"), rand(2, 4)
    pair.learn(x)
    tensors = {name for name, value in pair.session.state.items() if torch.is_tensor(value)}
    weights = {"net.2.weight", "net.2.bias"}
    moments = ("step", "exp_avg", "exp_avg_sq")
    assert tensors == weights | {f"optimiser.state.{w}.{m}" for w in weights for m in moments}
    pair.session.snapshot().save(tmp_path / "learnt.safetensors")
    pair.session = multientry.load(pair.path)
    pair.session.restore(tmp_path / "learnt.safetensors")
    pair.learn(x)
    pair.call("predict", x)


def trained_for_a_step():
    model = head_on_a_backbone()
    model.net[2].bias.register_hook(lambda grad: -grad)
    model.learn(rand(5, 4))
    return model


def test_export_goes_on_from_eager_training_and_leaves_the_model_alone(tmp_path):
    pair = Pair(trained_for_a_step, tmp_path, rand(2, 4))

    def everything(model):
        weights = [(p, p.grad, p._version, p.requires_grad) for p in model.parameters()]
        return weights, model.optimiser.state_dict()["state"]

    torch.testing.assert_close(everything(pair.model), everything(pair.eager), rtol=0, atol=0)
    pair.learn(rand(2, 4))


def test_batch_norm_may_average_over_all_batches(tmp_path):
    def net():
        return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, momentum=None))

    Pair(partial(Learner, net), tmp_path, rand(5, 4)).learn(rand(5, 4))


def test_a_loss_that_checks_its_variance_learns_and_refuses_a_negative_one(tmp_path):
    class Gaussian(Learner):
        def learn(self, x):
            return self.descend(nn.functional.gaussian_nll_loss(self.net(x), x[:, 1:], x[:, :3]))

    pair = Pair(Gaussian, tmp_path, rand(5, 4).exp())
    pair.learn(rand(5, 4).exp())
    with pytest.raises(multientry.Error, match="negative"):
        pair.session.learn(-torch.ones(5, 4))


def test_methods_freeze_and_thaw_a_weight_between_steps(tmp_path):
    class Thawing(Learner):
        def freeze(self, x):
            self.net.weight.requires_grad_(False)

        def thaw(self, x):
            self.net.weight.requires_grad_(True)

        def set_rate(self, x):
            self.optimiser.param_groups[0]["lr"] = x.abs().mean().item() / 10

    names = ("learn", "freeze", "thaw", "set_rate", "predict")
    pair = Pair(partial(Thawing, optimiser=optim.AdamW), tmp_path, rand(5, 4), *names)
    for name in names:
        pair.call(name, rand(5, 4)), pair.call("learn", rand(5, 4))


def test_a_model_with_state_that_starts_absent_verifies(tmp_path):
    pair = Pair(partial(Learner, optimiser=optim.Adam), tmp_path, rand(5, 4))
    assert multientry.verify(pair.builder, pair.path, sequences=1, length=3)


def test_calibration_takes_the_method_that_predicts_and_not_the_one_that_learns(tmp_path):
    def net():
        return nn.Sequential(nn.Linear(32, 32).requires_grad_(False), nn.Linear(32, 2))

    x = rand(64, 32)
    make = partial(Pair, partial(Learner, net), tmp_path, x, "learn", "predict", quantize="int4")
    with pytest.raises(multientry.Error, match="such as one that predicts"):
        make(calibration=[("learn", x)])
    constants = make(calibration=[("predict", x)]).program.constants
    assert [c.quantization.origin for c in constants if c.quantization] == ["calibrated"]


def test_a_method_may_leave_inference_mode_to_learn(tmp_path):
    class Adapting(Learner):
        @torch.inference_mode(False)
        def learn(self, x):
            return super().learn(x)

    def net():
        return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))

    Pair(partial(Adapting, net), tmp_path, rand(5, 4)).learn(rand(5, 4))


def test_a_pool_over_a_signal_of_any_length_learns(tmp_path):
    def net():
        return nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.MaxPool1d(3, 2, 1), nn.AvgPool1d(2))

    shapes = ({2: Dim("length", min=20, max=500)},)
    pair = Pair(partial(Learner, net), tmp_path, rand(3, 2, 40), shapes=shapes)
    for length in (20, 333, 500):
        pair.call("learn", rand(3, 2, length))


IN_FORKED_WORKERS = """
import multiprocessing, torch, multientry

class Net(torch.nn.Linear):
    def learn(self, x):
        self(x).sum().backward()

def export(name):
    builder = multientry.Builder(net := Net(2, 1))
    builder.method(getattr(net, name), example=(torch.ones(2),))
    builder.export()

torch.set_num_threads(2)
# PyTorch sets a thread up on first use, which must not be left to the workers.
torch.get_num_threads()
{before}
for _ in range({workers}):
    worker = multiprocessing.get_context("fork").Process(target=export, args=["learn"])
    worker.start()
    worker.join()
    print(worker.exitcode)
"""


@pytest.mark.parametrize(
    ("before", "workers"),
    [
        pytest.param('export("learn")', 1, id="after our export"),
        # Here autograd's threads race, which they lose only now and then.
        pytest.param(
            'export("forward"); torch.export.export(Net(2, 1), (torch.ones(2),))',
            16,
            id="after torch.export",
        ),
    ],
)
def test_a_forked_worker_exports_a_method_that_learns(before, workers):
    command = [sys.executable, "-c", IN_FORKED_WORKERS.format(before=before, workers=workers)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["0"] * workers, done.stderr
