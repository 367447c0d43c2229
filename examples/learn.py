"""Teaches a gesture classifier a new gesture from five samples, in the file alone."""

import math
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import multientry

POINTS = 32
# The path of a finger, as x and y at each time from 0 to 1. The last is new to the classifier.
GESTURES = {
    "swipe": lambda t: (2 * t - 1, 0 * t),
    "circle": lambda t: (torch.cos(2 * math.pi * t), torch.sin(2 * math.pi * t)),
    "tick": lambda t: (2 * t - 1, 3 * (t - 0.3).abs() - 1),
    "zigzag": lambda t: (2 * t - 1, torch.sin(5 * math.pi * t)),
}
NEW = len(GESTURES) - 1


def draw(labels):
    """Made-up strokes, each with a size, a pace and a tremor of its own."""
    paths = list(GESTURES.values())
    times = torch.linspace(0, 1, POINTS) ** (0.7 + 0.6 * torch.rand(len(labels), 1))
    strokes = torch.stack([torch.stack(paths[n](t)) for n, t in zip(labels, times, strict=True)])
    return strokes * (0.6 + 0.8 * torch.rand(len(labels), 1, 1)) + 0.15 * torch.randn_like(strokes)


class Classifier(nn.Module):
    """Trains on the known gestures, and then freezes all but its head."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv1d(2, 8, 5, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(112, 32), nn.ReLU()
        )
        self.head = nn.Linear(32, len(GESTURES))
        labels = torch.arange(NEW).repeat(16)
        optimiser = torch.optim.Adam(self.parameters(), lr=0.003)
        for _ in range(30):
            optimiser.zero_grad()
            F.cross_entropy(self.head(self.backbone(draw(labels))), labels).backward()
            optimiser.step()
        self.backbone.requires_grad_(False)
        self.optimiser = torch.optim.Adam(self.head.parameters(), lr=0.05)
        # Each lesson repeats some of the known gestures, so that the head does not forget them.
        self.old_labels = labels[:15]
        self.old_features = self.backbone(draw(self.old_labels))

    def learn(self, strokes, labels):
        features = torch.cat([self.backbone(strokes), self.old_features])
        loss = F.cross_entropy(self.head(features), torch.cat([labels, self.old_labels]))
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return loss.item()

    @torch.no_grad()
    def predict(self, strokes):
        return self.head(self.backbone(strokes)).argmax(-1)


def plot(losses, rows=8):
    for level in (max(losses) * (row + 0.5) / rows for row in reversed(range(rows))):
        print(f"{level:5.2f} |", "".join("█" if loss >= level else " " for loss in losses).rstrip())
    print(f"      +{'-' * len(losses)} {len(losses)} steps")


def report(when, session, strokes, labels):
    is_right = (session.predict(strokes) == labels).float()
    known, new = is_right[labels != NEW].mean(), is_right[labels == NEW].mean()
    print(f"{when}, it gets {known:.0%} of the known gestures and {new:.0%} of the new one.")


def main():
    torch.manual_seed(0)
    model, lesson = Classifier(), torch.full((5,), NEW)
    samples, labels = draw(lesson), torch.arange(len(GESTURES)).repeat(50)
    unseen = draw(labels)

    builder, batch = multientry.Builder(model), {0: Dim("batch", min=1, max=256)}
    builder.method(model.learn, example=(samples, lesson), dynamic_shapes=(batch, batch))
    builder.method(model.predict, example=(samples,), dynamic_shapes=(batch,))

    with tempfile.TemporaryDirectory() as folder:
        path, learnt = Path(folder, "gestures.pte"), Path(folder, "learnt.safetensors")
        builder.export().save(path)
        session = multientry.load(path)
        report("At first", session, unseen, labels)
        plot([session.learn(samples, lesson) for _ in range(60)])
        session.snapshot().save(learnt)

        restarted = multientry.load(path)
        restarted.restore(learnt)
        report("After a restart", restarted, unseen, labels)


if __name__ == "__main__":
    main()
