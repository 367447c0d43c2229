import torch
from tiny_models import tiny, token_ids

import multientry
from multientry import recipes


def test_a_cache_in_float16_stays_near_the_model(tmp_path):
    model, tokens = tiny("llama"), token_ids(6)
    builder = recipes.causal_lm(model, 64, half_cache=True, llm_runner=False)
    builder.export().save(tmp_path / "model.pte")
    session = multientry.load(tmp_path / "model.pte")
    session.prefill(tokens[:, :5])
    expected = model(tokens).logits[:, -1]
    torch.testing.assert_close(session.step(tokens[:, 5:]), expected, rtol=0, atol=0.02)
    assert session.state["cache.layers.0.keys"].dtype == torch.float16
