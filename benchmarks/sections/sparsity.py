"""Decoders that use a part of what they hold: a sliding window, and a mixture of experts."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import multientry
from benchmarks.figures import Cell, Section, Table, at_most
from benchmarks.settings import Settings
from benchmarks.timing import medians
from multientry import recipes


def run(settings: Settings) -> Section:
    chunk, inner, far = settings.chunk, settings.width, 8 * settings.max_length
    window = _session(settings, "mistral", far, sliding_window=chunk, intermediate_size=2 * inner)
    dense = _session(settings, "mistral", 4 * chunk, intermediate_size=2 * inner)
    routing = {"num_local_experts": 16, "num_experts_per_tok": 2}
    experts = _session(settings, "mixtral", 4 * chunk, intermediate_size=inner, **routing)
    tokens = torch.randint(1000, (1, chunk), generator=torch.Generator().manual_seed(0))
    late, early = far - 3 * chunk, 2 * chunk
    pairs = {
        f"A token at {late:,} / at {early:,}, with a window of {chunk}": (
            1.2,
            *(_at(window, position, tokens[:, :1]) for position in (late, early)),
        ),
        "A token: 2 of 16 experts / dense": (
            1.3,
            *(_at(s, 0, tokens[:, :1]) for s in (experts, dense)),
        ),
        "A prefill: 2 of 16 experts / dense": (2, *(_at(s, 0, tokens) for s in (experts, dense))),
    }
    rows: dict[str, dict[str, Cell]] = {}
    for name, (_, first, second) in pairs.items():
        times = medians({"first": first, "second": second}, 4 * settings.rounds)
        rows[name] = {k: 1e3 * t for k, t in times.items()} | {
            "ratio": times["first"] / times["second"]
        }
    scratch = f"The prefill with experts plans {experts[1] / 1e6:.1f} MB of scratch."
    goals = (at_most(name, pairs[name][0], float(row["ratio"])) for name, row in rows.items())
    return Section((Table("ms a call:", "Comparison", rows),), tuple(goals), (scratch,))


def _session(settings: Settings, kind: str, max_length: int, **sizes: int) -> tuple[Any, int]:
    """A session, and the scratch of its prefill."""
    config = AutoConfig.for_model(
        kind,
        hidden_size=settings.width,
        num_hidden_layers=max(settings.depth // 4, 1),
        num_attention_heads=8,
        num_key_value_heads=2,
        vocab_size=1000,
        **sizes,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    program = recipes.causal_lm(model, max_length, chunk=settings.chunk, llm_runner=False).export()
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder, "model.pte"))
        return multientry.load(Path(folder, "model.pte")), program.costs["prefill"].scratch


def _at(loaded: tuple[Any, int], position: int, tokens: torch.Tensor) -> Any:
    return functools.partial(feed, loaded[0], torch.tensor(position), tokens)


def feed(session: Any, position: torch.Tensor, tokens: torch.Tensor) -> None:
    session.state["cache.position"] = position
    (session.step if tokens.shape[1] == 1 else session.prefill)(tokens)
