"""Other decoders of about the race's size, with default options, against eager `generate`."""

import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import multientry
from benchmarks.figures import Section, Table, at_least
from benchmarks.settings import Settings
from benchmarks.timing import medians
from multientry import recipes

_GROUPED = {"num_key_value_heads": 4, "head_dim": 64, "tie_word_embeddings": True}
_KINDS: dict[str, dict[str, Any]] = {
    "gpt2": {},
    "qwen3": _GROUPED,
    "gemma2": _GROUPED | {"sliding_window": 512},
}


def run(settings: Settings) -> Section:
    rows = {kind: _row(kind, settings) for kind in filter(settings.keeps, _KINDS)}
    title = f"{settings.generated} tokens after a prompt of {settings.early}, ms a token:"
    return Section(
        (Table(title, "Architecture", rows),),
        (
            at_least(
                "Other architectures: eager `generate` / ours",
                1.2,
                {kind: row["eager / ours"] for kind, row in rows.items()},
            ),
        ),
    )


def _model(kind: str, settings: Settings) -> Any:
    width = settings.width * 3 // 2
    config = AutoConfig.for_model(
        kind,
        hidden_size=width,
        intermediate_size=width * 8 // 3,
        num_hidden_layers=settings.depth * 3 // 2,
        num_attention_heads=12,
        vocab_size=width * 64,
        max_position_embeddings=settings.max_length,
        bos_token_id=None,
        eos_token_id=None,
        pad_token_id=None,
        **_KINDS[kind],
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def _row(kind: str, settings: Settings) -> dict[str, Any]:
    model, count = _model(kind, settings), settings.generated
    prompt = torch.randint(model.config.vocab_size, (1, settings.early))
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        recipes.causal_lm(model, settings.max_length).export().save(Path(folder, "model.pte"))
        export_seconds = time.process_time() - start
        session = multientry.load(Path(folder, "model.pte"))
    tokens = {}

    def ours() -> None:
        session.reset()
        tokens["ours"] = list(recipes.generate(session, prompt, count))

    def eager() -> None:
        result = model.generate(prompt, max_new_tokens=count, do_sample=False)
        tokens["eager"] = result[0, settings.early :].tolist()

    times = medians({"multientry": ours, "eager": eager}, min(settings.rounds, 3))
    return {
        "weights, MB": sum(weight.nbytes for weight in model.parameters()) / 1e6,
        **{key: 1e3 * seconds / count for key, seconds in times.items()},
        "eager / ours": times["eager"] / times["multientry"],
        "same tokens": "yes" if tokens["ours"] == tokens["eager"] else "**no**",
        "export, CPU-s": export_seconds,
    }
