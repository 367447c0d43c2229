"""From a model's name to a checked file: what `multientry export NAME_OR_FOLDER` does."""

import gc
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from attrs import frozen

from multientry.builder import Builder
from multientry.notes import note
from multientry.recipes.commands import hub, turns
from multientry.recipes.commands.tokenizer_files import TokenizerFiles, save_tokenizer
from multientry.recipes.common import agree
from multientry.recipes.language import preparing, settings
from multientry.recipes.language.causal import causal_lm
from multientry.recipes.language.seq2seq import encoder_decoder
from multientry.recipes.language.vision import vision_language
from multientry.sessions.session import load
from multientry.state.errors import Error
from multientry.state.signature import dtype_name

_DEFAULT_LENGTH = 2048
_SAMPLES = 30 * 16_000
_PROSE = "The river rose in the night, and by morning the old bridge was the only way into town."
_CHECKED_TOKENS = 16
# Each of ExecuTorch's runners, by a method that it calls.
_RUNNERS = {"encoder": "ASR runner", "vision_encoder": "MultimodalRunner", "forward": "LLM runner"}
_SOUND = ("input_features", "input_values")


@frozen
class Exported:
    """`divergence` is the mean KL divergence of the file's predictions from eager float32's.

    `largest_inputs` has a shape and a dtype for each method that a conversation calls. `command` is
    the one that runs the file, and `runner` the one of ExecuTorch's, where there is one.
    """

    tokenizer: TokenizerFiles
    largest_inputs: dict[str, tuple[tuple[int, ...], str]]
    command: str | None
    runner: str | None
    positions: int
    agrees: bool
    divergence: float


