"""What a user changed in a transformers model is exported, or refused."""

import peft
import pytest
import torch
import transformers
from language_programs import assert_last_logits, exported
from tiny_models import tiny, token_ids
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

import multientry
from multientry import recipes


def assert_same_in_eager(model):
    decoder = recipes.causal_lm(model, 16)._declarations.model
    with torch.no_grad():
        assert_last_logits(decoder.prefill(token_ids(5)), model, token_ids(5))


def test_a_hook_on_a_transposed_linear_layer_stays():
    model = tiny("gpt2")
    model.transformer.h[0].mlp.c_fc.register_forward_hook(lambda _, x, y: y * 3)
    assert_same_in_eager(model)


def test_an_attention_function_of_the_users_stays():
    def sharper(module, query, *args, **kwargs):
        return eager_attention_forward(module, query * 4, *args, **kwargs)

    transformers.AttentionInterface.register("sharper", sharper)
    transformers.AttentionMaskInterface.register("sharper", eager_mask)
    assert_same_in_eager(tiny("llama", attn_implementation="sharper"))


def test_a_model_that_rescales_its_weights_through_data_leaves_the_users_alone():
    def halve_once(layer, _):
        if not hasattr(layer, "is_halved"):
            layer.weight.data.mul_(0.5)
            layer.is_halved = True

    model = tiny("llama")
    layer = model.model.layers[0].mlp.up_proj
    layer.register_forward_pre_hook(halve_once)
    assert_same_in_eager(model)


def test_what_a_model_puts_in_its_cache_only_later_is_refused(tmp_path):
    def count_late(_, args, kwargs):
        cache = next((x for x in kwargs.values() if isinstance(x, transformers.Cache)), None)
        if cache is not None and cache.get_seq_length() == 10:
            cache.has_passed_ten = True

    model = tiny("llama", num_hidden_layers=1)
    model.register_forward_pre_hook(count_late, with_kwargs=True)
    with pytest.raises(multientry.Error, match=r"changes cache\.has_passed_ten"):
        session = exported(model, tmp_path, 16, chunk=1)
        for token in token_ids(12).split(1, dim=1):
            session.step(token)


def test_a_hook_inside_an_adapted_layer_is_refused_and_the_remedy_works():
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny("llama", num_hidden_layers=1), config).eval()
    model.base_model.model.model.layers[0].self_attn.q_proj.register_forward_hook(
        lambda _, x, y: y * 3
    )
    with pytest.raises(multientry.Error, match="has a hook"):
        recipes.causal_lm(model, 16)
    decoder = recipes.causal_lm(model, 16, lora="state")._declarations.model
    assert_last_logits(decoder.prefill(token_ids(5)), model, token_ids(5))
