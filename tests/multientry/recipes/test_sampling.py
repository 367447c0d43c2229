import collections

import pytest
import torch
import transformers
from language_programs import assert_last_logits, exported, greedy
from tiny_models import tiny, token_ids

import multientry
from multientry import recipes
from multientry.recipes.generation.sampling import Sampler

PROMPT = token_ids(5)
SETTINGS = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = tiny("llama", num_hidden_layers=1)
    model.generation_config.update(do_sample=True, **SETTINGS)
    return model, exported(model, tmp_path_factory.mktemp("llama"), 96, all_logits=True)


def generated(session, count=12, prompt=PROMPT, **options):
    session.reset()
    return list(recipes.generate(session, prompt, count, **{"stop": ()} | options))


def test_tokens_are_drawn_from_the_distribution_of_transformers():
    logits, history = torch.randn(1, 40, generator=torch.Generator().manual_seed(0)), [3, 7, 3, 19]
    steps = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(20),
            transformers.TopPLogitsWarper(0.9),
        ]
    )
    expected = steps(torch.tensor([history]), logits.clone()).softmax(1)[0]
    sampler, draws = Sampler({}, True, 0, **SETTINGS), 10_000
    counts = collections.Counter(sampler(logits[0], history, 4) for _ in range(draws))
    actual = torch.tensor([counts[token] / draws for token in range(40)])
    assert torch.equal(actual > 0, expected > 0)
    assert ((actual - expected).abs() <= 4 * (expected / draws).sqrt()).all()


def test_the_default_is_greedy_and_sampling_takes_the_models_settings(llama):
    model, session = llama
    plain = greedy(model, PROMPT, 12, repetition_penalty=1.0)
    assert generated(session) == generated(session, top_k=1, repetition_penalty=1.0) == plain
    assert generated(session, temperature=0) == greedy(model, PROMPT, 12)
    assert generated(session, repetition_penalty=1.3) == greedy(model, PROMPT, 12)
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


def test_whispers_forced_and_suppressed_tokens_apply(tmp_path):
    model = tiny("whisper", encoder_layers=1, decoder_layers=1)
    model.generation_config = transformers.GenerationConfig(
        **{"decoder_start_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "max_length": 16},
        is_multilingual=True,
        lang_to_id={"<|en|>": 90, "<|fr|>": 91, "<|de|>": 92},
        task_to_id={"transcribe": 93, "translate": 94},
        no_timestamps_token_id=95,
        suppress_tokens=list(range(60, 96)),
        begin_suppress_tokens=list(range(55)),
    )
    recipes.encoder_decoder(model, 16).export().save(tmp_path / "model.pte")
    session, sound = multientry.load(tmp_path / "model.pte"), torch.randn(1, 8, 20)
    expected = model.generate(
        sound, max_new_tokens=8, task="transcribe", return_dict_in_generate=True
    )
    session.encode(sound)
    assert [1, *recipes.generate(session, [1], 11)] == expected.sequences[0].tolist()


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