def export_pretrained(
    source: str,
    output: Path,
    recipe_options: dict[str, Any],
    export_options: dict[str, Any],
    calibration: str | None,
    report: Callable[[str], None],
) -> Exported:
    loader = hub.loader_for(source)
    report(f"Loading {source}")
    model, tokenizer = hub.load_model(source, loader), hub.load_tokenizer(source)
    limit = min(preparing.position_limit(model) or _DEFAULT_LENGTH, _DEFAULT_LENGTH)
    report(f"Exporting a {type(model).__name__}")
    options = {"max_length": limit} | _encoder_input(model) | recipe_options
    if model.config.is_encoder_decoder and model.main_input_name in _SOUND:
        options["feature_extractor"] = hub.load_extractor(source)
    for recipe in (recipes := _recipes_for(model, options)):
        try:
            builder = recipe(model, **options)
            _add_reply_ends(builder, model, tokenizer)
            examples = _examples(builder)
            calls: dict[str, Any] = {}
            if calibration is not None:
                calls["calibration"] = _calibration_calls(examples, tokenizer, calibration)
            program = builder.export(**export_options, **calls)
            break
        except Error as error:
            if recipe is recipes[-1]:
                raise
            note(f"Pictures could not be exported. {error.cause}")
    program.save(output)

    report("Checking against eager")
    tokens = _test_tokens(model, tokenizer)[:, : min(_CHECKED_TOKENS, examples["capacity"])]
    inputs = examples.get("encode")
    with torch.no_grad():
        given = {"input_ids": tokens} if inputs is None else {"decoder_input_ids": tokens}
        expected = model(*inputs or (), **given, use_cache=False).logits[0]
    files = save_tokenizer(tokenizer, output, expected.shape[1])
    runner = _runner(examples) if export_options["state"] == "shared" else None
    _note_what_the_runner_ignores(model, runner)
    # The runtime packs a copy of the weights, so the model goes first.
    del model, builder, program
    gc.collect()
    first = min(tokens.shape[1] // 2 or 1, examples["chunk"])
    actual, expected = _logits(output, inputs, tokens, first), expected[first - 1 :]
    divergence = torch.nn.functional.kl_div(
        actual.log_softmax(1), expected.log_softmax(1), log_target=True, reduction="batchmean"
    )
    return Exported(
        tokenizer=files,
        largest_inputs=_largest_inputs(examples, options),
        command=_command(examples) if files.paths else None,
        runner=runner,
        positions=len(actual),
        agrees=agree(actual, expected),
        divergence=max(divergence.item(), 0),
    )


def _add_reply_ends(builder: Builder, model: Any, tokenizer: Any) -> None:
    """A runner stops at `get_eos_ids` alone, and the model's settings may lack the template's."""
    if tokenizer is not None and not model.config.is_encoder_decoder:
        ends = dict.fromkeys([*settings.stop_tokens(model), *turns.reply_ends(tokenizer)])
        if ends:
            builder.constant("get_eos_ids", list(ends))


def _command(examples: dict[str, Any]) -> str | None:
    if "encode" not in examples:
        return "chat"
    return "transcribe" if json.loads(examples["generation_config"]).get("sound") else None


def _runner(examples: dict[str, Any]) -> str | None:
    return next((runner for method, runner in _RUNNERS.items() if method in examples), None)


def _note_what_the_runner_ignores(model: Any, runner: str | None) -> None:
    ignored = [name for name in settings.CHANGE_SCORES if name in settings.stored_settings(model)]
    if runner == "ASR runner":
        ignored = [name for name in ignored if not name.endswith("suppress_tokens")]
    if runner and ignored:
        note(
            f"ExecuTorch's {runner} does not apply the model's {', '.join(ignored)}, so its text "
            "may differ from that of transformers. recipes.generate applies them."
        )


def _largest_inputs(examples: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    inputs = {}
    for name in ("log_mel", "encode", "vision_encoder"):
        if name in examples:
            (x,) = examples[name]
            shape = tuple(x.shape) if x.is_floating_point() else (1, options["max_input_length"])
            inputs[name] = shape, dtype_name(x.dtype)
    return inputs | {"prefill": ((1, examples["chunk"]), "int64"), "step": ((1, 1), "int64")}


def _recipes_for(model: Any, options: dict[str, Any]) -> list[Callable[..., Builder]]:
    """In order of preference."""
    for_decoders = [name for name in ("ring", "cache") if name in options]
    if model.config.is_encoder_decoder:
        if for_decoders:
            flag = f"--{for_decoders[0]}"
            raise Error(f"An encoder-decoder takes no {flag}.", f"Leave out {flag}.")
        return [encoder_decoder]
    takes_pictures = hasattr(model, "get_image_features") and "ring" not in options
    return [vision_language, causal_lm] if takes_pictures else [causal_lm]


def _encoder_input(model: Any) -> dict[str, Any]:
    config = model.config
    if not config.is_encoder_decoder:
        return {}
    if model.main_input_name == "input_ids":
        return {"max_input_length": min(512, preparing.position_limit(model) or 512)}
    if model.main_input_name == "input_values":
        return {"max_input_length": _SAMPLES}
    if hasattr(config, "input_feat_per_channel"):  # These take a frame for each 160 samples.
        frames = min(_SAMPLES // 160, config.max_source_positions)
        return {"example": torch.zeros(1, frames, config.input_feat_per_channel)}
    return {}


def _examples(builder: Builder) -> dict[str, Any]:
    """Each method's example, and each constant's value."""
    entries = builder._declarations.entry_points
    return {e.name: getattr(e, "example", getattr(e, "value", None)) for e in entries}


def _calibration_calls(
    examples: dict[str, Any], tokenizer: Any, text: str
) -> list[tuple[Any, ...]]:
    """The text as conversations that each fill the cache."""
    if tokenizer is None or "encode" in examples:
        raise Error(
            "A calibration text needs a decoder with a tokenizer.",
            "Pass your own calls to export(calibration=...) in Python.",
        )
    tokens = torch.tensor([tokenizer.encode(text)], dtype=torch.long)
    if tokens.numel() == 0:
        raise Error("The calibration text is empty.", "Give a few thousand words of typical text.")
    calls: list[tuple[Any, ...]] = []
    for part in tokens.split(examples["capacity"], dim=1):
        calls += [("reset",), *(("prefill", x) for x in part.split(examples["chunk"], dim=1))]
    return calls


def _test_tokens(model: Any, tokenizer: Any) -> torch.Tensor:
    tokens = (tokenizer and tokenizer.encode(_PROSE)) or range(5, 5 + _CHECKED_TOKENS)
    return torch.tensor([list(tokens)]) % model.config.get_text_config(decoder=True).vocab_size


def _logits(path: Path, inputs: Any, tokens: torch.Tensor, first: int) -> torch.Tensor:
    """After a prefill of the `first` tokens, and after a step for each of the others."""
    session: Any = load(path)
    if inputs:
        session.encode(*inputs)
    steps = [tokens[:, [index]] for index in range(first, tokens.shape[1])]
    return torch.cat([session.prefill(tokens[:, :first]), *map(session.step, steps)])
