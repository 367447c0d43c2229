import pytest
import torch
from tiny_models import tiny, token_ids

import multientry
from multientry import recipes


def exported(tmp_path, model, *args, **options):
    builder = recipes.causal_lm(model, *args, llm_runner=False, **options)
    program = builder.export()
    program.save(tmp_path / "model.pte")
    return builder, program, multientry.load(tmp_path / "model.pte")


@pytest.mark.parametrize(("cache", "error"), [("float16", 0.002), ("int8", 0.03)])
def test_a_small_cache_stays_near_the_model_and_is_read_in_place(cache, error, tmp_path):
    model, tokens = tiny("llama"), token_ids(6)
    builder, program, session = exported(tmp_path, model, 2048, cache=cache, chunk=8)
    session.prefill(tokens[:, :5])
    expected = model(tokens).logits[:, -1]
    assert (session.step(tokens[:, 5:]) - expected).norm() < error * expected.norm()
    assert session.state["cache.layers.0.keys"].dtype == getattr(torch, cache)
    assert program.costs["step"].copied == 0
    script = [("prefill", tokens), ("rewind", 2), ("step", tokens[:, :1])]
    assert multientry.verify(builder, tmp_path / "model.pte", script=script, sequences=0)


def test_a_batch_keeps_a_scale_for_each_conversation(tmp_path):
    model, tokens = tiny("llama"), token_ids(8).view(2, 4)
    *_, session = exported(tmp_path, model, 16, cache="int8", batch=2)
    session.prefill(torch.stack([tokens[0, :3], tokens[1, :3]]))
    expected = model(tokens).logits[:, -1]
    assert (session.step(tokens[:, 3:]) - expected).norm() < 0.03 * expected.norm()


def test_an_unknown_precision_is_refused():
    with pytest.raises(multientry.Error, match='"float16" or "int8"'):
        recipes.causal_lm(tiny("llama"), 16, cache="int4")


@pytest.mark.parametrize(("cache", "error"), [("float16", 0.002), ("int8", 0.03)])
@torch.no_grad()
def test_keys_and_values_outside_the_range_of_float16_are_scaled(cache, error, tmp_path):
    model, tokens = tiny("llama"), token_ids(6)
    first, second = (layer.self_attn for layer in model.model.layers)
    for gain, attention in ((1e6, first), (1e-9, second)):
        for stored, reader in ("vo", "kq"):
            getattr(attention, f"{stored}_proj").weight.mul_(gain)
            getattr(attention, f"{reader}_proj").weight.div_(gain)
    _, program, session = exported(tmp_path, model, 16, cache=cache, chunk=8)
    session.prefill(tokens[:, :5])
    expected = model(tokens).logits[:, -1]
    assert (session.step(tokens[:, 5:]) - expected).norm() < error * expected.norm()
    assert program.costs["step"].copied == 0


def scaled_layers(model, **options):
    builder = recipes.causal_lm(model, 16, cache="float16", **options)
    return [rows.is_scaled for rows in builder._declarations.model.cache.layers.values()]


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3", "gpt2", "opt", "bloom", "lfm2"])
def test_a_model_that_is_proved_to_fit_in_float16_has_no_scales(kind):
    assert not any(scaled_layers(tiny(kind)))


def test_only_the_layer_that_may_not_fit_has_scales():
    model = tiny("llama")
    model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda _, x, y: y.exp())
    with torch.inference_mode():
        assert scaled_layers(model) == [False, True]
    assert scaled_layers(model, batch=2) == [False, True]
