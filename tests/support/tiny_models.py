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

CONFIGS = {
    "llama": _ROTARY | {"tie_word_embeddings": True},
    "mistral": _ROTARY | {"sliding_window": 5},
    "gemma2": _ROTARY | {"sliding_window": 4, "attn_logit_softcapping": 2.0},
    "qwen3": _ROTARY,
    "mixtral": _ROTARY | {"num_local_experts": 3},
    "gpt2": _SIZES | {"n_positions": 64},
    "opt": _SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "bloom": _SIZES,
    "gpt_neo": _SIZES | {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1},
    "bert": _SIZES | {"intermediate_size": 48},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    | {"decoder_start_token_id": 0, "initializer_factor": 2.0, "tie_word_embeddings": False},
    "bart": _BART | {"max_position_embeddings": 32, "forced_eos_token_id": None},
    "whisper": _BART
    | {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 32}
    | {"begin_suppress_tokens": None},
}
_CLASSES = {
    "t5": transformers.AutoModelForSeq2SeqLM,
    "bart": transformers.AutoModelForSeq2SeqLM,
    "whisper": transformers.AutoModelForSpeechSeq2Seq,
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
