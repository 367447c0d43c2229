"""`verify` runs a method with gradients if it takes one, and under `no_grad` otherwise."""

import pytest
import torch
from torch import nn

import multientry
from multientry.verification import Mismatch

X = torch.linspace(-1, 1, 8).view(2, 4)


class Learner(nn.Module):
    def __init__(self, rate=0.1):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.3), nn.Linear(6, 1))
        self.optimiser = torch.optim.SGD(self.parameters(), lr=rate, momentum=0.9)
        self.register_buffer("calls", torch.tensor(0))

    def learn(self, x):
        # These writes come before the gradient, and must count once.
        self.calls += 1
        loss = self.net(x.mul_(0.5)).sin().mean()
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return loss.detach()

    def shrink(self):
        self.net[0].weight.mul_(0.5)  # Eager allows this only under no_grad.


def declared(model):
    builder = multientry.Builder(model, seed=0)
    builder.method(model.learn, example=(X,))
    builder.method(model.shrink)
    return builder


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("training") / "learner.pte"
    declared(Learner()).export().save(path)
    return path


def test_training_with_dropout_matches_eager_and_leaves_the_model_alone(path):
    model, script = Learner(), [("learn", X), ("shrink",), ("learn", X)]
    report = multientry.verify(declared(model), path, script=script, sequences=2, length=8)
    assert report.compared["learn"] > 2
    assert not report.rejected
    torch.testing.assert_close(model.state_dict(), Learner().state_dict(), rtol=0, atol=0)
    assert not model.optimiser.state
    assert all(p.grad is None and p.requires_grad for p in model.parameters())


def test_another_learning_rate_is_noticed(path):
    with pytest.raises(Mismatch, match="buffer net"):
        multientry.verify(declared(Learner(0.2)), path, script=[("learn", X)], sequences=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 2, 2, dropout=0.5, batch_first=True),
        lambda: nn.GRU(4, 2, 2, dropout=0.5, bidirectional=True),
    ],
    ids=["lstm", "gru"],
)
def test_recurrent_layers_keep_their_dropout_under_autograd(make, tmp_path):
    def slope(s, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(s(x)[0].sum(), x)

    builder = multientry.Builder(make().requires_grad_(False), seed=0)
    builder.method(slope, example=(torch.stack([X, -X]),))
    builder.export("portable").save(tmp_path / "recurrent.pte")
    report = multientry.verify(builder, tmp_path / "recurrent.pte", sequences=1, length=3)
    assert report.compared["slope"] > 2
