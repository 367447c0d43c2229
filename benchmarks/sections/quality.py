"""What each kind of quantisation costs a real language model, measured through the runtime."""

import functools
import math
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoTokenizer

import multientry
from benchmarks.figures import Cell, Section, Table
from benchmarks.racing.course import Course
from benchmarks.sections.sparsity import feed
from benchmarks.settings import Settings
from benchmarks.timing import medians
from multientry import recipes

# Two sets of chapters from Python's language reference, which every Python has.
_SCORED = ("objects", "execmodel", "types")
_CALIBRATION = ("import", "exceptions", "calls", "comparisons", "formatstrings")
_KINDS: dict[str, tuple[Any, bool]] = {
    "multientry": (None, False),
    "multientry int8": ("int8", False),
    "multientry int8, calibrated": ("int8", True),
    "multientry int4": ("int4", False),
    "multientry int4, calibrated": ("int4", True),
}


@torch.no_grad()
def run(settings: Settings) -> Section:
    length = settings.max_length // 4
    model = Course(settings.model, length, settings.chunk).pretrained()
    scored, seen = _passages(settings, _SCORED, 4), _passages(settings, _CALIBRATION, 8)
    exact = [model(passage[None]).logits[0].log_softmax(-1) for passage in scored]
    calls: list[Any] = []
    for passage in seen:
        calls += [("reset",), *(("prefill", part[None]) for part in passage.split(settings.chunk))]
    builder = recipes.causal_lm(model, length, chunk=settings.chunk, llm_runner=False)
    rows: dict[str, dict[str, Cell]] = {}
    sessions = {}
    for name in filter(settings.keeps, _KINDS):
        scheme, calibrates = _KINDS[name]
        start = time.process_time()
        program = builder.export(quantize=scheme, calibration=calls if calibrates else None)
        seconds = time.process_time() - start
        with tempfile.TemporaryDirectory() as folder:
            program.save(path := Path(folder, "model.pte"))
            sessions[name], size = multientry.load(path), path.stat().st_size
        pairs = zip(scored, exact, strict=True) if scheme else ()
        losses = [_divergence(sessions[name], *pair) for pair in pairs]
        rows[name] = {
            "KL divergence, nats": sum(losses) / scored.numel() if scheme else math.nan,
            "file, MB": size / 1e6,
            "export, CPU-s": seconds,
        }
    for column, count in (("ms a token", 1), (f"ms to prefill {settings.chunk}", settings.chunk)):
        given = torch.tensor(0), scored[:1, :count]
        timed = {name: functools.partial(feed, each, *given) for name, each in sessions.items()}
        for name, seconds in medians(timed, settings.rounds, turn=0.05).items():
            rows[name][column] = 1e3 * seconds
    title = f"On {scored.numel():,} tokens, after calibration on {seen.numel():,} others:"
    return Section((Table(title, "File", rows),), ())


def _passages(settings: Settings, chapters: tuple[str, ...], count: int) -> torch.Tensor:
    length = settings.max_length // 4
    prose = " ".join(" ".join(topics[name] for name in chapters).split())[: 7 * count * length]
    tokens = AutoTokenizer.from_pretrained(settings.model).encode(prose)
    return torch.tensor(tokens[: count * length]).view(count, length)


def _divergence(session: Any, tokens: torch.Tensor, exact: torch.Tensor) -> float:
    session.reset()
    ours = torch.cat([session.step(token.view(1, 1)) for token in tokens]).log_softmax(-1)
    return float((exact.exp() * (exact - ours)).sum())
