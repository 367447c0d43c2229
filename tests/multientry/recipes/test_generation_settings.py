"""Greedy and beam tokens against `model.generate`, for each setting of a generation_config."""

import copy
import json
import warnings

import pytest
import torch
import transformers
from language_programs import assert_last_logits, exported
from tiny_models import tiny, token_ids

import multientry
from multientry import recipes
from multientry.recipes.language import settings

SOURCE = token_ids(9)


def cases(usual):
    """Each changes the `usual` tokens, which the model gives with no setting."""
    end = {"eos_token_id": usual[2]}
    return {
        "end tokens": {"eos_token_id": [usual[4], usual[2]]},
        "repetition_penalty": {"repetition_penalty": 0.3},
        "encoder_repetition_penalty": {"encoder_repetition_penalty": 4.0},
        "no_repeat_ngram_size": {"no_repeat_ngram_size": 2, "repetition_penalty": 0.2},
        "no repeated token": {"no_repeat_ngram_size": 1, "repetition_penalty": 0.2},
        "encoder_no_repeat_ngram_size": {
            "encoder_no_repeat_ngram_size": 2,
            "encoder_repetition_penalty": 30.0,
        },
        "bad_words_ids": {"bad_words_ids": [usual[1:3], [usual[4]], [2]]},
        "sequence_bias": {"sequence_bias": [[usual[:2], -9.0], [[7], 2.0]]},
        "min_length": end | {"min_length": 14},
        "min_new_tokens": end | {"min_new_tokens": 5},
        "max_length": {"max_length": 11, "max_new_tokens": None},
        "forced tokens": {
            "forced_bos_token_id": 0,
            "forced_eos_token_id": 2,
            "begin_suppress_tokens": list(range(50)),
        },
        "suppress_tokens": {"suppress_tokens": usual[:3], "renormalize_logits": True},
        "begin_suppress_tokens": {"begin_suppress_tokens": usual[:1]},
        "exponential_decay_length_penalty": {"exponential_decay_length_penalty": (2, 2.0)},
    }


class WithSettings:
    """The session of a file, as if it had been exported with this model's present settings."""

    def __init__(self, session, model):
        self.session, self.model = session, model

    def __getattr__(self, name):
        return getattr(self.session, name)

    def stop_tokens(self):
        return settings.stop_tokens(self.model)

    def generation_config(self):
        facts = json.loads(self.session.generation_config())
        facts = {name: value for name, value in facts.items() if name not in settings.STORED}
        return json.dumps(facts | settings.stored_settings(self.model))


@pytest.fixture(scope="module", params=["llama", "bart"])
def both(request, tmp_path_factory):
    """A function from settings to our tokens and to those of transformers."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "llama":
        model = tiny("llama", num_hidden_layers=1, tie_word_embeddings=False)
        session = exported(model, folder)
    else:
        model = tiny("bart", encoder_layers=1, decoder_layers=1, tie_word_embeddings=False)
        model.generation_config.encoder_repetition_penalty = 2.0
        recipes.encoder_decoder(model, 32, max_input_length=12).export().save(folder / "a.pte")
        model.generation_config.encoder_repetition_penalty = None
        session = multientry.load(folder / "a.pte")
    plain = model.generation_config

    def tokens(num_beams=1, **changes):
        model.generation_config = copy.deepcopy(plain)
        model.generation_config.update(**{"max_new_tokens": 12} | changes)
        session.reset()
        prompt = SOURCE[0].tolist()
        if request.param == "bart":
            session.encode(SOURCE)
            prompt = [session.start_token()]
        ours = list(recipes.generate(WithSettings(session, model), prompt, num_beams=num_beams))
        assert session.position() == len(prompt) + len(ours)
        return ours, model.generate(SOURCE, num_beams=num_beams)[0, len(prompt) :].tolist()

    return tokens


@pytest.mark.parametrize("name", cases(range(9)))
def test_each_setting_gives_the_tokens_of_transformers(both, name):
    usual, expected = both()
    assert usual == expected
    ours, expected = both(**cases(usual)[name])
    assert ours == expected != usual
    ours, expected = both(3, **cases(both(3)[1])[name])
    assert ours == expected


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
def test_beams_stop_and_weigh_length_as_in_transformers(both, early_stopping):
    replies = set()
    for length_penalty in (-1.0, 0.0, 1.0, 3.0):
        for width in (2, 5):
            ours, expected = both(
                width,
                eos_token_id=list(range(0, 96, 9)),
                length_penalty=length_penalty,
                early_stopping=early_stopping,
            )
            assert ours == expected
            replies.add(tuple(ours))
    assert len(replies) > 1


@pytest.mark.parametrize(("kind", "options"), [("mistral", {"ring": True}), ("lfm2", {})])
def test_beams_keep_a_ring_and_recurrent_state_apart(kind, options, tmp_path):
    model = tiny(kind)
    session = exported(model, tmp_path, chunk=4, **options)
    expected = model.generate(SOURCE, max_new_tokens=14, num_beams=3)
    assert list(recipes.generate(session, SOURCE, 14, num_beams=3)) == expected[0, 9:].tolist()
    assert_last_logits(session.step(SOURCE[:, :1]), model, torch.cat([expected, SOURCE[:, :1]], 1))


def notes(**changes):
    model = tiny("llama", num_hidden_layers=1)
    vars(model.generation_config).update(changes)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        recipes.causal_lm(model, 8)
    return " ".join(str(each.message) for each in caught)


def test_each_setting_of_transformers_is_applied_or_changes_no_token_or_is_named():
    known = {*settings.STORED, *settings.CONVERTED, *settings.CHANGE_NO_TOKEN}
    left_out = vars(transformers.GenerationConfig()).keys() - known
    assert left_out == {
        *("max_time", "stop_strings", "token_healing", "guidance_scale", "watermarking_config"),
        *("num_return_sequences", "penalty_alpha", "dola_layers", "diversity_penalty"),
        *("num_beam_groups", "constraints", "force_words_ids", "assistant_ensemble_weight"),
    }
    said = notes(**dict.fromkeys([*left_out, "next_years_setting"], 2))
    assert all(name in said for name in [*left_out, "next_years_setting"])
    assert notes(repetition_penalty=1.2, num_beam_groups=1, token_healing=False) == ""


def test_a_model_that_asks_for_beams_says_to_pass_them():
    assert "pass num_beams=4" in notes(num_beams=4)
