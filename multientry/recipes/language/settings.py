"""What the file holds of a model's `generation_config`, and naming whatever it leaves out."""

from typing import Any

import torch
from transformers import GenerationConfig
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from multientry.notes import note

# `generate` applies these, and ExecuTorch's LLM runner does not.
CHANGE_SCORES = (
    *("sequence_bias", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("repetition_penalty", "encoder_repetition_penalty"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("min_length", "min_new_tokens", "exponential_decay_length_penalty"),
    *("forced_bos_token_id", "forced_eos_token_id", "remove_invalid_values"),
)
READ_THE_INPUT = ("encoder_repetition_penalty", "encoder_no_repeat_ngram_size")
STORED = (
    *CHANGE_SCORES,
    *("max_length", "max_new_tokens", "length_penalty", "early_stopping", "renormalize_logits"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "num_beams"),
    *("return_timestamps", "no_timestamps_token_id", "max_initial_timestamp_index"),
    *("task_to_id", "prev_sot_token_id", "no_speech_threshold", "logprob_threshold"),
)
# These reach the file in another form: its end tokens, start token, opening and languages.
CONVERTED = (
    *("eos_token_id", "bos_token_id", "decoder_start_token_id"),
    *("forced_decoder_ids", "lang_to_id", "language", "task", "is_multilingual"),
)
# These choose how transformers computes or what else it returns, and never a token.
CHANGE_NO_TOKEN = (
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config", "low_memory"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "pad_token_id", "alignment_heads"),
    *("use_mtp", "is_assistant", "speculation_type", "prompt_lookup_num_tokens"),
    *("max_matching_ngram_size", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "assistant_early_exit"),
    *("assistant_lookbehind", "target_lookbehind"),
    *("transformers_version", "_from_model_config", "_original_object_hash", "_commit_hash"),
)
# The values with which transformers does nothing, where that is not None.
_NEUTRAL = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "typical_p"), 1),
    **dict.fromkeys(("guidance_scale", "num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "diversity_penalty", "penalty_alpha"), 0),
}
# transformers samples from this many tokens unless the model says otherwise.
_DEFAULT_TOP_K = 50


def stop_tokens(model: Any) -> list[int]:
    tokens = config_of(model).eos_token_id
    return [] if tokens is None else torch.as_tensor(tokens).flatten().tolist()


def start_token(model: Any) -> int | None:
    config = config_of(model)
    tokens = (config.decoder_start_token_id, config.bos_token_id)
    return next((token for token in tokens if isinstance(token, int)), None)


def config_of(model: Any) -> Any:
    config = getattr(model, "generation_config", None)
    return config or GenerationConfig.from_model_config(model.config)


def stored_settings(model: Any) -> dict[str, Any]:
    """What `generate` and `transcribe` need, in a form for JSON."""
    config = config_of(model)
    stored = {name: value for name, value in _in_effect(config).items() if name in STORED}
    if isinstance(biases := stored.get("sequence_bias"), dict):
        stored["sequence_bias"] = list(biases.items())
    if "no_timestamps_token_id" not in stored:
        stored.pop("return_timestamps", None)
    languages = _languages(config)
    extras = {"languages": languages, "forced": _opening(config, languages)}
    return {"top_k": _DEFAULT_TOP_K} | stored | {name: x for name, x in extras.items() if x}


def note_what_differs(model: Any) -> None:
    """A setting that a later transformers adds is on none of the lists, so it is named too."""
    settings, name = _in_effect(config_of(model)), type(model).__name__
    known = {*STORED, *CONVERTED, *CHANGE_NO_TOKEN}
    if left_out := [setting for setting in settings if setting not in known]:
        note(
            f"recipes.generate does not apply {', '.join(left_out)} from the generation_config of "
            f"{name}, so its text may differ from that of transformers."
        )
    if count := settings.get("num_beams"):
        note(
            f"The generation_config of {name} asks for beam search. For the text of transformers, "
            f"pass num_beams={count} to recipes.generate."
        )


def _in_effect(config: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(config).items()
        if value is not False and value not in (None, [], {}, _NEUTRAL.get(name))
    }


def _languages(config: Any) -> dict[str, int]:
    """The token of each language that a model of speech knows, by its code and by its name."""
    tokens = getattr(config, "lang_to_id", None) or {}
    by_code = {token.strip("<|>"): number for token, number in tokens.items()}
    by_name = {name: by_code[code] for name, code in TO_LANGUAGE_CODE.items() if code in by_code}
    return by_code | by_name


def _opening(config: Any, languages: dict[str, int]) -> dict[int, list[int]]:
    """The tokens that are allowed at the first places after the start token."""
    language, task = getattr(config, "language", None), getattr(config, "task", None)
    tasks = getattr(config, "task_to_id", None)
    forced = {}
    if languages and tasks:
        spoken = [languages[language.lower().strip("<|>")]] if language else languages.values()
        forced = {1: sorted(set(spoken)), 2: [tasks[task or "transcribe"]]}
    plain_text = getattr(config, "no_timestamps_token_id", None)
    if plain_text is None:
        return forced
    if not (language or task):
        pairs = getattr(config, "forced_decoder_ids", None) or ()
        forced |= {place: [token] for place, token in pairs if token not in (None, plain_text)}
    if not getattr(config, "return_timestamps", False):
        forced[max(forced, default=0) + 1] = [plain_text]
    return forced
