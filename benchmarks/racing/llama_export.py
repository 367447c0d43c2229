"""Writing a Llama model as GGUF, and quantising it with llama.cpp."""

import json
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
from transformers import AutoTokenizer

from benchmarks.racing.course import Course


def export(course: Course, folder: Path, *, kind: str) -> None:
    model, plain = course.pretrained(), folder / "plain.gguf"
    if model.config.model_type != "llama":
        raise ValueError("Only Llama models are converted for llama.cpp.")
    writer = gguf.GGUFWriter(plain, "llama")
    _add_sizes(writer, model.config)
    _add_tokenizer(writer, AutoTokenizer.from_pretrained(course.model))
    names: Any = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates the two halves of a head, and llama.cpp rotates neighbours.
            halves = weight.unflatten(0, (-1, 2, model.config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, (".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), 1
    if llama_cpp.llama_model_quantize(bytes(plain), bytes(folder / "model.gguf"), options):
        raise RuntimeError(f"llama.cpp could not quantise {plain}.")
    plain.unlink()


def _add_sizes(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any) -> None:
    pairs = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))))
    writer.add_token_merges([" ".join(pair) for pair in pairs["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
