"""Transformers models small enough to export in a test, with weights large enough to matter."""

import tokenizers
import torch
import transformers

VOCABULARY = 96
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_ROTARY = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_BART = {
    "d_model": 32,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
    "init_std": 0.3,
    "decoder_start_token_id": 1,
}

_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 4}
_DELTA = _ROTARY | {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{side}_head_dim": 8 for side in ("key", "value")},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

PICTURE = VOCABULARY - 1
_TEXT = _TOKENS | _ROTARY | {"initializer_range": 0.2, "num_hidden_layers": 1}
_VISION = _SIZES | {"intermediate_size": 48, "image_size": 16, "patch_size": 8}

RECURRENT = {
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2},
    "mamba2": {"hidden_size": 16, "num_hidden_layers": 2, "num_heads": 4, "head_dim": 8}
    | {"n_groups": 2, "state_size": 8, "chunk_size": 4},
    "falcon_mamba": {"hidden_size": 16, "num_hidden_layers": 2},
    "falcon_h1": _ROTARY | _MAMBA | {"mamba_d_ssm": 64, "ssm_in_multiplier": 0.5},
    "lfm2": _ROTARY | {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": _ROTARY
    | _EXPERTS
    | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "qwen3_next": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_5_text": _DELTA | {"head_dim": 32},
    "granitemoehybrid": _ROTARY
    | _MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 3}
    | {"shared_intermediate_size": 16},
    "jamba": _ROTARY | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 3},
    # This least time step is large enough to show if one token's path leaves it out.
    "zamba2": _SIZES
    | {"layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 4, "mamba_d_state": 8}
    | {"chunk_size": 4, "time_step_min": 0.05, "adapter_rank": 4, "use_mem_rope": True},
    "nemotron_h": {"hidden_size": 32, "layers_block_type": ["mamba", "mlp", "attention"]}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 48}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8},
    "recurrent_gemma": _ROTARY
    | {"block_types": ["recurrent", "attention"], "attention_window_size": 5}
    | {"w_init_variance_scale": 1.0},
    "rwkv": {"hidden_size": 16, "num_hidden_layers": 2, "rescale_every": 1},
    "xlstm": {"hidden_size": 128, "num_hidden_layers": 1, "num_heads": 2, "chunk_size": 4},
    "bamba": _ROTARY | _MAMBA | {"attn_layer_indices": [1]},
}
CONFIGS = RECURRENT | {
    "llama": _ROTARY | {"tie_word_embeddings": True},
    "mistral": _ROTARY | {"sliding_window": 5},
    "gemma2": _ROTARY | {"sliding_window": 4, "attn_logit_softcapping": 2.0},
    "qwen3": _ROTARY,
    "mixtral": _ROTARY | {"num_local_experts": 3},
    "gpt2": _SIZES | {"n_positions": 64},
    "opt": _SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "bloom": _SIZES,
    "gpt_neo": _SIZES | {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "bert": _SIZES | {"intermediate_size": 48},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    | {"decoder_start_token_id": 0, "initializer_factor": 2.0, "tie_word_embeddings": False},
    "bart": _BART | {"max_position_embeddings": 32, "forced_eos_token_id": None},
    "whisper": _BART
    | {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 32}
    | {"begin_suppress_tokens": None},
    "moonshine": {"hidden_size": 32, "intermediate_size": 48, "decoder_start_token_id": 1}
    | {f"{side}_num_hidden_layers": 1 for side in ("encoder", "decoder")}
    | {f"{side}_num_attention_heads": 2 for side in ("encoder", "decoder")},
    "llava": {"vision_config": _VISION | {"model_type": "clip_vision_model"}}
    | {"text_config": _TEXT | {"model_type": "llama"}, "image_token_index": PICTURE},
    "internvl": {"vision_config": _VISION | {"image_size": [16, 16], "patch_size": [4, 4]}}
    | {"text_config": _TEXT | {"model_type": "qwen2"}, "image_token_id": PICTURE},
    "gemma3": {"vision_config": _VISION, "text_config": _TEXT | {"num_hidden_layers": 2}}
    | {"image_token_index": PICTURE, "mm_tokens_per_image": 4},
}
_CLASSES = {
    "t5": transformers.AutoModelForSeq2SeqLM,
    "bart": transformers.AutoModelForSeq2SeqLM,
    "whisper": transformers.AutoModelForSpeechSeq2Seq,
    "moonshine": transformers.AutoModelForSpeechSeq2Seq,
    **dict.fromkeys(["llava", "internvl", "gemma3"], transformers.AutoModelForImageTextToText),
}


def tiny(kind, **changes):
    settings = _TOKENS | {"initializer_range": 0.2} | CONFIGS[kind] | changes
    config = transformers.AutoConfig.for_model(kind, **settings)
    torch.manual_seed(0)
    return _CLASSES.get(kind, transformers.AutoModelForCausalLM).from_config(config).eval()


def token_ids(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY - 1, (1, count), generator=generator)


def letter_tokenizer():
    """One token a character, with the escape character among them."""
    letters = ["<pad>", "<s>", "</s>", "\x1b", *map(chr, range(32, 28 + VOCABULARY))]
    ids = {letter: number for number, letter in enumerate(letters)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=(
            "{% for turn in messages %}<s>{{ turn.role[0] }}:{{ turn.content }}</s>{% endfor %}"
            "{% if add_generation_prompt %}<s>a:{% endif %}"
        ),
    )
