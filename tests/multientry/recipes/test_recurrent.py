import copy
import os

import pytest
import torch
from language_programs import assert_last_logits, assert_pieces, exported
from tiny_models import RECURRENT, VOCABULARY, tiny, token_ids

import multientry
from multientry import recipes

# These keep state in ways of their own. Set EVERY_MODEL=1 to export the others too.
EXPORTED = ["zamba2", "recurrent_gemma", "rwkv", "xlstm"]


@pytest.mark.parametrize("kind", RECURRENT if os.environ.get("EVERY_MODEL") else EXPORTED)
def test_a_model_exports_with_its_logits_on_the_whole_sequence(kind, tmp_path):
    model = tiny(kind)
    session = exported(model, tmp_path)
    assert_pieces(session, model)
    session.reset()
    assert_last_logits(session.prefill(token_ids(3, seed=1)), model, token_ids(3, seed=1))


@pytest.mark.parametrize("kind", sorted(set(RECURRENT) - {"xlstm"}))
def test_only_the_mixers_of_a_model_run_a_token_at_a_time(kind):
    model = tiny(kind)
    decoder = recipes.causal_lm(model, 32)._declarations.model
    assert decoder.mixers and decoder.mixers[0].last
    with torch.no_grad():
        assert_pieces(decoder, model)


def test_a_model_that_rescales_its_weights_leaves_the_users_alone():
    model = tiny("rwkv")
    before = copy.deepcopy(model.state_dict())
    recipes.causal_lm(model, 8)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_state_is_found_in_inference_mode_too():
    with torch.inference_mode():
        model = tiny("mamba")
        assert_pieces(recipes.causal_lm(model, 32)._declarations.model, model, [3, 2])


def test_a_cache_with_a_python_counter_is_refused():
    model = tiny("mamba")

    def count(_model, _args, result):
        if result.cache is not None:
            result.cache.calls = getattr(result.cache, "calls", 0) + 1

    model.register_forward_hook(count)
    with pytest.raises(multientry.Error, match=r"keeps cache\.calls, which is neither"):
        recipes.causal_lm(model, 8)


@pytest.fixture(scope="module")
def mamba(tmp_path_factory):
    model, folder = tiny("mamba", num_hidden_layers=1), tmp_path_factory.mktemp("mamba")
    return model, exported(model, folder, max_length=4, ring=True)


def test_rewind_points_to_snapshots_and_those_work(mamba):
    model, session = mamba[0], mamba[1].fork()
    tokens = token_ids(6)
    session.prefill(tokens[:, :4])
    snapshot = session.snapshot()
    session.prefill(token_ids(3, seed=1))
    session.rewind(7)
    with pytest.raises(multientry.Error, match=r"cannot go back.*snapshot"):
        session.rewind(4)
    assert session.position() == 7
    session.restore(snapshot)
    assert_last_logits(session.prefill(tokens[:, 4:]), model, tokens)
    session.rewind(0)
    assert_last_logits(session.prefill(tokens), model, tokens)


def test_a_bad_prompt_leaves_state_that_cannot_go_back_as_it_was(mamba):
    session = mamba[1].fork()
    session.prefill(token_ids(2))
    with pytest.raises(multientry.Error, match="outside the vocabulary"):
        recipes.generate(session, [5] * 9 + [VOCABULARY])
    assert session.position() == 2
    with pytest.raises(multientry.Error, match="cannot take back a wrong draft"):
        recipes.generate(session, [5], lookup=4)
