import collections

import numpy
import pytest
import torch
from language_programs import assert_last_logits, exported, greedy
from tiny_models import tiny, token_ids

import multientry
from multientry import recipes
from multientry.recipes.generation.rules import Rules
from multientry.recipes.generation.sampling import distribution, draw
from multientry.recipes.language.settings import stored_settings

PROMPT = token_ids(5)
WITH_SCORES = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
SETTINGS = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 3.0}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = tiny("llama", num_hidden_layers=1)
    model.generation_config.update(do_sample=True, **SETTINGS)
    return model, exported(model, tmp_path_factory.mktemp("llama"), 96, all_logits=True)


def generated(session, count=12, prompt=PROMPT, **options):
    session.reset()
    return list(recipes.generate(session, prompt, count, **{"stop": ()} | options))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        SETTINGS,
        {"top_k": 0, "top_p": 0.5},
        {"min_p": 0.2},
        {"top_h": 0.4},
        {"typical_p": 0.5},
        {"epsilon_cutoff": 0.02},
        {"eta_cutoff": 0.2, "temperature": 1.5},
    ],
    ids=str,
)
def test_tokens_are_drawn_from_the_distribution_of_transformers(settings):
    model = tiny("llama", num_hidden_layers=1)
    model.generation_config.update(do_sample=True, **settings)
    result = model.generate(PROMPT, max_new_tokens=1, **WITH_SCORES)
    expected, stored = result.scores[0][0].softmax(0), stored_settings(model)
    scores = Rules(stored, (), 5, 1)(result.logits[0][0].numpy(), PROMPT[0].tolist(), 5)
    random, draws = numpy.random.default_rng(0), 3000
    counts = collections.Counter(draw(scores, stored, random) for _ in range(draws))
    actual = torch.tensor([counts[token] / draws for token in range(len(expected))])
    assert ((actual - expected).abs() <= 4 * (expected / draws).sqrt()).all()
    assert sorted(distribution(scores, stored)[0]) == expected.nonzero().flatten().tolist()


def test_the_default_is_greedy_and_sampling_takes_the_models_settings(llama):
    model, session = llama
    plain, penalised = greedy(model, PROMPT, 12, repetition_penalty=1.0), greedy(model, PROMPT, 12)
    assert generated(session) == generated(session, temperature=0) == penalised != plain
    assert generated(session, top_k=1, repetition_penalty=1.0) == plain
    sampled = generated(session, seed=1)
    assert sampled == generated(session, seed=1, **SETTINGS)
    assert sampled not in (plain, generated(session, seed=2), generated(session, seed=1, top_k=3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature is -1"),
        ({"top_k": 1.5}, "whole number"),
        ({"top_p": 0}, "more than 0"),
        ({"repetition_penalty": float("nan")}, "repetition_penalty is nan"),
        ({"seed": -1}, "seed is -1"),
        ({"num_beams": 0}, "num_beams is 0"),
        ({"num_beams": 2, "temperature": 0.5}, "both num_beams and sampling"),
        ({"lookup": -1}, "lookup is -1"),
        ({"choose": torch.argmax, "top_k": 5}, "both choose and top_k"),
    ],
)
def test_a_bad_setting_is_refused_before_the_prompt_is_fed(llama, options, message):
    with pytest.raises(multientry.Error, match=message):
        generated(llama[1], **options)
    assert llama[1].position() == 0


@torch.no_grad()
def test_prefill_all_gives_the_logits_of_every_position(llama):
    model, session = llama
    session.reset()
    tokens = token_ids(12)
    actual = torch.cat([session.prefill_all(piece) for piece in tokens.split([3, 1, 8], 1)], 1)
    torch.testing.assert_close(actual, model(tokens).logits, rtol=1e-4, atol=1e-4)


class Counting:
    def __init__(self, session):
        self.session, self.calls = session, collections.Counter()

    def __getattr__(self, name):
        self.calls[name] += 1
        return getattr(self.session, name)


@pytest.mark.parametrize("options", [{}, {"seed": 3, "top_k": 2, "repetition_penalty": 1.0}])
def test_lookup_gives_the_same_tokens_in_fewer_calls(llama, options):
    # A milder penalty lets the text repeat, so that there is something to look up.
    options = {"repetition_penalty": 1.3} | options
    session = Counting(llama[1])
    expected = generated(llama[1], 91, **options)
    assert generated(session, 91, lookup=20, **options) == expected
    assert session.position() == 96
    assert session.calls["step"] + session.calls["prefill_all"] < 91


def test_lookup_leaves_just_what_it_yielded(llama):
    model, session = llama
    expected = generated(session, 80)
    for count in range(60, 68):
        session.reset()
        tokens = recipes.generate(session, PROMPT, stop=(), lookup=7)
        assert [next(tokens) for _ in range(count)] == expected[:count]
        tokens.close()
        history = torch.tensor([PROMPT[0].tolist() + expected[:count] + [9]])
        assert_last_logits(session.step(torch.tensor([[9]])), model, history)
    prompt = PROMPT[0].tolist() + expected[:60]
    for stop in expected[60:66]:
        assert generated(session, 20, prompt, stop=stop, lookup=7) == generated(
            session, 20, prompt, stop=stop
        )


def test_a_method_that_is_added_to_the_recipe_samples_in_the_file(tmp_path):
    def sample(decoder, token):
        logits = decoder.step(token)
        return (logits - torch.empty_like(logits).exponential_().log()).argmax(1, keepdim=True)

    model = tiny("llama", num_hidden_layers=1)
    builder = recipes.causal_lm(model, 16, chunk=1, llm_runner=False, seed=0)
    builder.method(sample, example=(PROMPT[:, :1],))
    builder.export().save(path := tmp_path / "model.pte")
    script = [("sample", PROMPT[:, :1])] * 4
    assert multientry.verify(builder, path, script=script, sequences=0)
    session = multientry.load(path)
    assert len({int(session.call(*call)) for call in script}) > 1
